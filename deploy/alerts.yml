# Example alerts for one cluster, scraped as the job "gantry".
groups:
  - name: gantry
    rules:
      - alert: GantryNodeDown
        expr: up{job="gantry"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: GantryShardLeaderless
        expr: max by (shard) (gantry_shard_has_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} takes no calls. See: gantry cluster status"
      - alert: GantryShardUnderReplicated
        expr: max by (shard) (gantry_shard_replicas - gantry_shard_in_sync_replicas) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} has replicas that are not in sync. See: gantry cluster status"
      - alert: GantryDiskFull
        expr: max by (instance) (gantry_log_disk_full) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses sends for lack of space."
      - alert: GantryDiskFilling
        expr: predict_linear(gantry_disk_free_bytes[1h], 6 * 3600) < 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within six hours."
      - alert: GantryLogDamaged
        expr: gantry_log_damaged_stretches > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} is damaged on {{ $labels.instance }}. See: gantry verify"
      - alert: GantrySlowSyncs
        expr: histogram_quantile(0.99, rate(gantry_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} is slow, and every send waits for it."
      - alert: GantryEventLoopStalls
        expr: histogram_quantile(0.99, rate(gantry_event_loop_delay_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is short of CPU."
      - alert: GantryGroupBehind
        expr: time() - min by (topic, group) (gantry_group_oldest_timestamp_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.topic }} is over ten minutes behind. See: gantry group describe"
      - alert: GantryGroupAbandoned
        expr: sum by (topic, group) (gantry_group_abandoned_messages{member=""}) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            Group {{ $labels.group }} of {{ $labels.topic }} has long had no consumer, and keeps its messages on disk.
            Start its consumer, or remove it with: gantry group delete {{ $labels.group }} --topic {{ $labels.topic }}
      - alert: GantryMemberAbandoned
        expr: sum by (topic, group, member) (gantry_group_abandoned_messages{member!=""}) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            Member {{ $labels.member }} of group {{ $labels.group }} has long been away, and keeps its messages on disk.
            Start its consumer, or remove it with:
            gantry group delete-member {{ $labels.group }} --topic {{ $labels.topic }} --member {{ $labels.member }}
      - alert: GantryDeadLetters
        expr: sum by (topic, group) (gantry_group_dead_letters) > 0
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.topic }} has dead letters. See: gantry dead-letter list"
      - alert: GantryMessagesMissed
        expr: sum by (topic, group) (delta(gantry_group_missed_messages[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.topic }} lost messages to a limit, a purge or damage."
      - alert: GantryTransactionsParked
        expr: sum(gantry_parked_transactions) > 0
        labels: { severity: warning }
        annotations:
          summary: "Transactions wait for an operator. See: gantry transaction list"
      - alert: GantryTransactionsUnchecked
        expr: sum(gantry_unchecked_transactions) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Half messages wait, and no producer answers their check-backs. See: gantry transaction list"
      - alert: GantryCredentialExpiring
        expr: min by (principal, credential) (gantry_credential_expiry_timestamp_seconds) - time() < 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "Credential {{ $labels.credential }} of {{ $labels.principal }} expires within a week. Replace and revoke it."
