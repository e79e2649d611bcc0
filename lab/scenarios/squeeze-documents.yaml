about: A high tenant arrives once long low-priority documents have filled the fleet.
fleet:
  replicas: 2
  engine: {model: sim-gpu}
speedup: 3
drain: 20s # low stays while high's last calls are answered
settle: 4m
client: {stream: true}
tenants:
  high: {priority: high, slo: {ttft: 2s, tpot: 80ms}, mix: {chat: 1}, client: {attempts: 1}}
  low: {priority: low, users: 60, mix: {document: 1}}
shapes:
  chat: {prompt: [500, 3000], output: [100, 400], max_tokens: 1024}
  document: {prompt: [30000, 90000], output: [200, 600], max_tokens: 1024}
phases:
  - {name: low-alone, duration: 50s}
  - {name: both, duration: 60s, rate: 2}
arms:
  tidegate: {via: tidegate}
  without-high: {via: tidegate, without: [high]} # the throughput that low should mostly keep
  without-low: {via: tidegate, without: [low]}
  haproxy: {via: haproxy, per_replica: 12}
  smg-priority: {via: smg, per_replica: 12, reserved: 20, preempt: true}
  vllm-priority: {via: direct, engine: {scheduling_policy: priority}}
