# After Snow's "LLM Serving from Scratch", whose shedding rule is the last arm.
about: Real TinyGPT at three times its capacity.
fleet:
  replicas: 1
  engine: {model: tinygpt, max_seqs: 8, kv_blocks: 512, block_size: 16}
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  app: {slo: {ttft: 0.5s, tpot: 50ms}}
shapes:
  call: {prompt: [32, 128], output: [16, 64]}
phases:
  - {name: spike, duration: 20s, load: 3}
arms:
  tidegate: {via: tidegate}
  accept-everything: {via: direct}
  fixed-rule: {via: direct, engine: {shed_waiting: 6, shed_kv: 0.9}}
