about: The traffic of tiers at half of capacity, where a gateway should refuse nothing.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  high: {share: 12, priority: high, slo: &slo {ttft: 1s, tpot: 40ms}}
  normal: {share: 28, slo: *slo}
  low: {share: 60, priority: low, slo: *slo}
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
  document: {prompt: [4000, 8000], output: [60, 200], max_tokens: 1024}
phases:
  - {name: chats, duration: 10s, load: 0.5, mix: {chat: 1}}
  - {name: documents, duration: 10s, load: 0.5, mix: {chat: 65, document: 35}}
  - {name: chats-again, duration: 10s, load: 0.5, mix: {chat: 1}}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
