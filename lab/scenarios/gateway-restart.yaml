about: Three gateways on one Redis are restarted in turn, under clients with the SDK's retries.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
gateways: 3
client: {stream: 0.5, timeout: 10s}
shapes:
  chat: {prompt: [100, 400], output: [20, 100], max_tokens: 1024}
phases:
  - {name: steady, duration: 20s, load: 0.5}
events:
  - {at: 2s, do: restart_gateways}
arms:
  tidegate: {via: tidegate}
