about: Each replica in turn is drained, restarted and undrained, under clients that never retry.
fleet:
  replicas: 3
client: {stream: 0.5, attempts: 1, timeout: 10s}
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
phases:
  - {name: steady, duration: 20s, load: 0.4}
events:
  - {at: 2s, do: upgrade}
arms:
  tidegate: {via: tidegate}
  nginx: {via: nginx}
  haproxy: {via: haproxy}
  smg: {via: smg, args: [--disable-circuit-breaker, --policy, round_robin]}
