//! Which data is sent while content is hidden, and which rules apply to a backlog.

mod allow_list;
mod backlog;
mod tag_expiry;

use wholetrace::metrics::MetricBuffer;
use wholetrace::otlp::batch::Batch;
use wholetrace::redaction::redact_batch;

use crate::fixture::*;

fn contains_text(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// Redacts and queues `batch`, as a worker does.
fn redact_and_post_batch(fixture: &mut Fixture, batch: Batch) {
    let batch = redact_batch(batch, &fixture.settings, &mut MetricBuffer::default());
    fixture.post_batch(batch).unwrap();
}

/// Serves all calls for a minute, and returns the bodies of those to the ingest.
fn collect_pushed_bytes(fixture: &mut Fixture) -> Vec<u8> {
    let mut sent_bytes = Vec::new();
    for _ in 0..120 {
        for (id, call) in fixture.step_assembler() {
            if call.cluster == "ingest" {
                sent_bytes.extend_from_slice(&call.body);
            }
            let response = fixture.handle_call(&call);
            fixture.deliver_response(id, &response);
        }
        fixture.now += 500;
    }
    sent_bytes
}
