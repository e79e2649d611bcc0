about: Two tenants flood, one with documents and one with chats. Tokens should follow weights, 2 to 1.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  documents: {share: 1, weight: 2, mix: {document: 1}, slo: &slo {ttft: 1s, tpot: 40ms}}
  chats: {share: 7, weight: 1, mix: {chat: 1}, slo: *slo}
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
  document: {prompt: [4000, 8000], output: [60, 200], max_tokens: 1024}
phases:
  - {name: flood, duration: 30s, rate: 120}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  haproxy-16: {via: haproxy, per_replica: 16, queue_timeout: 0.3s}
