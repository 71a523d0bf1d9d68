# Every setting of docs/settings.md can go here as a SPEZ_ variable. Keep the
# quotes: the API server refuses a bare number or boolean. With `kubectl apply -k`,
# a value in Kustomization wins over the one here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: spez-config
  labels:
    app.kubernetes.io/name: spez
data:
  # Empty means Workload Identity. For a key file in the Secret service-account,
  # use "/var/run/secret/cloud.google.com/service-account.json".
  GOOGLE_APPLICATION_CREDENTIALS: ""

  INSTANCE_NAME: "spez-poller-demo"
  DB_NAME: "spez_poller_db"
  TABLE_NAME: "spez_poller_table"
  AVRO_NAMESPACE: "spez"
  POLL_RATE: "1000"
  RECORD_LIMIT: "200"
  STARTING_TIMESTAMP: "2019-03-06T01:29:25.500000Z"
  PUBLISH_TO_PUBSUB: "true"

  # The archive. Bucket names are global, so choose your own.
  FUNCTION: "archiver"
  BUCKET_REGION: "us-west1"
  BUCKET_NAME: "gs://spez_archive/spez_poller_table"

  SPEZ_GOOGLE_TELEMETRY: "true"
  # Every poll is a trace, and Cloud Trace bills by the span.
  OTEL_TRACES_SAMPLER: "parentbased_traceidratio"
  OTEL_TRACES_SAMPLER_ARG: "0.01"
