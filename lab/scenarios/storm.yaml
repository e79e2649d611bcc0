# The experiment of Zhang and Wang, "Cancellation Is Not Enough" (arXiv 2611.08684), at 1/30 of its
# time. Their six arms come first; `tidegate` is coalescing with a grace period.
about: A short burst, then light load, from clients that time out and retry.
fleet:
  replicas: 2
  # 200,000 tokens of KV each. No prefix cache: a retry costs as much as the attempt it follows.
  engine: {kv_blocks: 12500, prefix_cache: false}
client: {timeout: 4s, attempts: 4, backoff: 17ms}
shapes:
  call: {prompt: 2000, output: 24}
phases:
  - {name: before, duration: 3s, load: 0.6}
  - {name: burst, duration: 3.6s, load: 2.7}
  - {name: later, duration: 24s, load: 0.6}
arms:
  retries-off: {via: direct, client: {attempts: 1}}
  no-cancellation: {via: direct, engine: {abort_on_disconnect: false}}
  cancellation: {via: direct}
  retry-budget: {via: direct, client: {retry_budget: {share: 0.1}}}
  no-grace: {via: tidegate, policy: {defaults: {coalesce: {grace: 0s}}}}
  tidegate: {via: tidegate}
  coalesce-off: {via: tidegate, policy: {defaults: {coalesce: "off"}}}
  nginx: {via: nginx}
  vllm-router: {via: vllm-router}
  smg: {via: smg}
  litellm: {via: litellm}
  smg-2s: {via: smg, per_replica: 8, queue_timeout: 2s}
  smg-3s: {via: smg, per_replica: 8, queue_timeout: 3s}
