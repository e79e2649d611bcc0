about: Agents that share a cached prefix of 8,000 tokens, a quarter of each replica's KV.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
shapes:
  step: {shared_prefix: 8000, prompt: [100, 400], output: [20, 100], max_tokens: 1024}
phases:
  - {name: batch, calls: 1000}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
