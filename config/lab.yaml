# The policy of `tidegate-lab up`. It names replicas, tenants, priorities and objectives, and no
# limits: the gateway finds those. The keys are public, so keep the listeners on loopback.
listen: 127.0.0.1:8080
admin:
  listen: 127.0.0.1:8081
pools:
  tinygpt:
    # The lab starts one replica for each entry, on a free port that replaces the one given here.
    replicas: [http://127.0.0.1:9001, http://127.0.0.1:9002, http://127.0.0.1:9003]
tenants:
  chat: # served first; a call that cannot start in time is refused at the door
    keys: [demo-chat]
    priority: high
    slo: {ttft: 2s, tpot: 100ms}
  agents: # every call is answered, late if need be
    keys: [demo-agents]
  batch: # uses what the others leave, and is refused first
    keys: [demo-batch]
    priority: low
