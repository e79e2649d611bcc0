# yaml-language-server: $schema=../policy.schema.json
# A lost call wastes a whole run, and SDKs retry on their own. So every call is answered, late if
# need be, and a retry joins the call that it repeats.
pools:
  coder:
    replicas: [http://10.0.0.1:8000, http://10.0.0.2:8000, http://10.0.0.3:8000]
    canary: {} # notice a replica with other weights or another chat template

defaults: # for all tenants
  slo: {ttft: 10s} # calls that can still meet it go first
  late: deliver # and the others are not given up
  coalesce:
    grace: 30s # longer than your framework's pause between attempts
  limits: {concurrency: 128} # a runaway loop gets 429s before it fills the queue

tenants:
  product:
    keys: ["${PRODUCT_KEY}"]
    weight: 3 # three quarters of the tokens, while both tenants have calls waiting
  research:
    keys: ["${RESEARCH_KEY}"]
    limits: {tokens_per_minute: 2000000} # on top of the default limit
    endpoints: {/v1/embeddings: low} # indexing can wait
