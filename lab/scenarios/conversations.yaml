about: Two minutes of a chat service, with long prompts and shared prefixes, at half its pace.
fleet:
  replicas: 4
  engine: {model: sim-gpu}
speedup: 5
client: {stream: true}
tenants:
  app: {slo: {ttft: 15s, tpot: 100ms}}
phases:
  - {name: chats, trace: synthetic, speed: 0.5, duration: 4m}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  smg-cache-aware: {via: smg, args: [--policy, cache_aware]}
