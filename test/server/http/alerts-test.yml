rule_files: [../../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'gantry_shard_replicas{instance="a",shard="0"}', values: 3x20 }
      - { series: 'gantry_shard_in_sync_replicas{instance="a",shard="0"}', values: 3 2x19 }
      - { series: 'gantry_shard_has_leader{instance="a",shard="0"}', values: 1x20 }
      - { series: 'gantry_group_oldest_timestamp_seconds{topic="orders",group="stuck"}', values: 0x20 }
      - { series: 'gantry_group_oldest_timestamp_seconds{topic="orders",group="busy"}', values: 0+60x20 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 5m, exp_samples: [] }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="GantryShardUnderReplicated"}', value: 1 }
          - { labels: '{alertname="GantryGroupBehind",group="stuck"}', value: 1 }
  - interval: 1m
    input_series:
      - { series: 'gantry_group_abandoned_messages{topic="orders",group="old",shard="0"}', values: 5x3 }
      - { series: 'gantry_group_abandoned_messages{topic="orders",group="cache",member="pod-1"}', values: 5x3 }
    alert_rule_test:
      - alertname: GantryGroupAbandoned
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, topic: orders, group: old }
            exp_annotations:
              summary: >-
                Group old of orders has long had no consumer, and keeps its messages on disk.
                Start its consumer, or remove it with: gantry group delete old --topic orders
      - alertname: GantryMemberAbandoned
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, topic: orders, group: cache, member: pod-1 }
            exp_annotations:
              summary: >-
                Member pod-1 of group cache has long been away, and keeps its messages on disk.
                Start its consumer, or remove it with: gantry group delete-member cache --topic orders --member pod-1
  - interval: 1m
    input_series:
      - { series: 'gantry_unchecked_transactions{shard="0"}', values: 0 1 1 0 2x10 }
    alert_rule_test:
      - { alertname: GantryTransactionsUnchecked, eval_time: 7m, exp_alerts: [] }
      - alertname: GantryTransactionsUnchecked
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "Half messages wait, and no producer answers their check-backs. See: gantry transaction list"
