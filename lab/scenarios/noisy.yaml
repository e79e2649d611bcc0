about: Two tenants of one priority. One floods with documents, the other stays under its share.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  noisy: {share: 3, mix: {document: 1}, slo: &slo {ttft: 1s, tpot: 40ms}}
  quiet: {share: 2, mix: {chat: 1}, slo: *slo}
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
  document: {prompt: [4000, 8000], output: [60, 200], max_tokens: 1024}
phases:
  - {name: flood, duration: 30s, rate: 25}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  haproxy-4: {via: haproxy, per_replica: 4, queue_timeout: 0.3s}
