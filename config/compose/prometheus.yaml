global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: tidegate
    authorization: {credentials: demo-admin}
    dns_sd_configs:
      - {names: [gateway], type: A, port: 8081, refresh_interval: 5s}
  - job_name: replicas
    dns_sd_configs:
      - {names: [replica], type: A, port: 9000, refresh_interval: 5s}
