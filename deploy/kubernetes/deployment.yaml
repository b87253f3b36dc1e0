apiVersion: apps/v1
kind: Deployment
metadata:
  name: rsm-stream
  labels: &labels
    app.kubernetes.io/name: rsm-stream
spec:
  replicas: 2 # with one graph, an owner and a standby
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add RSM_* variables
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: worker
          image: rsm-stream
          args: [serve]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: rsm-stream}
            - secretRef: {name: rsm-stream} # RSM_REDIS, RSM_HTTP_TOKEN and any RSM_KAFKA_PASSWORD
          resources:
            # The standby needs as much as the owner. A CPU limit would pause batches whenever a refit runs.
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a restart does not help while Kafka or Redis is down.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
