about: The storm's traffic held at 1.5 times capacity for a minute.
fleet:
  replicas: 2
  # 200,000 tokens of KV each. No prefix cache: a retry costs as much as the attempt it follows.
  engine: {kv_blocks: 12500, prefix_cache: false}
client: {timeout: 4s, attempts: 4, backoff: 17ms}
tenants:
  app: {late: deliver}
shapes:
  call: {prompt: 2000, output: 24}
phases:
  - {name: overload, duration: 60s, load: 1.5}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  smg-2s: {via: smg, per_replica: 8, queue_timeout: 2s}
