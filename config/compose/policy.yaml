# The gateways of compose.yaml. The keys and the token are public: keep the ports on loopback.
listen: 0.0.0.0:8080
admin:
  listen: 0.0.0.0:8081
  token: demo-admin
redis:
  url: redis://redis:6379
pools:
  tinygpt:
    replicas: [dns+http://replica:9000] # every container of the service, however it is scaled
tenants:
  chat:
    keys: [demo-chat]
    priority: high
    slo: {ttft: 2s, tpot: 100ms}
  agents:
    keys: [demo-agents]
  batch:
    keys: [demo-batch]
    priority: low
