groups:
  - name: wholetrace
    rules:
      # The gauge is also 0 before the first request, so this also requires retries. Those are at most 5 minutes apart.
      - alert: WholetraceIngestFailing
        expr: >-
          wholetrace_ingest_healthy == 0 and wholetrace_spans_held > 0
          and increase(wholetrace_ingest_retries[7m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Glassray is not accepting traces. They are held, and retried.
          description: Read ingest.last_error in /wholetrace/status.

      - alert: WholetraceDeliveryBehind
        expr: wholetrace_oldest_ready_seconds > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A trace has been ready to send for over 10 minutes.
          description: Find it under oldest in /wholetrace/status, then read its sends in /wholetrace/traces/{id}.

      - alert: WholetraceRefusingExports
        expr: increase(wholetrace_exports_refused[5m]) > 0
        for: 6m
        labels: { severity: critical }
        annotations:
          summary: Exports keep being refused. The Runtime drops a batch after three retries.
          description: Restore delivery, or raise assemble.memory. Backfill recovers the turns that close afterwards.

      - alert: WholetraceDroppingSpans
        expr: >-
          increase(wholetrace_spans_dropped_refused[15m])
          + increase(wholetrace_spans_dropped_expired[15m])
          + increase(wholetrace_spans_dropped_too_large[15m])
          + increase(wholetrace_spans_rejected_by_ingest[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Spans that were acknowledged will not reach Glassray.
          description: Envoy's log names each trace and the reason.

      # A full budget is normal, since delivered traces are kept while memory is available. Sending early is not.
      - alert: WholetraceMemoryPressure
        expr: increase(wholetrace_traces_sent_pressure[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Open traces are being sent early to free memory.
          description: Raise assemble.memory, or add assemblers.

      - alert: WholetraceBackfillFailing
        expr: increase(wholetrace_backfills_failed[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Turns could not be read back from the Runtime, so traces may lack spans.
          description: Envoy's log has the Runtime's response. Check runtime.url and the key.

      - alert: WholetraceForwardingFailing
        expr: increase(wholetrace_forwards_failed[5m]) > 0
        for: 6m
        labels: { severity: critical }
        annotations:
          summary: This proxy keeps failing to reach the assemblers.
          description: Check the health of the cluster in assemblers.cluster, and that both sides have the same token.

      - alert: WholetraceExportsMissing
        expr: wholetrace_exports_missing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Requests have started turns, but no export has come for minutes.
          description: Check that the Runtime's OTEL_EXPORTER_OTLP_TRACES_ENDPOINT names this proxy's /v1/traces.

      # One such request fires it, since each may be an export that its exporter then dropped.
      - alert: WholetraceWrongPath
        expr: increase(wholetrace_requests_wrong_path[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests to the receive port get 404 for their path, so an exporter may be losing its spans.
          description: Read wrong_paths in /wholetrace/status, and end the exporter's URL in /v1/traces.

      - alert: WholetraceJournalFailing
        expr: wholetrace_journal_failing == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The journal is down, full or refused, so a crash would lose acknowledged spans.
          description: Run wholetrace check, and read journal.last_error in /wholetrace/status.

      # Damage is counted at a start, often before the first scrape, so increase() would miss it.
      - alert: WholetraceJournalDamaged
        expr: >-
          wholetrace_journal_objects_damaged > 0
          unless (wholetrace_journal_objects_damaged == min_over_time(wholetrace_journal_objects_damaged[30m])
          and wholetrace_journal_objects_damaged offset 30m)
        labels: { severity: warning }
        annotations:
          summary: Objects of the journal were damaged or missing when it was loaded, so spans may be lost.
          description: Envoy's log names the first. Check the disk or bucket, then run wholetrace resend for that time.

      - alert: WholetraceTurnsMissing
        expr: increase(wholetrace_turns_missing[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The Runtime ran turns that were neither exported nor recovered.
          description: Envoy's log has the cause. Fix it, then run wholetrace resend for that time.

      # A restart of the Runtime fails the feed for a moment, and loses nothing.
      - alert: WholetraceFeedFailing
        expr: wholetrace_feed_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The Runtime's feed of turns cannot be read, so a turn that it fails to export is not recovered yet.
          description: Run wholetrace check, and read feed.last_error in /wholetrace/status.

      - alert: WholetraceFeedBehind
        expr: wholetrace_feed_behind_seconds > 600 unless wholetrace_feed_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: wholetrace stays over 10 minutes behind the Runtime's feed of turns.
          description: After an outage it catches up by itself. If it does not, check that the Runtime's exports come here.

      # A file that is being rewritten is rejected for a few seconds.
      - alert: WholetraceConfigRejected
        expr: wholetrace_config_rejected == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A change to the configuration or a key file was rejected, so a new rule or key is not in use.
          description: Run wholetrace check, or read rejected_change in /wholetrace/status, and correct what it names.
