global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: rsm-stream
    authorization:
      credentials_file: http_token # contains RSM_HTTP_TOKEN; the path is relative to this file
    static_configs:
      - targets: ["worker:8000"]
