# An OpenTelemetry Collector behind wholetrace, which copies each trace to Glassray and to a second backend.
# See docs/deploying.md.
receivers:
  otlp:
    protocols:
      http:
        # It checks no key, so keep it on loopback.
        endpoint: ${env:COLLECTOR_ADDRESS:-127.0.0.1:4319}
        traces_url_path: /api/public/otel/v1/traces

exporters:
  # Glassray keeps the latest push of a trace, so pushes must not be split or reordered.
  # With no queue and no retries here, wholetrace gets Glassray's response and retries in order.
  otlp_http/glassray:
    traces_endpoint: ${env:COLLECTOR_GLASSRAY_URL:-https://app.glassray.ai}/api/public/otel/v1/traces
    headers: { authorization: "Bearer ${env:GLASSRAY_API_KEY}" }
    sending_queue: { enabled: false }
    retry_on_failure: { enabled: false }
  # Its queue keeps an outage of the second backend from delaying delivery to Glassray.
  otlp_http/second:
    traces_endpoint: ${env:SECOND_BACKEND_URL}
    headers: { authorization: "Bearer ${env:SECOND_BACKEND_KEY}" }

service:
  telemetry: { metrics: { level: none } }
  pipelines:
    # No processor: `batch` would split traces between requests.
    traces: { receivers: [otlp], exporters: [otlp_http/glassray, otlp_http/second] }
