apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rsm-stream
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # an outage of Kafka or Redis must not block a node's drain
  selector:
    matchLabels:
      app.kubernetes.io/name: rsm-stream
