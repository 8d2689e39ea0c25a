# Moesaic on the CPU, with Prometheus and Grafana:  docker compose -f docker/compose.yaml up
# For GPUs, add  -f docker/compose.gpu.yaml.  All ports are on this machine's loopback.
name: moesaic
services:
  moesaic:
    image: moesaic:0.1.0-cpu
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    command: serve ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host 0.0.0.0 ${ARGS:-}
    environment: [HF_TOKEN]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9000:9000"]
    volumes: ["data:/data"]
    shm_size: 2gb
    stop_grace_period: 30s # open requests have 20 s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 1h
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view. Editing takes Grafana's first login, admin.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/source.yaml:/etc/grafana/provisioning/datasources/moesaic.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/moesaic.yaml:ro
      - ../helm/monitoring/dashboards:/etc/dashboards:ro
volumes:
  data:
  prometheus:
