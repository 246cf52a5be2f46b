//! Runs both stand-ins on loopback until Ctrl-C, for trying `./build.sh run` with no account.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use stand_ins::glassray::{self, Glassray, IngestOptions};
use stand_ins::http::build_url;
use stand_ins::otlp::to_hex;
use stand_ins::runtime::{self, BATCH_DELAY, ExportTarget, Runtime};

#[tokio::main]
async fn main() -> ExitCode {
    let ports: Result<Vec<u16>, _> = std::env::args().skip(1).map(|port| port.parse()).collect();
    let [runtime_port, glassray_port, otlp_port] = match ports.as_deref() {
        Ok([]) => [4000, 5899, 4318],
        Ok(&[runtime, glassray, otlp]) => [runtime, glassray, otlp],
        _ => {
            eprintln!("usage: stand-ins [RUNTIME_PORT GLASSRAY_PORT OTLP_PORT]");
            return ExitCode::from(2);
        }
    };
    let ingest = Glassray::start_server(IngestOptions {
        port: Some(glassray_port),
        ..IngestOptions::default()
    })
    .await;
    let mut runtime = Runtime::start_server(runtime_port).await;
    let token = std::env::var("WHOLETRACE_TOKEN").ok();
    runtime.start_exporter(ExportTarget {
        url: build_url(otlp_port, "/v1/traces"),
        token,
        batch_delay: BATCH_DELAY,
    });

    println!("The stand-ins are listening. In another terminal, start the filter:\n");
    println!(
        "  export GLASSRAY_URL={} GLASSRAY_API_KEY={}",
        build_url(glassray_port, ""),
        glassray::KEY
    );
    println!(
        "  export RUNTIME_URL={} RUNTIME_API_KEY={}",
        build_url(runtime_port, ""),
        runtime::KEY
    );
    println!("  WHOLETRACE_OTLP_PORT={otlp_port} ./build.sh run\n");
    println!("Then start a turn. Its trace shows here some 8 s later.\n");
    println!(r"  curl http://127.0.0.1:8080/v1/sessions/s1/commands \");
    println!(
        r"    -H 'Authorization: Bearer {}' -H 'Nylorun-Protocol: {}' \",
        runtime::KEY,
        runtime::PROTOCOL
    );
    println!(
        r#"    -d '{{"type": "message", "content": "Hello", "requestId": "1", "idempotencyKey": "1"}}'"#
    );
    println!();

    let mut printed_push_counts = HashMap::new();
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let store = ingest.lock_store();
        for (id, pushes) in &store.push_span_counts {
            if printed_push_counts.insert(id.clone(), pushes.len()) != Some(pushes.len()) {
                let trace = &store.traces[id];
                let name = trace
                    .root()
                    .map(|root| root.name.as_str())
                    .unwrap_or_default();
                println!(
                    "trace {} {name:?}: {} spans, push {}",
                    to_hex(id),
                    trace.spans.len(),
                    pushes.len()
                );
            }
        }
    }
}
