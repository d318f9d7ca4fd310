# promtool test rules deploy/prometheus/alerts.test.yml
# Each case has a series that must fire and one that must not. Asking ALERTS keeps the runbooks out of this file.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a replica that is down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="headrace", instance="a"}', values: 1 0x10}
      - {series: 'up{job="headrace", instance="b"}', values: 1x6 0 0 0 0}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, topic, join, dataset) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="HeadraceDown", instance="a"}', value: 1}]

  - name: no replica at all
    interval: 1m
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="HeadraceDown"}', value: 1}]}

  - name: a loop that has stopped turning
    interval: 1m
    input_series:
      - &up {series: 'up{job="headrace"}', values: 1x40}
      - {series: 'headrace_last_poll_timestamp_seconds{instance="a"}', values: 0x10}
      - {series: 'headrace_last_poll_timestamp_seconds{instance="b"}', values: 0+60x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="HeadraceLoopStuck", instance="a"}', value: 1}]

  - name: one stalled partition among moving ones, but not an idle topic
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_lag_messages{topic="stalled", partition="0"}', values: 50x20}
      - {series: 'headrace_read_offset{topic="stalled", partition="0"}', values: 0+100x5 500x15}
      - {series: 'headrace_lag_messages{topic="stalled", partition="1"}', values: 50x20}
      - {series: 'headrace_read_offset{topic="stalled", partition="1"}', values: 0+100x20}
      - {series: 'headrace_lag_messages{topic="idle", partition="0"}', values: 0x20}
      - {series: 'headrace_read_offset{topic="idle", partition="0"}', values: 500x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 17m
        exp_samples: [{labels: '{alertname="HeadraceStalled", topic="stalled"}', value: 1}]

  - name: lag that grows, but not a backlog that shrinks or a small one
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_lag_messages{topic="growing", partition="0"}', values: 20000+1000x30}
      - {series: 'headrace_lag_messages{topic="shrinking", partition="0"}', values: 900000-1000x30}
      - {series: 'headrace_lag_messages{topic="small", partition="0"}', values: 0+10x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="HeadraceLagGrowing", topic="growing"}', value: 1}]

  - name: many bad messages, but not a few or an idle topic
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_read_messages_total{topic="many"}', values: 0+1000x20}
      - {series: 'headrace_bad_messages_total{topic="many", reason="truncated"}', values: 0+8x20}
      - {series: 'headrace_bad_messages_total{topic="many", reason="malformed"}', values: 0+8x20}
      - {series: 'headrace_read_messages_total{topic="few"}', values: 0+1000x20}
      - {series: 'headrace_bad_messages_total{topic="few", reason="truncated"}', values: 0+8x20}
      - {series: 'headrace_read_messages_total{topic="idle"}', values: 10x20}
      - {series: 'headrace_bad_messages_total{topic="idle", reason="truncated"}', values: 10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="HeadraceBadMessages", topic="many"}', value: 1}]

  - name: a store that is down or keeps failing, but not one error
    interval: 30s
    input_series:
      - *up
      - {series: 'headrace_dependency_down{dependency="store", instance="down"}', values: 1x20}
      - {series: 'headrace_dependency_down{dependency="store", instance="flapping"}', values: 0x20}
      - {series: 'headrace_dependency_errors_total{dependency="store", instance="flapping"}', values: 0+3x20}
      - {series: 'headrace_dependency_errors_total{dependency="store", instance="once"}', values: 0x4 1x16}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="HeadraceStoreFailing", instance="down"}', value: 1}
          - {labels: '{alertname="HeadraceStoreFailing", instance="flapping"}', value: 1}

  - name: a registry that stays away, but not a broker that restarts
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_dependency_down{dependency="registry", instance="a"}', values: 1x10}
      - {series: 'headrace_dependency_down{dependency="broker", instance="b"}', values: 0x5 1 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="HeadraceSourceFailing", instance="a"}', value: 1}]

  - name: a gap that was there at the first scrape
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_lost_offsets_total{topic="gap"}', values: 500x5}
      - {series: 'headrace_lost_offsets_total{topic="whole"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="HeadraceDataLost", topic="gap"}', value: 1}]

  - name: a topic that has stopped beside one that goes on
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_topic_stopped{instance="a", topic="stopped"}', values: 0 1x4}
      - {series: 'headrace_topic_stopped{instance="a", topic="running"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="HeadraceTopicStopped", instance="a", topic="stopped"}', value: 1}]

  - name: a truncation that reading went past
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_truncations_total{topic="cut"}', values: 1x5}
      - {series: 'headrace_truncations_total{topic="whole"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="HeadraceLogTruncated", topic="cut"}', value: 1}]

  - name: a join that has stopped beside one that goes on
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_join_stopped{join="stopped"}', values: 0 1x4}
      - {series: 'headrace_join_stopped{join="running"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="HeadraceJoinStopped", join="stopped"}', value: 1}]

  - name: a join that stays stalled, but not one that goes on again or is catching up
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_join_stalled{join="stalled"}', values: 0 1x10}
      - {series: 'headrace_join_stalled{join="slow"}', values: 0 1x3 0 1x5}
      - {series: 'headrace_join_stalled{join="new"}', values: 0x10}
      - {series: 'headrace_join_delay_seconds{join="new"}', values: 900000-1000x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="HeadraceJoinStalled", join="stalled"}', value: 1}]

  - name: maintenance that keeps failing, but not a pass that works when it is tried again
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_maintenance_failing{dataset="failing"}', values: 0 1x20}
      - {series: 'headrace_maintenance_failing{dataset="retried"}', values: 0 1x3 0 1x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples: [{labels: '{alertname="HeadraceMaintenanceFailing", dataset="failing"}', value: 1}]

  - name: a file that maintenance cannot read
    interval: 1m
    input_series:
      - *up
      - {series: 'headrace_maintenance_unreadable_files{dataset="damaged"}', values: 0 2x4}
      - {series: 'headrace_maintenance_unreadable_files{dataset="sound"}', values: 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="HeadraceUnreadableFiles", dataset="damaged"}', value: 1}]
