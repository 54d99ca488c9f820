# docker compose -f docker/compose.yaml up                        HTTP on 8000, gRPC on 8001
# docker compose -f docker/compose.yaml up tensorserve-gpu        the GPU server, on 8100 and 8101
# docker compose -f docker/compose.yaml --profile prometheus up   Prometheus on 9090, Grafana on 3000
name: tensorserve

x-server: &server
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the drain timeout of 25 seconds.
  stop_grace_period: 35s
  volumes: ["${MODEL_REPOSITORY:-models}:/models:ro"]
  # Passed on only where it is set. The form KEY: ${KEY} would pass a blank one, which is refused.
  environment: [TENSORSERVE_API_KEY]

services:
  tensorserve:
    <<: *server
    image: tensorserve
    build: { context: .., target: cpu }
    ports:
      - "${PUBLISH_ADDRESS:-127.0.0.1}:8000:8000"
      - "${PUBLISH_ADDRESS:-127.0.0.1}:8001:8001"

  tensorserve-gpu:
    <<: *server
    profiles: [gpu]
    image: tensorserve:cuda
    build: { context: .., target: cuda }
    ports:
      - "${PUBLISH_ADDRESS:-127.0.0.1}:8100:8000"
      - "${PUBLISH_ADDRESS:-127.0.0.1}:8101:8001"
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [prometheus]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      # Anyone who reaches the port may look, and there is no account with a well-known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tensorserve.json
      # No usage reports, update checks or downloads.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/tensorserve.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/tensorserve.yaml:ro
      - ./grafana/tensorserve.json:/etc/grafana/dashboards/tensorserve.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
