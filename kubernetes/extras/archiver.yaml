# The rolling archiver, in place of the function. In spez-config, empty FUNCTION
# and run `spez setup` again first, so that its subscription exists.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spez-archiver
  labels:
    app.kubernetes.io/name: spez
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spez-archiver
  labels:
    app.kubernetes.io/name: spez
    app.kubernetes.io/component: archiver
spec:
  replicas: 2
  # A pod with wrong settings exits within seconds, and must not replace a good one.
  minReadySeconds: 15
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: spez
      app.kubernetes.io/component: archiver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: spez
        app.kubernetes.io/component: archiver
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9010"
    spec:
      serviceAccountName: spez-archiver
      automountServiceAccountToken: false # Spez never calls the Kubernetes API
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45 # above gracePeriod, which is 20s
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: spez
              app.kubernetes.io/component: archiver
      containers:
        - name: spez
          image: spez:local # Kustomization replaces it; see docs/deploying.md
          args: [archive, run]
          workingDir: /etc/spez # where spez.conf is read, if there is one
          envFrom:
            - configMapRef: {name: spez-config}
            - secretRef: {name: spez-secrets, optional: true}
          env:
            - {name: SPEZ_ADMIN_ADDRESS, value: ":9010"}
            - {name: GOMEMLIMIT, value: "400MiB"} # four fifths of the memory limit
            - {name: OTEL_SERVICE_NAME, value: "spez-archiver"}
          ports:
            - {name: admin, containerPort: 9010}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: service-account, mountPath: /var/run/secret/cloud.google.com, readOnly: true}
            - {name: files, mountPath: /etc/spez, readOnly: true}
      volumes:
        - name: files
          secret: {secretName: spez-files, optional: true}
        - name: service-account
          secret: {secretName: service-account, optional: true}
