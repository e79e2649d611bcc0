about: Twenty streams of five kinds on one replica, which is killed while another stands by.
fleet:
  replicas: 2
  standby: 1
  engine:
    server: vllm
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_context: 4096
    max_step_tokens: 8192 # on a CPU, vLLM 0.32 dies if a seeded prompt is split between steps
    args: [--enable-auto-tool-choice, --tool-call-parser=hermes]
client: {stream: true, attempts: 3, timeout: 2m}
shapes:
  chat: {prompt: 100, output: 300}
  chat-tools: {prompt: 100, output: 300, tools: true}
  chat-seeded:
    {prompt: 100, output: 300, sampling: {seed: 7, frequency_penalty: 0.2, reasoning_effort: low}}
  # Messages has no `ignore_eos`. Greedy, the model repeats the prompt's refrain up to the limit.
  messages-tools: {prompt: 100, output: 300, api: messages, tools: true, sampling: {temperature: 0}}
  responses-tools: {prompt: 100, output: 300, api: responses, tools: true}
phases:
  - {name: chat, calls: 4, mix: {chat: 1}}
  - {name: chat-tools, calls: 4, mix: {chat-tools: 1}}
  - {name: chat-seeded, calls: 4, mix: {chat-seeded: 1}}
  - {name: messages-tools, calls: 4, mix: {messages-tools: 1}}
  - {name: responses-tools, calls: 4, mix: {responses-tools: 1}}
events:
  - {at: 0s, streams: 20, do: kill, replica: 0}
arms:
  tidegate: {via: tidegate}
  haproxy: {via: haproxy}
