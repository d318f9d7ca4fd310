groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: up{job="headrace"} == 0 or absent(up{job="headrace"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A Headrace replica is not answering scrapes.
          runbook: |
            Read the last lines of its log. Headrace exits on purpose once every topic has stopped, and the
            message names the remedy.
            If it was killed for memory, raise the limit. A restart neither loses nor repeats a record.

      - alert: HeadraceTopicStopped
        expr: headrace_topic_stopped == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped reading {{ $labels.topic }}."
          runbook: |
            The status page and the log give the cause and the remedy. The other topics go on. Mend the
            cause and restart the replica, before the topic's retention deletes the messages that wait.

      - alert: HeadraceLoopStuck
        expr: time() - headrace_last_poll_timestamp_seconds > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The consumer loop of {{ $labels.instance }} has stopped turning.
          runbook: |
            An outage does not cause this, since the loop goes on polling through one. Look for a mount that
            hangs, or a node with no CPU to spare. Restart the replica, if its liveness probe has not.

      - alert: HeadraceStalled
        expr: count by (job, topic) (headrace_lag_messages > 0 and changes(headrace_read_offset[5m]) == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Messages wait in {{ $labels.topic }}, and a partition is not being read.
          runbook: |
            Open the replica's status page, which names any outage. If there is none, look for a producer
            with a transaction left open (kafka-transactions.sh find-hanging).
            Act before the topic's retention deletes the messages that wait.

      - alert: HeadraceLagGrowing
        expr: |
          sum by (job, topic) (headrace_lag_messages) > 10000
          and sum by (job, topic) (deriv(headrace_lag_messages[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Headrace is falling behind on {{ $labels.topic }}.
          runbook: |
            See "Time by stage" on the dashboard. If decode or write leads, add replicas, up to one for each
            partition, or exclude features. If commit leads, the store is slow: raise `output.roll`.

      - alert: HeadraceBadMessages
        expr: |
          sum by (job, topic) (rate(headrace_bad_messages_total[5m]))
          / sum by (job, topic) (rate(headrace_read_messages_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the messages in {{ $labels.topic }} are bad.
          runbook: |
            `headrace inspect DATASET` groups the dead letters by reason. Find the producer that changed.
            Dead letters keep each key, value and header, so the messages can be mended and sent again.
            If the config was at fault, mend it and run `headrace replay CONFIG TOPIC`.

      - alert: HeadraceJoinStopped
        expr: headrace_join_stopped == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped the join {{ $labels.join }}."
          runbook: |
            The status page and the log give the cause and the remedy. The topics go on. Mend the cause and
            restart the replica: the join catches up from the topics' shards, if they have not expired.

      # Not the delay, which is large while a join catches up, and whose usual size follows output.roll.age.
      - alert: HeadraceJoinStalled
        expr: headrace_join_stalled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rows of {{ $labels.join }} are overdue, and {{ $labels.instance }} joins none of them.
          runbook: |
            The status page says what the rows wait for. Usually a label's or a lookup's topic has stopped or
            lags, perhaps on another replica, or a producer has left a transaction open there.
            No row gets a wrong label meanwhile, and the join goes on by itself afterwards.

      # A failed pass is tried again within a minute.
      - alert: HeadraceMaintenanceFailing
        expr: headrace_maintenance_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot compact or expire {{ $labels.dataset }}."
          runbook: |
            The log gives the cause, after "could not be maintained". Check that the credentials allow deletes,
            and run `headrace verify DATASET`. Ingestion goes on, but rows outlive `retain` meanwhile.

      - alert: HeadraceUnreadableFiles
        expr: headrace_maintenance_unreadable_files > 0
        labels: {severity: warning}
        annotations:
          summary: Maintenance found damaged or missing files in {{ $labels.dataset }}.
          runbook: |
            The log names each one, after "left as it is", and `headrace verify DATASET` checks the rest.
            Restore the files from a backup. The alert clears at the next pass.

      # A store that lists but will not write flips the gauge back and forth, hence the counter beside it.
      - alert: HeadraceStoreFailing
        expr: |
          increase(headrace_dependency_errors_total{dependency="store"}[2m]) > 0
          or headrace_dependency_down{dependency="store"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to the output store."
          runbook: |
            The status page and the log give the store's own error. Check free space, credentials and the
            bucket's policy; `headrace check CONFIG` tries a write. Reading resumes by itself afterwards.

      - alert: HeadraceSourceFailing
        expr: headrace_dependency_down{dependency=~"broker|registry"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the {{ $labels.dependency }}."
          runbook: |
            The status page and the log give the client's error. Check the server, the network and whether
            credentials were rotated: they are read once, so a new secret needs a restart.

      # A gap is most often found at start-up, before the first scrape, where increase() would miss it.
      - alert: HeadraceDataLost
        expr: sum by (job, topic) (headrace_lost_offsets_total) > 0
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted messages of {{ $labels.topic }} before Headrace committed them.
          runbook: |
            The topic has `on_data_loss: continue`, so the dataset records the gap and goes on;
            `headrace inspect DATASET` shows it. Raise the retention. A restart clears this alert.

      - alert: HeadraceLogTruncated
        expr: sum by (job, topic) (headrace_truncations_total) > 0
        labels: {severity: warning}
        annotations:
          summary: Kafka lost messages of {{ $labels.topic }} that it had acknowledged.
          runbook: |
            The usual cause is an unclean leader election. The topic has `on_data_loss: continue`, so reading
            went on from where the log diverged; `headrace verify DATASET` says where. A restart clears this.
