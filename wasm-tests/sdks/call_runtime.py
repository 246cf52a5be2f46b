"""Posts a command as an instrumented application does, inside its own server span.

Prints the trace id.

Usage: call_runtime.py ENDPOINT COMMANDS_URL API_KEY
"""

import sys

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import inject
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind


def main(endpoint: str, commands_url: str, api_key: str) -> None:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=endpoint)))
    tracer = provider.get_tracer("call-runtime")
    with (
        tracer.start_as_current_span(
            "POST /api/chat", kind=SpanKind.SERVER, attributes={"user.id": "u-17"}
        ) as server_span,
        tracer.start_as_current_span("POST", kind=SpanKind.CLIENT),
    ):
        headers = {"Authorization": f"Bearer {api_key}", "Nylorun-Protocol": "23"}
        inject(headers)
        message = {"type": "message", "requestId": "1", "idempotencyKey": "1"}
        requests.post(commands_url, json=message, headers=headers, timeout=30).raise_for_status()
    provider.shutdown()
    print(f"{server_span.get_span_context().trace_id:032x}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3])
