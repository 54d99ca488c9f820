# docker compose -f docker/compose.yaml up                        the CPU server
# docker compose -f docker/compose.yaml up tensorserve-gpu        the GPU server, on port 8001
# docker compose -f docker/compose.yaml --profile prometheus up   with Prometheus on port 9090
name: tensorserve

x-server: &server
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the drain timeout of 25 seconds.
  stop_grace_period: 35s
  volumes: ["${MODEL_REPOSITORY:-models}:/models:ro"]
  environment: [TENSORSERVE_API_KEY]

services:
  tensorserve:
    <<: *server
    image: tensorserve
    build: { context: .., target: cpu }
    ports: ["${PUBLISH_ADDRESS:-127.0.0.1}:8000:8000"]

  tensorserve-gpu:
    <<: *server
    profiles: [gpu]
    image: tensorserve:cuda
    build: { context: .., target: cuda }
    ports: ["${PUBLISH_ADDRESS:-127.0.0.1}:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

volumes:
  models:
