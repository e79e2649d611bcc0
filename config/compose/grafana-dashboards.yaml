apiVersion: 1
providers:
  - name: tidegate
    options: {path: /etc/grafana/dashboards}
