about: Conversations that fit the fleet's prefix caches only if each stays on one replica.
fleet:
  replicas: 4
  engine: {kv_blocks: 6250} # 100,000 tokens each
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  app: {slo: {ttft: 1s, tpot: 40ms}}
shapes:
  turn:
    shared_prefix: 500
    prompt: [200, 800]
    output: [20, 60]
    max_tokens: 1024
    turns: 8
    conversations: 100
phases:
  - {name: conversations, duration: 30s, rate: 40}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  smg-cache-aware: {via: smg, args: [--policy, cache_aware]}
