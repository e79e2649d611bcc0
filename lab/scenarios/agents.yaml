about: Forty coding agents, whose sessions together outgrow the fleet's prefix caches.
fleet:
  replicas: 2
  engine: {model: sim-gpu, metrics: vllm}
speedup: 10
warm_up: 150s
settle: 15m # Tidegate holds a refused call for its retry, by the wall clock
client: {stream: true}
tenants:
  agents: {users: 40, sessions: {trace: synthetic}}
phases:
  - {name: work, duration: 750s}
arms:
  tidegate: {via: tidegate}
  smg-cache-aware: {via: smg, args: [--policy, cache_aware]}
  haproxy-sticky: {via: haproxy, sticky: true, per_replica: 3}
  thunderagent: {via: thunderagent}
  thunderagent-decay: {via: thunderagent, args: [--use-acting-token-decay]}
