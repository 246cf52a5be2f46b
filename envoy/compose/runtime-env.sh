# shellcheck shell=sh
# The Runtime's settings. Source this in the shell that runs `nylorun start`.

# Not the general endpoint variable, which sends metrics too.
export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://wholetrace:4318/v1/traces
export OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer ${WHOLETRACE_TOKEN:?the token that wholetrace was started with}"
# Drops the spans of probes and the second span of each MCP call. Every turn is still exported.
export OTEL_TRACES_SAMPLER=always_off
# A2A cards and the OAuth resource name this URL. The Runtime's default is its own port, which bypasses wholetrace.
export NYLORUN_PUBLIC_URL="${NYLORUN_PUBLIC_URL:-http://localhost:8080}"

# Sends the content of messages, tool arguments and tool results to Glassray. See docs/privacy.md.
case ${WHOLETRACE_CAPTURE_CONTENT:-false} in
  true)
    export OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT=SPAN_ONLY
    # Older Runtimes read only this one.
    export OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true
    ;;
  false) ;;
  *) echo 'wholetrace: WHOLETRACE_CAPTURE_CONTENT must be true or false' >&2 && return 2 ;;
esac
