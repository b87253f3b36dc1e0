apiVersion: v1
kind: Service
metadata:
  name: rsm-stream
  labels: &labels
    app.kubernetes.io/name: rsm-stream
spec:
  selector: *labels
  ports:
    - {name: http, port: 8000, targetPort: http}
