# A Prometheus rule file for the metrics at /metrics; not a Kubernetes resource.
# docs/runbook.md has a section for each alert, under its name.
groups:
  - name: spez
    rules:
      - alert: SpezDown
        expr: absent(spez_poller_lag_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Spez replica is reporting.
      - alert: SpezLagHigh
        expr: max by (spez_feed, spez_table) (spez_poller_lag_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.spez_table }} is {{ $value | humanizeDuration }} behind."
      - alert: SpezTableUnowned
        expr: sum by (spez_feed, spez_table) (spez_poller_units) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica reads {{ $labels.spez_table }}."
      - alert: SpezErrors
        expr: sum by (spez_feed, spez_table, error_type) (rate(spez_poller_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Feed {{ $labels.spez_feed }} keeps meeting {{ $labels.error_type }}."
      - alert: SpezRowsRejected
        expr: sum by (spez_feed, spez_table) (increase(spez_poller_rejected_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Rows of {{ $labels.spez_table }} could not be sent."
      - alert: SpezGap
        expr: max by (spez_feed, spez_table) (spez_poller_gaps) > 0
        labels: {severity: critical}
        annotations:
          summary: "Changes to {{ $labels.spez_table }} may have been missed."
      - alert: SpezQueueStalled
        expr: max by (messaging_destination_name) (spez_queue_oldest_due_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A message in {{ $labels.messaging_destination_name }} has been due for {{ $value | humanizeDuration }}."
      - alert: SpezDeadLetters
        expr: >-
          max by (messaging_destination_name) (spez_queue_depth{spez_queue_state="dead"}) > 0 or
          sum by (messaging_destination_subscription_name) (increase(spez_consumer_dead_letters_total{messaging_system="gcp_pubsub"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }}{{ $labels.messaging_destination_subscription_name }} has dead letters."
      - alert: SpezArchiveFailing
        expr: sum(rate(spez_archiver_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The archiver cannot store events.
      - alert: SpezArchivePoison
        expr: sum(increase(spez_archiver_poison_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The archiver met messages that it could not decode.
