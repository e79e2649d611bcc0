about: The storm with unequal timeouts and reply lengths, so that no one queue timeout fits.
fleet:
  replicas: 2
  # 200,000 tokens of KV each. No prefix cache: a retry costs as much as the attempt it follows.
  engine: {kv_blocks: 12500, prefix_cache: false}
client: {timeout: [1.5s, 4s, 12s], attempts: 4, backoff: 17ms}
tenants:
  app: {mix: {short: 9, long: 1}}
shapes:
  short: {prompt: 2000, output: 14, max_tokens: 1024}
  long: {prompt: 2000, output: 120, max_tokens: 1024}
phases:
  - {name: before, duration: 3s, load: 0.6}
  - {name: burst, duration: 3.6s, load: 2.7}
  - {name: later, duration: 24s, load: 0.6}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  smg-4: {via: smg, per_replica: 4, queue_timeout: 1s, args: [--policy, least_load]}
  smg-8: {via: smg, per_replica: 8, queue_timeout: 2s} # its best in storm
  haproxy-8: {via: haproxy, per_replica: 8, queue_timeout: 0.5s}
