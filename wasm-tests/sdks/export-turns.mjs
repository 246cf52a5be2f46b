// Exports turns through the stock Node SDK, in batches that span several turns.
// Prints their trace ids.
// Usage: export-turns.mjs ENDPOINT TURNS

import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";

const [url, turnCount] = process.argv.slice(2);
const exporter = new OTLPTraceExporter({ url });
const processor = new BatchSpanProcessor({ exporter, maxExportBatchSize: 7 });
const provider = new TracerProvider({ spanProcessors: [processor] });
const tracer = provider.getTracer("export-turns");

/**
 * @param {number} turn
 * @param {string} operation
 */
function buildSpanOptions(turn, operation) {
  return { attributes: { "nylorun.turn.id": `node-${turn}`, "gen_ai.operation.name": operation } };
}

for (let turn = 0; turn < Number(turnCount); turn++) {
  const root = tracer.startSpan("invoke_agent support", buildSpanOptions(turn, "invoke_agent"));
  for (const operation of ["chat", "execute_tool", "chat"]) {
    const context = trace.setSpan(ROOT_CONTEXT, root);
    const span = tracer.startSpan(operation, buildSpanOptions(turn, operation), context);
    span.addEvent("progress", { note: "café 📦" }).end();
  }
  root.end();
  console.log(root.spanContext().traceId);
}
await provider.shutdown();
