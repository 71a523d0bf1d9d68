# The page and the metrics need no login: keep this Service inside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: spez
  labels:
    app.kubernetes.io/name: spez
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: spez
    app.kubernetes.io/component: poller
  ports:
    - {name: admin, port: 9010, targetPort: admin}
