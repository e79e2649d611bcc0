about: An offline batch that saturates the engines, where a gateway should cost no throughput.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
phases:
  - {name: batch, calls: 1000}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
