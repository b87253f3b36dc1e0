# The whole stack on one machine, published on loopback. `make up` writes the secrets into .env and starts it.

x-rsm: &rsm
  build: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-logging: &logging
  driver: local # rotates logs, unlike the default driver

services:
  kafka:
    image: apache/kafka:4.2.1
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/19092"]
      interval: 3s
      retries: 40
    restart: unless-stopped
    logging: *logging

  redis:
    image: redis:7.4-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?run make up, which writes deploy/.env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 3s
      retries: 40
    restart: unless-stopped
    logging: *logging

  worker:
    <<: *rsm
    environment:
      RSM_KAFKA: kafka:19092
      RSM_REDIS: redis://:${REDIS_PASSWORD}@redis:6379
      RSM_GRAPH: ${RSM_GRAPH:-demo}
      RSM_HTTP_TOKEN: ${RSM_HTTP_TOKEN:?run make up, which writes deploy/.env}
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      kafka: {condition: service_healthy}
      redis: {condition: service_healthy}
    stop_grace_period: 30s
    restart: unless-stopped
    logging: *logging

  # It always feeds the graph `demo`, so that synthetic events never reach another graph.
  stream:
    <<: *rsm
    command: generate --endless --rate ${RATE:-500} --kafka kafka:19092 --graph demo
    healthcheck:
      disable: true
    init: true
    depends_on:
      worker: {condition: service_healthy}
    restart: on-failure
    logging: *logging

  prometheus:
    image: prom/prometheus:v3.5.0
    environment:
      RSM_HTTP_TOKEN: ${RSM_HTTP_TOKEN}
    # Prometheus reads the token from a file beside its configuration, and the mounted directory is read-only.
    entrypoint:
      - sh
      - -ec
      - |
        ln -sf /etc/prometheus/*.yml /tmp
        echo "$$RSM_HTTP_TOKEN" >/tmp/http_token
        exec prometheus --config.file=/tmp/prometheus.yml --storage.tsdb.path=/prometheus
    tmpfs: ["/tmp:mode=1777"]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped
    logging: *logging

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make up, which writes deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rsm-stream.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped
    logging: *logging

volumes:
  kafka:
  redis:
  prometheus:
  grafana:
