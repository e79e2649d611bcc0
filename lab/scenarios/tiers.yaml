about: Three priorities at about three times capacity, with a change of workload in the middle.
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
  - {name: chats, duration: 10s, rate: 130, mix: {chat: 1}}
  - {name: documents, duration: 10s, rate: 30, mix: {chat: 65, document: 35}}
  - {name: chats-again, duration: 10s, rate: 130, mix: {chat: 1}}
arms:
  tidegate: {via: tidegate}
  nginx: {via: nginx}
  vllm-router: {via: vllm-router}
  smg: {via: smg}
  litellm: {via: litellm}
  haproxy-8: {via: haproxy, per_replica: 8, queue_timeout: 0.6s}
  haproxy-12: {via: haproxy, per_replica: 12, queue_timeout: 0.6s} # its most good tokens
  haproxy-24: {via: haproxy, per_replica: 24, queue_timeout: 0.6s} # its best goodput
  smg-priority:
    {via: smg, per_replica: 24, reserved: 12, queue_timeout: 1s, args: [--policy, least_load]}
