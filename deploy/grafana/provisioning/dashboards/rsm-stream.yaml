apiVersion: 1
providers:
  - name: rsm-stream
    type: file
    options:
      path: /etc/grafana/dashboards
