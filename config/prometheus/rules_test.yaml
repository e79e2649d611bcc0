# Each pool, tenant or replica below is named for what happens to it in the 41st minute.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: trends
    interval: 1m
    input_series:
      # Queue and latency rise together; KV is full too, but that is a symptom.
      - series: tidegate_queued{pool="overloaded"}
        values: 0x39 40x10
      - series: tidegate_first_token_seconds_sum{pool="overloaded"}
        values: 0+60x39 2400+1200x10
      - series: tidegate_first_token_seconds_count{pool="overloaded"}
        values: 0+600x50
      - series: tidegate_replica_kv_usage{pool="overloaded"}
        values: 0.4x39 0.9x10
      # Latency rises with no queue.
      - series: tidegate_queued{pool="cramped"}
        values: 0x50
      - series: tidegate_first_token_seconds_sum{pool="cramped"}
        values: 0+60x39 2400+1200x10
      - series: tidegate_first_token_seconds_count{pool="cramped"}
        values: 0+600x50
      - series: tidegate_replica_kv_usage{pool="cramped"}
        values: 0.4x39 0.95x10
      - series: tidegate_replica_preemptions_total{pool="preempting"}
        values: 0+0x39 0+120x10
      - series: tidegate_calls_total{pool="preempting"}
        values: 0+600x50
      - series: tidegate_time_per_token_seconds_sum{pool="slow"}
        values: 0+6x39 240+30x10
      - series: tidegate_time_per_token_seconds_count{pool="slow"}
        values: 0+600x50
      - series: tidegate_delivered_tokens_total{pool="slow"}
        values: 0+6000x50
      - series: tidegate_replica_info{pool="slow", replica="a", state="up"}
        values: 1x50
      # The same rise is no fault when traffic has grown.
      - series: tidegate_time_per_token_seconds_sum{pool="busier"}
        values: 0+6x39 240+30x10
      - series: tidegate_time_per_token_seconds_count{pool="busier"}
        values: 0+600x50
      - series: tidegate_delivered_tokens_total{pool="busier"}
        values: 0+6000x39 240000+30000x10
      - series: tidegate_replica_info{pool="busier", replica="a", state="up"}
        values: 1x50
      # Batch size and throughput fall: a fault only if calls are waiting.
      - series: tidegate_queued{pool="starved"}
        values: 0x39 40x10
      - series: tidegate_replica_running{pool="starved"}
        values: 30x39 2x10
      - series: tidegate_delivered_tokens_total{pool="starved"}
        values: 0+6000x39 240000+600x10
      - series: tidegate_replica_info{pool="starved", replica="a", state="up"}
        values: 1x50
      - series: tidegate_queued{pool="quieter"}
        values: 0x50
      - series: tidegate_replica_running{pool="quieter"}
        values: 30x39 2x10
      - series: tidegate_delivered_tokens_total{pool="quieter"}
        values: 0+6000x39 240000+600x10
      - series: tidegate_replica_info{pool="quieter", replica="a", state="up"}
        values: 1x50
      - series: tidegate_first_token_seconds_sum{pool="starved"}
        values: 0+60x39 2400+1200x10
      - series: tidegate_first_token_seconds_count{pool="starved"}
        values: 0+600x50
      # The second pool merely falls idle.
      - series: tidegate_replica_prefix_queries_total{pool="retemplated"}
        values: 0+6000x50
      - series: tidegate_replica_prefix_hits_total{pool="retemplated"}
        values: 0+4800x39 192000+600x10
      - series: tidegate_replica_prefix_queries_total{pool="quieter"}
        values: 0+6000x39 240000+0x10
      - series: tidegate_replica_prefix_hits_total{pool="quieter"}
        values: 0+4800x39 192000+0x10
    promql_expr_test:
      - expr: ALERTS
        eval_time: 39m
        exp_samples: []
      - expr: count by (alertname, pool, tenant, replica) (ALERTS{alertstate="firing"})
        eval_time: 49m
        exp_samples:
          - {labels: '{alertname="TidegateOverload", pool="overloaded"}', value: 1}
          - {labels: '{alertname="TidegateKvPressure", pool="cramped"}', value: 1}
          - {labels: '{alertname="TidegateKvPressure", pool="preempting"}', value: 1}
          - {labels: '{alertname="TidegateSlowdown", pool="slow"}', value: 1}
          - {labels: '{alertname="TidegateStarvedScheduler", pool="starved"}', value: 1}
          - {labels: '{alertname="TidegatePrefixHitsDropped", pool="retemplated"}', value: 1}

  - name: one tenant, while the total looks fine
    interval: 1m
    input_series:
      - series: tidegate_delivered_total{tenant="large", objective="met"}
        values: 0+60000x50
      - series: tidegate_delivered_total{tenant="large", objective="missed"}
        values: 0+60x50
      - series: tidegate_objective_seconds{tenant="large", objective="ttft"}
        values: 1x50
      - series: tidegate_delivered_total{tenant="late", objective="met"}
        values: 0+60x39 2400+30x10
      - series: tidegate_delivered_total{tenant="late", objective="missed"}
        values: 0+0x39 0+30x10
      - series: tidegate_objective_seconds{tenant="late", objective="ttft"}
        values: 1x50
      - series: tidegate_delivered_total{tenant="hopeless", objective="met"}
        values: 0+60x39 2400+0x10
      - series: tidegate_delivered_total{tenant="hopeless", objective="missed"}
        values: 0+0x39 0+60x10
      - series: tidegate_objective_seconds{tenant="hopeless", objective="ttft"}
        values: 1x50
      - series: tidegate_delivered_total{tenant="relaxed", objective="met"}
        values: 0+60x39 2400+0x10
      - series: tidegate_delivered_total{tenant="relaxed", objective="missed"}
        values: 0+0x39 0+60x10
      - series: tidegate_calls_total{tenant="hopeless"}
        values: 0+60x50
      - series: tidegate_unattainable_total{tenant="hopeless", objective="ttft"}
        values: 0+0x39 0+60x10
    promql_expr_test:
      - expr: ALERTS
        eval_time: 39m
        exp_samples: []
      - expr: count by (alertname, pool, tenant, replica) (ALERTS{alertstate="firing"})
        eval_time: 49m
        exp_samples:
          - {labels: '{alertname="TidegateTenantObjective", tenant="late"}', value: 1}
          - {labels: '{alertname="TidegateUnattainable", tenant="hopeless"}', value: 1}

  - name: refusals count only when the fleet is the cause
    interval: 1m
    input_series:
      - series: tidegate_attempts_total{tenant="shed"}
        values: 0+600x50
      - series: tidegate_refusals_total{tenant="shed", reason="requests_per_minute"}
        values: 0+300x50
      - series: tidegate_refusals_total{tenant="shed", reason="deadline"}
        values: 0+0x39 0+150x10
      - series: tidegate_objective_seconds{tenant="shed", objective="ttft"}
        values: 1x50
      - series: tidegate_queued{pool="full"}
        values: 0x39 20x10
    promql_expr_test:
      - expr: ALERTS
        eval_time: 39m
        exp_samples: []
      - expr: count by (alertname, pool, tenant, replica) (ALERTS{alertstate="firing"})
        eval_time: 49m
        exp_samples:
          - {labels: '{alertname="TidegateRefusals"}', value: 1}
          - {labels: '{alertname="TidegateTenantObjective", tenant="shed"}', value: 1}
          - {labels: '{alertname="TidegateOverload", pool="full"}', value: 1}

  - name: states
    interval: 1m
    input_series:
      - series: tidegate_replica_info{pool="p", replica="dead", state="down"}
        values: _x40 1x10
      - series: tidegate_replica_info{pool="p", replica="drained", state="draining"}
        values: 1x50
      - series: tidegate_replica_canary_mismatch{pool="p", replica="drained"}
        values: 1x50
      - series: tidegate_replica_info{pool="p", replica="odd", state="up", engine="vllm"}
        values: 1x50
      - series: tidegate_replica_info{pool="p", replica="mute", state="up", engine="vllm"}
        values: 1x50
      - series: tidegate_replica_info{pool="p", replica="plain", state="up", engine="unknown"}
        values: 1x50
      - series: tidegate_replica_canary_mismatch{pool="p", replica="odd"}
        values: 0x39 1x10
      - series: tidegate_replica_sample_age_seconds{pool="p", replica="mute"}
        values: 1x39 60+60x10
      - series: tidegate_replica_sample_age_seconds{pool="p", replica="plain"}
        values: 0+60x50
      - series: tidegate_state_degraded
        values: 0x39 1x10
      - series: tidegate_policy_stale
        values: 0x39 1x10
    promql_expr_test:
      - expr: ALERTS
        eval_time: 39m
        exp_samples: []
      - expr: count by (alertname, pool, tenant, replica) (ALERTS{alertstate="firing"})
        eval_time: 49m
        exp_samples:
          - {labels: '{alertname="TidegateReplicaDown", pool="p", replica="dead"}', value: 1}
          - {labels: '{alertname="TidegateCanaryMismatch", pool="p", replica="odd"}', value: 1}
          - {labels: '{alertname="TidegateStaleMetrics", pool="p", replica="mute"}', value: 1}
          - {labels: '{alertname="TidegateRedisDegraded"}', value: 1}
          - {labels: '{alertname="TidegatePolicyNotInForce"}', value: 1}
