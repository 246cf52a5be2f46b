"""Exports turns through the stock Python SDK, one request per span, and prints their trace ids.

Usage: export_turns.py http|grpc ENDPOINT TURNS
"""

import sys

from grpc import Compression as GrpcCompression
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter


def create_exporter(protocol: str, endpoint: str) -> SpanExporter:
    if protocol == "grpc":
        return GrpcExporter(endpoint=endpoint, insecure=True, compression=GrpcCompression.Gzip)
    return HttpExporter(endpoint=endpoint, compression=Compression.Gzip)


def main(protocol: str, endpoint: str, turn_count: int) -> None:
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(create_exporter(protocol, endpoint)))
    tracer = provider.get_tracer("export-turns")
    for turn in range(turn_count):

        def build_attributes(
            operation: str, turn_id: str = f"python-{protocol}-{turn}"
        ) -> dict[str, str]:
            return {"nylorun.turn.id": turn_id, "gen_ai.operation.name": operation}

        with tracer.start_as_current_span(
            "invoke_agent support", attributes=build_attributes("invoke_agent")
        ) as root:
            for operation in ("chat", "execute_tool", "chat"):
                with tracer.start_as_current_span(
                    operation, attributes=build_attributes(operation)
                ) as span:
                    span.add_event("progress", {"note": "café 📦 " * 100})
        print(f"{root.get_span_context().trace_id:032x}")
    provider.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
