about: Three priorities at 1.7 times capacity, beside peers that are tuned in the same run.
fleet:
  replicas: 1
  engine:
    server: vllm
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_context: 4096
    max_step_tokens: 512
client: {stream: true, attempts: 1, timeout: 10s}
tenants:
  high: {share: 12, priority: high, slo: &slo {ttft: 2s, tpot: 200ms}}
  normal: {share: 28, slo: *slo}
  low: {share: 60, priority: low, slo: *slo}
shapes:
  chat: {prompt: [20, 100], output: [16, 48]}
  document: {prompt: [400, 800], output: [16, 48]}
phases:
  - {name: overload, duration: 40s, load: 1.7, mix: {chat: 19, document: 1}}
arms:
  tidegate: {via: tidegate}
  haproxy: {via: haproxy, per_replica: 24, queue_timeout: 1s, tune: [per_replica, queue_timeout]}
  smg-priority:
    via: smg
    per_replica: 24
    reserved: 2
    queue_timeout: 1s
    tune: [per_replica, reserved, preempt]
  vllm-priority: {via: direct, engine: {scheduling_policy: priority}}
  vllm-priority-capped:
    {via: direct, engine: {scheduling_policy: priority, max_seqs: 32}, tune: [max_seqs]}
