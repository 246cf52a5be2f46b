# For `promtool test rules`.
rule_files: [../../envoy/monitoring/alerts.yaml]
tests:
  - name: a short outage is quiet, a long one fires and clears
    interval: 1m
    input_series:
      - { series: wholetrace_ingest_healthy, values: 1 0 0 1 0+0x9 1 }
      - { series: wholetrace_spans_held, values: 5+0x15 }
      - { series: wholetrace_ingest_retries, values: 0 6 12 12 18+6x9 72 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 3m, exp_samples: [] }
      - { expr: *firing, eval_time: 10m, exp_samples: [{ labels: '{alertname="WholetraceIngestFailing"}', value: 1 }] }
      - { expr: *firing, eval_time: 14m, exp_samples: [] }

  - name: an outage fires though the ingest asks for the longest wait
    interval: 1m
    input_series:
      - { series: wholetrace_ingest_healthy, values: 0+0x20 }
      - { series: wholetrace_spans_held, values: 5+0x20 }
      - { series: wholetrace_ingest_retries, values: 0 1+0x4 2+0x4 3+0x4 4+0x4 }
    promql_expr_test:
      - { expr: *firing, eval_time: 15m, exp_samples: [{ labels: '{alertname="WholetraceIngestFailing"}', value: 1 }] }

  - name: a proxy that has not tried the ingest is quiet, idle or holding an open turn
    interval: 1m
    input_series:
      - { series: wholetrace_ingest_healthy, values: 0+0x30 }
      - { series: wholetrace_spans_held, values: 0+0x14 5+0x15 }
      - { series: wholetrace_ingest_retries, values: 0+0x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 29m, exp_samples: [] }

  - name: an edge, which has no ingest, is quiet
    interval: 1m
    input_series:
      - { series: wholetrace_ingest_healthy, values: 0+0x15 }
      - { series: wholetrace_spans_held, values: 0+0x15 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }

  - name: a ready trace waits
    interval: 1m
    input_series:
      - { series: wholetrace_oldest_ready_seconds, values: 0+60x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
      - { expr: *firing, eval_time: 17m, exp_samples: [{ labels: '{alertname="WholetraceDeliveryBehind"}', value: 1 }] }

  - name: one refusal at a restart is quiet, lasting ones fire
    interval: 1m
    input_series:
      - { series: wholetrace_exports_refused, values: 0 1+0x9 2+1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [] }
      - { expr: *firing, eval_time: 7m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="WholetraceRefusingExports"}', value: 1 }] }

  - name: each kind of loss fires, and skipping probes does not
    interval: 1m
    input_series:
      - { series: wholetrace_spans_dropped_refused, values: 0+0x9 1+0x70 }
      - { series: wholetrace_spans_dropped_expired, values: 0+0x29 1+0x50 }
      - { series: wholetrace_spans_dropped_too_large, values: 0+0x49 1+0x30 }
      - { series: wholetrace_spans_rejected_by_ingest, values: 0+0x69 1+0x10 }
      - { series: wholetrace_spans_dropped_not_agent, values: 0+9x80 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - { expr: *firing, eval_time: 11m, exp_samples: [{ labels: '{alertname="WholetraceDroppingSpans"}', value: 1 }] }
      - { expr: *firing, eval_time: 28m, exp_samples: [] }
      - { expr: *firing, eval_time: 31m, exp_samples: [{ labels: '{alertname="WholetraceDroppingSpans"}', value: 1 }] }
      - { expr: *firing, eval_time: 48m, exp_samples: [] }
      - { expr: *firing, eval_time: 51m, exp_samples: [{ labels: '{alertname="WholetraceDroppingSpans"}', value: 1 }] }
      - { expr: *firing, eval_time: 68m, exp_samples: [] }
      - { expr: *firing, eval_time: 71m, exp_samples: [{ labels: '{alertname="WholetraceDroppingSpans"}', value: 1 }] }

  - name: traces leave early
    interval: 1m
    input_series:
      - { series: wholetrace_traces_sent_pressure, values: 0 0 0 1 1 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="WholetraceMemoryPressure"}', value: 1 }] }

  - name: a read fails
    interval: 1m
    input_series:
      - { series: wholetrace_backfills_failed, values: 0 0 0 1 1 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="WholetraceBackfillFailing"}', value: 1 }] }

  - name: one failed forward in a rollout is quiet, lasting ones fire
    interval: 1m
    input_series:
      - { series: wholetrace_forwards_failed, values: 0 1+0x9 2+1x10 }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [] }
      - { expr: *firing, eval_time: 7m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="WholetraceForwardingFailing"}', value: 1 }] }

  - name: a short gap in exports is quiet, a long one fires and clears
    interval: 1m
    input_series:
      - { series: wholetrace_exports_missing, values: 0 1 1 0 1+0x9 0 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 10m, exp_samples: [{ labels: '{alertname="WholetraceExportsMissing"}', value: 1 }] }
      - { expr: *firing, eval_time: 14m, exp_samples: [] }

  - name: an export to a wrong path fires, and clears once there are no more
    interval: 1m
    input_series:
      - { series: wholetrace_requests_wrong_path, values: 0 0 0 1+0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="WholetraceWrongPath"}', value: 1 }] }
      - { expr: *firing, eval_time: 20m, exp_samples: [] }

  - name: a short failure of the journal is quiet, a long one fires and clears
    interval: 1m
    input_series:
      - { series: wholetrace_journal_failing, values: 0 1 0 1+0x4 0 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - { expr: *firing, eval_time: 6m, exp_samples: [{ labels: '{alertname="WholetraceJournalFailing"}', value: 1 }] }
      - { expr: *firing, eval_time: 8m, exp_samples: [] }

  - name: damage that the very first scrape shows fires, and clears
    interval: 1m
    input_series:
      - { series: wholetrace_journal_objects_damaged, values: 2+0x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [{ labels: '{alertname="WholetraceJournalDamaged"}', value: 1 }] }
      - { expr: *firing, eval_time: 35m, exp_samples: [] }

  - name: damage at a later start fires, and clears
    interval: 1m
    input_series:
      - { series: wholetrace_journal_objects_damaged, values: 0+0x39 1+0x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 39m, exp_samples: [] }
      - { expr: *firing, eval_time: 41m, exp_samples: [{ labels: '{alertname="WholetraceJournalDamaged"}', value: 1 }] }
      - { expr: *firing, eval_time: 75m, exp_samples: [] }

  - name: a missing turn fires, and recovered ones do not
    interval: 1m
    input_series:
      - { series: wholetrace_turns_missing, values: 0 0 0 1+0x20 }
      - { series: wholetrace_turns_recovered, values: 0+5x23 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="WholetraceTurnsMissing"}', value: 1 }] }
      - { expr: *firing, eval_time: 20m, exp_samples: [] }

  - name: a restart of the Runtime is quiet, and a failing feed fires one alert
    interval: 1m
    input_series:
      - { series: wholetrace_feed_failing, values: 0 1 1 0 1+0x40 0 }
      - { series: wholetrace_feed_behind_seconds, values: 0 60 120 0 0+60x40 0 }
    promql_expr_test:
      - { expr: *firing, eval_time: 2m, exp_samples: [] }
      - { expr: *firing, eval_time: 10m, exp_samples: [{ labels: '{alertname="WholetraceFeedFailing"}', value: 1 }] }
      - { expr: *firing, eval_time: 40m, exp_samples: [{ labels: '{alertname="WholetraceFeedFailing"}', value: 1 }] }
      - { expr: *firing, eval_time: 45m, exp_samples: [] }

  - name: catching up is quiet, and staying behind fires
    interval: 1m
    input_series:
      - { series: wholetrace_feed_failing, values: 0+0x40 }
      - { series: wholetrace_feed_behind_seconds, values: 9000-1000x9 0+0x4 700+0x25 }
    promql_expr_test:
      - { expr: *firing, eval_time: 8m, exp_samples: [] }
      - { expr: *firing, eval_time: 35m, exp_samples: [{ labels: '{alertname="WholetraceFeedBehind"}', value: 1 }] }

  - name: a file that is rejected while it is rewritten is quiet, and a lasting rejection fires and clears
    interval: 1m
    input_series:
      - { series: wholetrace_config_rejected, values: 0 1 0 0 1+0x5 0 }
    promql_expr_test:
      - { expr: *firing, eval_time: 1m, exp_samples: [] }
      - { expr: *firing, eval_time: 7m, exp_samples: [{ labels: '{alertname="WholetraceConfigRejected"}', value: 1 }] }
      - { expr: *firing, eval_time: 10m, exp_samples: [] }
