about: Forty streams on two replicas, one of which is killed after two seconds.
fleet:
  replicas: 2
  engine: {kv_blocks: 2000} # 32,000 tokens each
client: {stream: true, attempts: 3, timeout: 10s}
shapes:
  stream: {prompt: 200, output: 250, max_tokens: 1024}
phases:
  - {name: streams, calls: 40}
events:
  - {at: 2s, do: kill, replica: 0}
arms:
  tidegate: {via: tidegate}
  haproxy: {via: haproxy}
  nginx: {via: nginx}
  vllm-router: {via: vllm-router}
  smg: {via: smg}
  litellm: {via: litellm}
