# With Workload Identity, grant this account the roles that `spez setup --print` lists.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spez
  labels:
    app.kubernetes.io/name: spez
