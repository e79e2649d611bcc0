about: 100,000 calls amid disconnects, retries, kills, hangs and reloads, each reply checked.
fleet:
  replicas: 3
  engine: {step_ms: 2, decode_ms: 0, prefill_rate: 10000000}
settle: 15s # a call whose client has left is kept for a grace period of 10 s
client:
  stream: 0.5
  timeout: [1s, 3s]
  attempts: 4
  backoff: 50ms
  idempotency_keys: 0.3
  disconnects: 0.1
  disconnect_within: 30ms
tenants:
  high: {count: 3, priority: high}
  normal: {count: 10, share: 3}
  low: {count: 3, priority: low}
shapes:
  call: {prompt: [30, 300], output: [8, 16], max_tokens: 64}
phases:
  - {name: chaos, duration: 400s, calls: 100000}
events:
  - {at: 1s, every: 11s, do: kill, lasts: 1s}
  - {at: 2s, every: 7s, do: reload}
  - {at: 3s, every: 13s, do: cut, lasts: 200ms}
  - {at: 4s, every: 17s, do: hang, lasts: 2s}
  - {at: 9s, every: 19s, do: stall_metrics, lasts: 3s}
arms:
  tidegate: {via: tidegate}
  # Keyed answers are kept for ten minutes, longer than this drill, so above they add up. With a
  # short replay, any memory that keeps growing is a leak.
  short-replay: {via: tidegate, policy: {defaults: {coalesce: {replay: 10s}}}}
