# Prometheus, Jaeger and Grafana for runs on this machine. docs/how-to/telemetry.md says how to use them.
# None has a password, so each listens on loopback alone.
name: longrein-monitoring

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host # To reach a run that listens on loopback.
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  jaeger:
    image: jaegertracing/all-in-one:1.72.0
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      MEMORY_MAX_TRACES: "100000"
    ports:
      - 127.0.0.1:4318:4318
      - 127.0.0.1:16686:16686

  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/longrein/dashboard.json
    volumes:
      - ./dashboard.json:/etc/longrein/dashboard.json:ro
      - ./grafana-sources.yml:/etc/grafana/provisioning/datasources/longrein.yml:ro

volumes:
  prometheus:
