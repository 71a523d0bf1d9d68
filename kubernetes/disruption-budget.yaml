apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spez
  labels:
    app.kubernetes.io/name: spez
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: spez
      app.kubernetes.io/component: poller
