# A graph moves between workers, so its rules sum over them. Graphs of one name in different clusters, namespaces or jobs
# are different graphs, so every rule keeps those labels. docs/runbook.md has an entry for each alert.
groups:
  - name: rsm-stream
    rules:
      - alert: RsmNoOwner
        # A dead worker's series vanish, so last_over_time supplies the graphs of the past hour.
        expr: |
          group by (cluster, namespace, job, graph) (last_over_time(rsm_owned[1h]))
            unless on (cluster, namespace, job, graph) rsm_owned == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker runs the graph {{ $labels.graph }}."
          runbook: docs/runbook.md#rsmnoowner

      - alert: RsmNoWorker
        # Per deployment that had a worker in the last day, or without labels if there was none.
        expr: |
          (
            last_over_time((group by (cluster, namespace, job) (rsm_owned))[1d:1m])
              unless on (cluster, namespace, job) rsm_owned
          ) or on () absent(rsm_owned)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus reaches no worker.
          runbook: docs/runbook.md#rsmnoworker

      - alert: RsmStalled
        # An idle owner checkpoints too. One that keeps failing at the same batch has consumer lag and commits no event.
        expr: |
          sum by (cluster, namespace, job, graph) (increase(rsm_checkpoints_total[2m])) == 0
            and max by (cluster, namespace, job, graph) (max_over_time(rsm_owned[1m])) == 1
          or sum by (cluster, namespace, job, graph) (increase(rsm_event_latency_seconds_count[2m])) == 0
            and max by (cluster, namespace, job, graph) (max_over_time(rsm_consumer_lag_events[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The graph {{ $labels.graph }} has an owner and makes no progress."
          runbook: docs/runbook.md#rsmstalled

      - alert: RsmLagging
        # The threshold is in seconds of processing, not in events, so it suits every rate.
        expr: |
          max by (cluster, namespace, job, graph) (rsm_consumer_lag_events)
            > 60 * sum by (cluster, namespace, job, graph) (rate(rsm_event_latency_seconds_count[5m]))
          and sum by (cluster, namespace, job, graph) (rate(rsm_event_latency_seconds_count[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The graph {{ $labels.graph }} is more than a minute's work behind."
          runbook: docs/runbook.md#rsmlagging

      - alert: RsmSlow
        expr: |
          histogram_quantile(
            0.99, sum by (cluster, namespace, job, graph, le) (rate(rsm_event_latency_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the events of {{ $labels.graph }} take more than a second."
          runbook: docs/runbook.md#rsmslow

      - alert: RsmRejecting
        expr: |
          sum by (cluster, namespace, job, graph) (rate(rsm_rejected_events_total[5m]))
            / sum by (cluster, namespace, job, graph) (rate(rsm_rejected_events_total[5m]) + rate(rsm_events_total[5m]))
            > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The graph {{ $labels.graph }} rejects {{ $value | humanizePercentage }} of its events."
          runbook: docs/runbook.md#rsmrejecting

      - alert: RsmAccuracyFalling
        # With 200 labels the hour's accuracy has a standard error of at most 3.5 points.
        expr: |
          sum by (cluster, namespace, job, graph) (increase(rsm_live_correct_labels_total[1d] offset 1h))
            / (sum by (cluster, namespace, job, graph) (increase(rsm_live_labels_total[1d] offset 1h)) >= 200)
          - sum by (cluster, namespace, job, graph) (increase(rsm_live_correct_labels_total[1h]))
            / (sum by (cluster, namespace, job, graph) (increase(rsm_live_labels_total[1h])) >= 200)
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The live accuracy of {{ $labels.graph }} is over 10 points below that of the day before."
          runbook: docs/runbook.md#rsmaccuracyfalling

      - alert: RsmClassesExcluded
        expr: max by (cluster, namespace, job, graph) (rsm_excluded_classes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The graph {{ $labels.graph }} is past max_scores, and never predicts {{ $value }} of its classes."
          runbook: docs/runbook.md#rsmclassesexcluded
