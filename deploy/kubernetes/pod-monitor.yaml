# Scrapes each worker with the token. It needs the Prometheus Operator, so kustomization.yaml does not list it.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rsm-stream
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: rsm-stream
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: rsm-stream, key: RSM_HTTP_TOKEN}
