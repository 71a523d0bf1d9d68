# With Workload Identity, grant this account the roles that `spez setup --print` lists.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spez
  labels:
    app.kubernetes.io/name: spez
  annotations:
    # Google's managed Kafka needs the pod to know its principal's whole name.
    iam.gke.io/return-principal-id-as-email: "true"
