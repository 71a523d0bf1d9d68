# Has Google's Managed Service for Prometheus scrape the pollers and the archivers.
# It passes over the pods' prometheus.io annotations.
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: spez
  labels:
    app.kubernetes.io/name: spez
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: spez
  endpoints:
    - {port: admin, path: /metrics, interval: 30s}
