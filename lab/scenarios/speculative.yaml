about: An engine that keeps up with ease, and sends three tokens in each event.
fleet:
  replicas: 1
  engine: {model: sim-gpu, step_ms: 24, tokens_per_step: 3}
client: {stream: true, attempts: 1}
tenants:
  app: {slo: {ttft: 1s, tpot: 30ms}}
shapes:
  chat: {prompt: 300, output: 240, max_tokens: 1024}
phases:
  - {name: steady, duration: 30s, rate: 10}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
