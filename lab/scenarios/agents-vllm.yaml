about: Sixteen coding agents, scaled down to a small model whose cache holds about four.
fleet:
  replicas: 1
  engine:
    server: vllm
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_context: 4096
    max_step_tokens: 512
    kv_blocks: 64
    block_size: 128
warm_up: 24s
settle: 15s
client: {stream: true}
tenants:
  agents:
    users: 16
    sessions: {trace: synthetic, divide_input: 40, divide_output: 20, divide_pause: 33}
phases:
  - {name: work, duration: 120s}
arms:
  tidegate: {via: tidegate}
  direct: {via: direct}
  four-users: {via: direct, users: {agents: 4}}
  thunderagent: {via: thunderagent, args: [--scheduler-interval=0.15]} # 5 s, divided like the pauses
