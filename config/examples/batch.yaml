# yaml-language-server: $schema=../policy.schema.json
# Offline jobs fill the capacity that live traffic leaves, and give way when it comes back.
queue:
  max_requests: 5000 # room for a job's backlog; live calls displace it when the queue is full
  max_bytes: 1GiB

pools:
  llama:
    replicas: [http://10.0.0.1:8000, http://10.0.0.2:8000]

tenants:
  live:
    keys: ["${LIVE_KEY}"]
    priority: high
    slo: {ttft: 2s, tpot: 50ms} # batch calls are held back to keep this
  batch:
    keys: ["${BATCH_KEY}"]
    priority: low
    reserve: 0.05 # it still advances when live traffic could take everything
    max_wait: 10m # raise the timeouts of the client, and of any load balancer, to match
    coalesce:
      replay: 1h # a restarted job that sends Idempotency-Keys gets its answers back, not new ones
