# promtool test rules deploy/prometheus/alerts_test.yml
# In each test one graph meets the alert condition; the others are near the threshold and must not fire.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: no owner
    interval: 30s
    input_series:
      - {series: 'rsm_owned{graph="died", instance="a"}', values: 1x9 stale}
      - {series: 'rsm_owned{graph="refused", instance="a"}', values: 1x9 0x20}
      - {series: 'rsm_owned{graph="taken-over", instance="a"}', values: 1x9 stale}
      - {series: 'rsm_owned{graph="taken-over", instance="b"}', values: 0x10 1x20}
    alert_rule_test:
      - {eval_time: 5m30s, alertname: RsmNoOwner, exp_alerts: []}
      - eval_time: 6m
        alertname: RsmNoOwner
        exp_alerts:
          - exp_labels: {graph: died, severity: critical}
            exp_annotations: {summary: No worker runs the graph died., runbook: "docs/runbook.md#rsmnoowner"}
          - exp_labels: {graph: refused, severity: critical}
            exp_annotations: {summary: No worker runs the graph refused., runbook: "docs/runbook.md#rsmnoowner"}

  - name: no worker
    interval: 30s
    input_series:
      - {series: 'rsm_owned{graph="shop", instance="a"}', values: 1 stale}
      - {series: 'rsm_owned{graph="shop", instance="b"}', values: 0x10 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: RsmNoWorker, exp_alerts: []}
      - eval_time: 7m
        alertname: RsmNoWorker
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Prometheus reaches no worker., runbook: "docs/runbook.md#rsmnoworker"}

  - name: stalled
    interval: 30s
    input_series:
      - {series: 'rsm_owned{graph="hung"}', values: 1x30}
      - {series: 'rsm_checkpoints_total{graph="hung"}', values: 0+30x9 270x20}
      - {series: 'rsm_owned{graph="looping"}', values: 1x30}
      - {series: 'rsm_checkpoints_total{graph="looping"}', values: 0+1x30}
      - {series: 'rsm_event_latency_seconds_count{graph="looping"}', values: 0+30x9 270x20}
      - {series: 'rsm_consumer_lag_events{graph="looping"}', values: 0x9 5x20}
      - {series: 'rsm_owned{graph="idle"}', values: 1x30}
      - {series: 'rsm_checkpoints_total{graph="idle"}', values: 0+1x30}
      - {series: 'rsm_event_latency_seconds_count{graph="idle"}', values: 270x30}
      - {series: 'rsm_consumer_lag_events{graph="idle"}', values: 0x30}
      - {series: 'rsm_owned{graph="idle", instance="standby"}', values: 0x30}
      - {series: 'rsm_checkpoints_total{graph="idle", instance="standby"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 7m, alertname: RsmStalled, exp_alerts: []}
      - eval_time: 9m
        alertname: RsmStalled
        exp_alerts:
          - exp_labels: {graph: hung, severity: critical}
            exp_annotations:
              {summary: The graph hung has an owner and makes no progress., runbook: "docs/runbook.md#rsmstalled"}
          - exp_labels: {graph: looping, severity: critical}
            exp_annotations:
              {summary: The graph looping has an owner and makes no progress., runbook: "docs/runbook.md#rsmstalled"}

  - name: lagging
    interval: 30s
    input_series:
      - {series: 'rsm_consumer_lag_events{graph="behind"}', values: 0x9 10000x30}
      - {series: 'rsm_event_latency_seconds_count{graph="behind"}', values: 0+3000x40}
      - {series: 'rsm_consumer_lag_events{graph="fast"}', values: 0x9 10000x30}
      - {series: 'rsm_event_latency_seconds_count{graph="fast"}', values: 0+30000x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: RsmLagging, exp_alerts: []}
      - eval_time: 11m
        alertname: RsmLagging
        exp_alerts:
          - exp_labels: {graph: behind, severity: warning}
            exp_annotations:
              {summary: The graph behind is more than a minute's work behind., runbook: "docs/runbook.md#rsmlagging"}

  - name: slow
    interval: 30s
    input_series:
      - {series: 'rsm_event_latency_seconds_bucket{graph="slow", le="1.0"}', values: 0+980x40}
      - {series: 'rsm_event_latency_seconds_bucket{graph="slow", le="2.5"}', values: 0+1000x40}
      - {series: 'rsm_event_latency_seconds_bucket{graph="slow", le="+Inf"}', values: 0+1000x40}
      - {series: 'rsm_event_latency_seconds_bucket{graph="quick", le="1.0"}', values: 0+995x40}
      - {series: 'rsm_event_latency_seconds_bucket{graph="quick", le="2.5"}', values: 0+1000x40}
      - {series: 'rsm_event_latency_seconds_bucket{graph="quick", le="+Inf"}', values: 0+1000x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: RsmSlow, exp_alerts: []}
      - eval_time: 12m
        alertname: RsmSlow
        exp_alerts:
          - exp_labels: {graph: slow, severity: warning}
            exp_annotations:
              {summary: Over 1% of the events of slow take more than a second., runbook: "docs/runbook.md#rsmslow"}

  - name: rejecting
    interval: 30s
    input_series:
      - {series: 'rsm_rejected_events_total{graph="broken"}', values: 0+50x40}
      - {series: 'rsm_events_total{graph="broken"}', values: 0+950x40}
      - {series: 'rsm_rejected_events_total{graph="noisy"}', values: 0+5x40}
      - {series: 'rsm_events_total{graph="noisy"}', values: 0+995x40}
      - {series: 'rsm_rejected_events_total{graph="idle"}', values: 7x40}
      - {series: 'rsm_events_total{graph="idle"}', values: 7x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: RsmRejecting, exp_alerts: []}
      - eval_time: 12m
        alertname: RsmRejecting
        exp_alerts:
          - exp_labels: {graph: broken, severity: warning}
            exp_annotations:
              {summary: The graph broken rejects 5% of its events., runbook: "docs/runbook.md#rsmrejecting"}

  - name: accuracy falling
    interval: 5m
    input_series:
      - {series: 'rsm_live_labels_total{graph="drifting"}', values: 0+100x60}
      - {series: 'rsm_live_correct_labels_total{graph="drifting"}', values: 0+90x36 3300+60x23}
      - {series: 'rsm_live_labels_total{graph="always-hard"}', values: 0+100x60}
      - {series: 'rsm_live_correct_labels_total{graph="always-hard"}', values: 0+40x60}
      - {series: 'rsm_live_labels_total{graph="few-labels"}', values: 0+10x60}
      - {series: 'rsm_live_correct_labels_total{graph="few-labels"}', values: 0+9x36 330+6x23}
    alert_rule_test:
      - {eval_time: 3h, alertname: RsmAccuracyFalling, exp_alerts: []}
      - eval_time: 4h
        alertname: RsmAccuracyFalling
        exp_alerts:
          - exp_labels: {graph: drifting, severity: warning}
            exp_annotations:
              summary: The live accuracy of drifting is over 10 points below that of the day before.
              runbook: docs/runbook.md#rsmaccuracyfalling

  - name: classes excluded
    interval: 1m
    input_series:
      - {series: 'rsm_excluded_classes{graph="large", instance="a"}', values: 4x30}
      - {series: 'rsm_excluded_classes{graph="large", instance="standby"}', values: 0x30}
      - {series: 'rsm_excluded_classes{graph="loading"}', values: 4x10 0x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: RsmClassesExcluded, exp_alerts: []}
      - eval_time: 16m
        alertname: RsmClassesExcluded
        exp_alerts:
          - exp_labels: {graph: large, severity: warning}
            exp_annotations:
              summary: The graph large is past max_scores, and never predicts 4 of its classes.
              runbook: docs/runbook.md#rsmclassesexcluded

  # In the tests below, one job also scrapes healthy graphs of the same name in another namespace or cluster.
  - name: one deployment is down
    interval: 1m
    input_series:
      - {series: 'rsm_owned{cluster="eu", namespace="prod", graph="shop"}', values: 1x5 stale}
      - {series: 'rsm_owned{cluster="eu", namespace="staging", graph="shop"}', values: 1x200}
      - {series: 'rsm_owned{cluster="us", namespace="prod", graph="shop"}', values: 1x200}
    alert_rule_test:
      - eval_time: 8m
        alertname: RsmNoOwner
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: critical}
            exp_annotations:
              summary: No worker runs the graph shop.
              runbook: docs/runbook.md#rsmnoowner
      - eval_time: 8m
        alertname: RsmNoWorker
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, severity: critical}
            exp_annotations:
              summary: Prometheus reaches no worker.
              runbook: docs/runbook.md#rsmnoworker
      - eval_time: 3h
        alertname: RsmNoWorker
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, severity: critical}
            exp_annotations:
              summary: Prometheus reaches no worker.
              runbook: docs/runbook.md#rsmnoworker

  - name: one deployment is stalled
    interval: 30s
    input_series:
      - {series: 'rsm_owned{cluster="eu", namespace="prod", graph="shop"}', values: 1x30}
      - {series: 'rsm_owned{cluster="eu", namespace="staging", graph="shop"}', values: 1x30}
      - {series: 'rsm_owned{cluster="us", namespace="prod", graph="shop"}', values: 1x30}
      - {series: 'rsm_checkpoints_total{cluster="eu", namespace="prod", graph="shop"}', values: 270x30}
      - {series: 'rsm_checkpoints_total{cluster="eu", namespace="staging", graph="shop"}', values: 0+30x30}
      - {series: 'rsm_checkpoints_total{cluster="us", namespace="prod", graph="shop"}', values: 0+30x30}
    alert_rule_test:
      - eval_time: 9m
        alertname: RsmStalled
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: critical}
            exp_annotations:
              summary: The graph shop has an owner and makes no progress.
              runbook: docs/runbook.md#rsmstalled

  - name: one deployment fails on the same batch
    interval: 30s
    input_series:
      - {series: 'rsm_consumer_lag_events{cluster="eu", namespace="prod", graph="shop"}', values: 5x30}
      - {series: 'rsm_consumer_lag_events{cluster="eu", namespace="staging", graph="shop"}', values: 0x30}
      - {series: 'rsm_consumer_lag_events{cluster="us", namespace="prod", graph="shop"}', values: 0x30}
      - {series: 'rsm_event_latency_seconds_count{cluster="eu", namespace="prod", graph="shop"}', values: 270x30}
      - {series: 'rsm_event_latency_seconds_count{cluster="eu", namespace="staging", graph="shop"}', values: 0+30x30}
      - {series: 'rsm_event_latency_seconds_count{cluster="us", namespace="prod", graph="shop"}', values: 0+30x30}
    alert_rule_test:
      - eval_time: 9m
        alertname: RsmStalled
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: critical}
            exp_annotations:
              summary: The graph shop has an owner and makes no progress.
              runbook: docs/runbook.md#rsmstalled

  - name: one deployment is lagging, slow and rejecting
    interval: 30s
    input_series:
      - {series: 'rsm_consumer_lag_events{cluster="eu", namespace="prod", graph="shop"}', values: 10000x40}
      - {series: 'rsm_consumer_lag_events{cluster="eu", namespace="staging", graph="shop"}', values: 0x40}
      - {series: 'rsm_consumer_lag_events{cluster="us", namespace="prod", graph="shop"}', values: 0x40}
      - {series: 'rsm_event_latency_seconds_count{cluster="eu", namespace="prod", graph="shop"}', values: 0+1000x40}
      - {series: 'rsm_event_latency_seconds_count{cluster="eu", namespace="staging", graph="shop"}', values: 0+90000x40}
      - {series: 'rsm_event_latency_seconds_count{cluster="us", namespace="prod", graph="shop"}', values: 0+90000x40}
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="prod", graph="shop", le="1.0"}'
        values: 0+980x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="staging", graph="shop", le="1.0"}'
        values: 0+90000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="us", namespace="prod", graph="shop", le="1.0"}'
        values: 0+90000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="prod", graph="shop", le="2.5"}'
        values: 0+1000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="staging", graph="shop", le="2.5"}'
        values: 0+90000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="us", namespace="prod", graph="shop", le="2.5"}'
        values: 0+90000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="prod", graph="shop", le="+Inf"}'
        values: 0+1000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="eu", namespace="staging", graph="shop", le="+Inf"}'
        values: 0+90000x40
      - series: 'rsm_event_latency_seconds_bucket{cluster="us", namespace="prod", graph="shop", le="+Inf"}'
        values: 0+90000x40
      - {series: 'rsm_rejected_events_total{cluster="eu", namespace="prod", graph="shop"}', values: 0+50x40}
      - {series: 'rsm_rejected_events_total{cluster="eu", namespace="staging", graph="shop"}', values: 0x40}
      - {series: 'rsm_rejected_events_total{cluster="us", namespace="prod", graph="shop"}', values: 0x40}
      - {series: 'rsm_events_total{cluster="eu", namespace="prod", graph="shop"}', values: 0+950x40}
      - {series: 'rsm_events_total{cluster="eu", namespace="staging", graph="shop"}', values: 0+90000x40}
      - {series: 'rsm_events_total{cluster="us", namespace="prod", graph="shop"}', values: 0+90000x40}
    alert_rule_test:
      - eval_time: 12m
        alertname: RsmLagging
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: warning}
            exp_annotations:
              summary: The graph shop is more than a minute's work behind.
              runbook: docs/runbook.md#rsmlagging
      - eval_time: 12m
        alertname: RsmSlow
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: warning}
            exp_annotations:
              summary: Over 1% of the events of shop take more than a second.
              runbook: docs/runbook.md#rsmslow
      - eval_time: 12m
        alertname: RsmRejecting
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: warning}
            exp_annotations:
              summary: The graph shop rejects 5% of its events.
              runbook: docs/runbook.md#rsmrejecting

  - name: one deployment loses accuracy and classes
    interval: 5m
    input_series:
      - {series: 'rsm_live_labels_total{cluster="eu", namespace="prod", graph="shop"}', values: 0+100x60}
      - {series: 'rsm_live_labels_total{cluster="eu", namespace="staging", graph="shop"}', values: 0+1000x60}
      - {series: 'rsm_live_labels_total{cluster="us", namespace="prod", graph="shop"}', values: 0+1000x60}
      - series: 'rsm_live_correct_labels_total{cluster="eu", namespace="prod", graph="shop"}'
        values: 0+90x36 3300+60x23
      - {series: 'rsm_live_correct_labels_total{cluster="eu", namespace="staging", graph="shop"}', values: 0+900x60}
      - {series: 'rsm_live_correct_labels_total{cluster="us", namespace="prod", graph="shop"}', values: 0+900x60}
      - {series: 'rsm_excluded_classes{cluster="eu", namespace="prod", graph="shop"}', values: 4x60}
      - {series: 'rsm_excluded_classes{cluster="eu", namespace="staging", graph="shop"}', values: 0x60}
      - {series: 'rsm_excluded_classes{cluster="us", namespace="prod", graph="shop"}', values: 0x60}
    alert_rule_test:
      - eval_time: 4h
        alertname: RsmAccuracyFalling
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: warning}
            exp_annotations:
              summary: The live accuracy of shop is over 10 points below that of the day before.
              runbook: docs/runbook.md#rsmaccuracyfalling
      - eval_time: 4h
        alertname: RsmClassesExcluded
        exp_alerts:
          - exp_labels: {cluster: eu, namespace: prod, graph: shop, severity: warning}
            exp_annotations:
              summary: The graph shop is past max_scores, and never predicts 4 of its classes.
              runbook: docs/runbook.md#rsmclassesexcluded
