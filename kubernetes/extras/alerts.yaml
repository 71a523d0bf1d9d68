# A Prometheus rule file for the metrics at /metrics; not a Kubernetes resource.
# docs/runbook.md has a section for each alert, under its name.
#
# A process that has died exports no bad value, only nothing. So three alerts also fire,
# with the value 0, for a series that was there in the last six hours and is now absent.
# A counter can have risen before its first scrape, so one that is new counts as a rise.
groups:
  - name: spez
    rules:
      - alert: SpezDown
        expr: >-
          absent(spez_poller_lag_seconds) or
          (0 * max by (spez_feed, spez_table) (last_over_time(spez_poller_lag_seconds[6h]))
          unless max by (spez_feed, spez_table) (spez_poller_lag_seconds)
          and on () count(spez_poller_lag_seconds))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No Spez replica is reporting{{ with $labels.spez_table }} on {{ . }}, of feed {{ $labels.spez_feed }}{{ end }}."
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
        expr: >-
          sum by (spez_feed, spez_table) (
          (spez_poller_rejected_total unless last_over_time(spez_poller_rejected_total[1h] offset 1h))
          or increase(spez_poller_rejected_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Rows of {{ $labels.spez_table }} could not be sent."
      - alert: SpezGap
        expr: max by (spez_feed, spez_table) (spez_poller_gaps) > 0
        labels: {severity: critical}
        annotations:
          summary: "Changes to {{ $labels.spez_table }} may have been missed."
      - alert: SpezQueueStalled
        expr: >-
          max by (messaging_destination_name) (spez_queue_oldest_due_age_seconds) > 300 or
          (0 * max by (messaging_destination_name) (last_over_time(spez_queue_oldest_due_age_seconds[6h]))
          unless max by (messaging_destination_name) (spez_queue_oldest_due_age_seconds))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $value }}A message in {{ $labels.messaging_destination_name }} has been due for {{ $value | humanizeDuration }}.
            {{- else }}No process is reporting on {{ $labels.messaging_destination_name }}: its receivers may be down.{{ end }}
      - alert: SpezUnknownKind
        expr: max by (messaging_destination_name) (spez_queue_unknown_kinds) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }} has due jobs of a kind that no live worker knows."
      - alert: SpezScheduleOverdue
        expr: max by (messaging_destination_name) (spez_queue_overdue_schedules) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A schedule of {{ $labels.messaging_destination_name }} has not fired."
      - alert: SpezDeadLetters
        expr: >-
          max by (messaging_destination_name) (spez_queue_depth{spez_queue_state="dead"}) > 0 or
          sum by (messaging_destination_subscription_name) (
          (spez_consumer_dead_letters_total{messaging_system="gcp_pubsub"} unless last_over_time(spez_consumer_dead_letters_total[1h] offset 1h))
          or increase(spez_consumer_dead_letters_total{messaging_system="gcp_pubsub"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }}{{ $labels.messaging_destination_subscription_name }} has dead letters."
      - alert: SpezArchiveFailing
        expr: >-
          sum(rate(spez_archiver_errors_total[5m])) > 0 or
          (0 * sum(last_over_time(spez_archiver_errors_total[6h])) unless sum(spez_archiver_errors_total))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ if $value }}The archiver cannot store events.{{ else }}No archiver is reporting.{{ end }}"
      - alert: SpezArchivePoison
        expr: >-
          sum((spez_archiver_poison_total unless last_over_time(spez_archiver_poison_total[1h] offset 1h))
          or increase(spez_archiver_poison_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The archiver met messages that it could not decode.
