# yaml-language-server: $schema=../policy.schema.json
# People are watching the reply appear. A late answer is worth little, so a call that cannot start
# in time is refused at once, and the page can say so.
pools:
  llama: # the model name that clients ask for
    replicas: [http://10.0.0.1:8000, http://10.0.0.2:8000]
    fallback: llama-small
    cost_per_hour: 2.5 # of one replica; shows the cost per delivered token
  llama-small:
    replicas: [http://10.0.0.3:8000]

tenants:
  paid:
    keys: ["${PAID_KEY}"] # `tidegate keygen` makes one, and a hash that can stand here instead
    priority: high # served first, and displaces others from a full queue
    slo: {ttft: 1s, tpot: 40ms} # 25 tokens a second, which is faster than people read
  free:
    keys: ["${FREE_KEY}"]
    slo: {ttft: 3s, tpot: 80ms}
    allow_fallback: true # the small model's answer is better than a refusal
    reserve: 0.1 # paying users cannot shut it out altogether
    limits: {requests_per_minute: 600} # beyond it: 429, with Retry-After
