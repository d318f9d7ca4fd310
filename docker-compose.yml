# A demo stack: a stream of vehicle readings goes through Kafka into TFRecord shards under ./dataset.
# See docs/deployment.md.
name: headrace

x-headrace: &headrace
  image: headrace:0.2.0
  pull_policy: never
  # Your own ids, so that the shards are yours. They are 1000 for the first user of most Linux machines.
  user: "${HOST_UID:-1000}:${HOST_GID:-1000}"
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 90s

services:
  kafka:
    image: apache/kafka:4.3.1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://:29093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      <<: *health
      interval: 10s # Each check starts a JVM.
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]

  registry:
    image: ghcr.io/aiven-open/karapace:6.2.0
    entrypoint: [python3, -m, karapace]
    ports: ["127.0.0.1:8081:8081"]
    environment:
      KARAPACE_KARAPACE_REGISTRY: "true"
      KARAPACE_BOOTSTRAP_URI: kafka:19092
      KARAPACE_ADVERTISED_HOSTNAME: registry
      KARAPACE_ADVERTISED_PROTOCOL: http
      KARAPACE_HOST: 0.0.0.0
      KARAPACE_PORT: 8081
      KARAPACE_LOG_LEVEL: WARNING
    depends_on:
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *health
      # /_health answers 200 some five seconds before Karapace is the primary, which alone takes a schema.
      test:
        - CMD
        - python3
        - -c
        - >-
          import json, urllib.request as r;
          assert json.load(r.urlopen('http://127.0.0.1:8081/_health'))['status']['schema_registry_is_primary']

  # Makes the topic, without which Headrace does not start, and gives it a backlog.
  first-messages:
    <<: *headrace
    command: [demo, --send-to, /etc/headrace/headrace.yaml]
    volumes: ["./deploy/compose:/etc/headrace:ro"]
    depends_on:
      registry: {condition: service_healthy}

  producer:
    <<: *headrace
    command: [demo, --forever, --send-to, /etc/headrace/headrace.yaml]
    restart: on-failure
    volumes: ["./deploy/compose:/etc/headrace:ro"]
    depends_on:
      first-messages: {condition: service_completed_successfully}

  # Docker makes a missing ./dataset as root, and Headrace does not run as root.
  dataset-folder:
    <<: *headrace
    user: root
    cap_add: [CHOWN]
    network_mode: none
    entrypoint: [chown, "${HOST_UID:-1000}:${HOST_GID:-1000}", /data]
    volumes: ["./dataset:/data"]

  headrace:
    <<: *headrace
    build: {context: ., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [run, /etc/headrace/headrace.yaml]
    restart: on-failure
    stop_grace_period: 30s # Above the config's shutdown_timeout.
    ports: ["127.0.0.1:9464-9469:9464"] # One for each replica, up to the topic's six partitions.
    volumes: ["./deploy/compose:/etc/headrace:ro", "./dataset:/data"]
    depends_on:
      first-messages: {condition: service_completed_successfully}
      dataset-folder: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

  prometheus:
    image: prom/prometheus:v3.14.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:13.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  kafka:
  prometheus:
