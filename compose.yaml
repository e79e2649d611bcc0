# The lab in containers: two gateways behind one address, Redis, and three TinyGPT replicas.
# See docs/compose.md. Its keys are public, so every port is published on loopback only.
name: tidegate

services:
  balancer:
    image: haproxy:3.2-alpine
    command: [haproxy, -f, /etc/tidegate/haproxy.cfg]
    volumes: ["./config/compose/haproxy.cfg:/etc/tidegate/haproxy.cfg:ro"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/ready"]
      interval: 3s
      start_period: 30s
    stop_grace_period: 130s
    depends_on:
      gateway: {condition: service_healthy}

  gateway:
    build: {context: ., target: gateway}
    command: [tidegate, serve, --config, /etc/tidegate/policy.yaml]
    # The folder, not the file: an edit that replaces the file is then seen too.
    volumes: ["./config/compose:/etc/tidegate:ro"]
    deploy: {replicas: 2}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      interval: 3s
      start_period: 30s
    stop_grace_period: 130s # longer than timeouts.shutdown
    restart: unless-stopped
    depends_on:
      redis: {condition: service_healthy}
      replica: {condition: service_healthy}

  replica:
    build: {context: ., target: replica}
    command: [tidegate-replica, --host, 0.0.0.0, --port, "9000", --drain-seconds, "30"]
    deploy: {replicas: 3}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/ready')"]
      interval: 3s
      start_period: 120s
    stop_grace_period: 40s # longer than --drain-seconds
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    # Nothing goes to disk: it holds replies, and the gateways refill it after a restart.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --protected-mode, "no"]
    healthcheck:
      test: [CMD, redis-cli, -h, 127.0.0.1, -p, "6379", ping]
      interval: 3s
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./config/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./config/prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tidegate.json
    volumes:
      - ./config/compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/tidegate.yaml:ro
      - ./config/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tidegate.yaml:ro
      - ./config/grafana/tidegate.json:/etc/grafana/dashboards/tidegate.json:ro
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 60s
    depends_on: [prometheus]
