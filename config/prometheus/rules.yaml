# One alert for each entry of docs/runbook.md. `promtool test rules rules_test.yaml` tests them.
# They assume that this Prometheus scrapes one fleet, through any number of gateways.
groups:
  - name: tidegate
    # A mean is absent while there are no calls, so idle time does not count towards a baseline.
    rules:
      - record: pool:tidegate_queue:avg2m
        expr: |
          sum by (pool) (avg_over_time(tidegate_queued[2m]))
          + (sum by (pool) (max by (pool, replica) (avg_over_time(tidegate_replica_waiting[2m])))
             or 0 * sum by (pool) (tidegate_queued))
      - record: pool:tidegate_first_token_seconds:mean2m
        expr: |
          sum by (pool) (rate(tidegate_first_token_seconds_sum[2m]))
          / (sum by (pool) (rate(tidegate_first_token_seconds_count[2m])) > 0.05)
      - record: pool:tidegate_time_per_token_seconds:mean2m
        expr: |
          sum by (pool) (rate(tidegate_time_per_token_seconds_sum[2m]))
          / (sum by (pool) (rate(tidegate_time_per_token_seconds_count[2m])) > 0.05)
      - record: pool:tidegate_batch_size:avg2m
        expr: avg by (pool) (avg_over_time(tidegate_replica_running[2m]))
      - record: pool:tidegate_kv_usage:avg2m
        expr: avg by (pool) (avg_over_time(tidegate_replica_kv_usage[2m]))
      - record: pool:tidegate_preemptions:rate2m
        expr: sum by (pool) (max by (pool, replica) (rate(tidegate_replica_preemptions_total[2m])))
      - record: pool:tidegate_tokens_per_replica:rate2m
        expr: |
          sum by (pool) (rate(tidegate_delivered_tokens_total[2m]))
          / count by (pool) (max by (pool, replica) (tidegate_replica_info{state="up"}))
      - record: pool:tidegate_prefix_hits:ratio2m
        expr: |
          sum by (pool) (rate(tidegate_replica_prefix_hits_total[2m]))
          / (sum by (pool) (rate(tidegate_replica_prefix_queries_total[2m])) > 10)
      - record: tenant:tidegate_shed:rate2m
        expr: |
          sum by (tenant) (rate(tidegate_refusals_total{
            reason=~"queue_full|displaced|deadline|max_wait|no_replica|uploads_full|memory_full|connections_full"}[2m]))
      - record: tenant:tidegate_outcomes:rate2m
        expr: |
          sum by (tenant) (
            rate(tidegate_delivered_total[2m])
            or rate(tidegate_attempts_total{outcome="failed"}[2m])
            or tenant:tidegate_shed:rate2m
          )
      # The two below are present only while latency is half as high again as its baseline.
      - record: pool:tidegate_first_token_seconds:risen
        expr: |
          pool:tidegate_first_token_seconds:mean2m > 0.25
          > 1.5 * avg_over_time(pool:tidegate_first_token_seconds:mean2m[30m] offset 10m)
      - record: pool:tidegate_time_per_token_seconds:risen
        expr: |
          pool:tidegate_time_per_token_seconds:mean2m
          > 1.5 * avg_over_time(pool:tidegate_time_per_token_seconds:mean2m[30m] offset 10m)

      - alert: TidegateReplicaDown
        expr: max by (pool, replica) (tidegate_replica_info{state=~"down|failing"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replica }} is out of pool {{ $labels.pool }}"
          runbook: docs/runbook.md#replica_down

      - alert: TidegateStarvedScheduler
        expr: |
          pool:tidegate_queue:avg2m >= 1
          and pool:tidegate_batch_size:avg2m
            <= (avg_over_time(pool:tidegate_batch_size:avg2m[30m] offset 10m) >= 2) / 2
          and pool:tidegate_tokens_per_replica:rate2m
            <= avg_over_time(pool:tidegate_tokens_per_replica:rate2m[30m] offset 10m) / 2
          unless pool:tidegate_kv_usage:avg2m >= 0.8
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Calls wait for {{ $labels.pool }}, whose batch size and throughput have halved"
          runbook: docs/runbook.md#starved_scheduler

      - alert: TidegateOverload
        expr: |
          pool:tidegate_queue:avg2m >= 1
          and (
            pool:tidegate_first_token_seconds:risen
            or (pool:tidegate_queue:avg2m and on () sum(tenant:tidegate_shed:rate2m) > 0.3)
            or (sum by (pool) (avg_over_time(tidegate_queued{priority!="low"}[2m])) >= 1
                and sum by (pool) (rate(tidegate_queue_wait_seconds_sum[2m]))
                  > sum by (pool) (rate(tidegate_queue_wait_seconds_count[2m])))
          )
          unless on (pool) ALERTS{alertname="TidegateStarvedScheduler"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pool }} is overloaded, with {{ humanize $value }} calls waiting"
          runbook: docs/runbook.md#overload

      - alert: TidegateRefusals
        expr: (sum(tenant:tidegate_shed:rate2m) > 0.05) / sum(rate(tidegate_attempts_total[2m])) >= 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ humanizePercentage $value }} of attempts are refused for want of capacity"
          runbook: docs/runbook.md#refusals

      - alert: TidegateKvPressure
        expr: |
          (
            (pool:tidegate_first_token_seconds:risen or pool:tidegate_time_per_token_seconds:risen)
            and (pool:tidegate_kv_usage:avg2m >= 0.8 or pool:tidegate_preemptions:rate2m > 0)
            or pool:tidegate_preemptions:rate2m > 0.05
              > sum by (pool) (rate(tidegate_calls_total[2m])) / 10
          )
          unless on (pool) ALERTS{alertname="TidegateOverload"}
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} is short of KV"
          runbook: docs/runbook.md#kv_pressure

      - alert: TidegateSlowdown
        expr: |
          pool:tidegate_time_per_token_seconds:mean2m
            > 2 * avg_over_time(pool:tidegate_time_per_token_seconds:mean2m[30m] offset 10m)
          and pool:tidegate_tokens_per_replica:rate2m
            <= 1.1 * avg_over_time((pool:tidegate_tokens_per_replica:rate2m > 0)[30m:1m] offset 10m)
          unless on (pool) ALERTS{alertname=~"Tidegate(Overload|KvPressure|StarvedScheduler)"}
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Time per token has doubled on {{ $labels.pool }}, with no more traffic"
          runbook: docs/runbook.md#slowdown

      - alert: TidegatePrefixHitsDropped
        expr: |
          pool:tidegate_prefix_hits:ratio2m
          <= (avg_over_time(pool:tidegate_prefix_hits:ratio2m[30m] offset 10m) >= 0.2) / 2
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The prefix hit rate of {{ $labels.pool }} is down to {{ humanizePercentage $value }}"
          runbook: docs/runbook.md#prefix_hits_dropped

      - alert: TidegateUnattainable
        expr: |
          sum by (tenant, objective) (rate(tidegate_unattainable_total[2m])) > 0.05
          >= on (tenant) group_left sum by (tenant) (rate(tidegate_calls_total[2m])) / 2
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Even an idle replica misses the {{ $labels.objective }} of {{ $labels.tenant }}"
          runbook: docs/runbook.md#unattainable

      - alert: TidegateTenantObjective
        expr: |
          (sum by (tenant) (rate(tidegate_delivered_total{objective="met"}[2m]))
           or 0 * tenant:tidegate_outcomes:rate2m)
          / (tenant:tidegate_outcomes:rate2m > 0.05) < 0.9
          and on (tenant) tidegate_objective_seconds
          unless on (tenant) ALERTS{alertname="TidegateUnattainable"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ humanizePercentage $value }} of the calls of {{ $labels.tenant }} are on time"
          runbook: docs/runbook.md#tenant_objective

      - alert: TidegateCanaryMismatch
        expr: |
          max by (pool, replica) (tidegate_replica_canary_mismatch) == 1
          and on (pool, replica) tidegate_replica_info{state="up"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replica }} answers differently from the rest of {{ $labels.pool }}"
          runbook: docs/runbook.md#canary_mismatch

      - alert: TidegateStaleMetrics
        expr: |
          max by (pool, replica) (tidegate_replica_sample_age_seconds)
            > 10 + 0.3 * scalar(count(count by (pool, replica) (tidegate_replica_info)))
          and on (pool, replica) tidegate_replica_info{state="up", engine!="unknown"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The metrics of {{ $labels.replica }} are stale"
          runbook: docs/runbook.md#stale_metrics

      - alert: TidegateRedisDegraded
        expr: tidegate_state_degraded == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis"
          runbook: docs/runbook.md#redis_degraded

      - alert: TidegatePolicyNotInForce
        expr: tidegate_policy_stale == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The last policy edit is not in force on {{ $labels.instance }}"
          runbook: docs/runbook.md#policy_not_in_force
