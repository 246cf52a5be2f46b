//! Large resources and scopes, which are held once and written many times.

use std::slice::from_ref;

use harness::cpu::reserve_cpu;
use serde_json::json;
use stand_ins::otlp::{Export, Span, WireFormat, build_attributes, build_export};
use stand_ins::runtime;
use stand_ins::turn::TurnGenerator;

use crate::fixture::{Fixture, export_spans_with_retry};
use crate::fleet::Fleet;
use crate::open_turns::{OpenTurns, assert_spans_are_stored, send_call_allowing_refusal};

fn merge_exports(exports: impl Iterator<Item = Export>) -> Export {
    Export {
        resource_spans: exports.flat_map(|export| export.resource_spans).collect(),
    }
}

#[tokio::test]
async fn repeated_large_scope_has_bounded_memory() {
    let _cpu = reserve_cpu().await;
    let fixture = Fixture::start_with_defaults().await;
    let open_turns = OpenTurns::export_steps(&fixture.envoy).await;
    let (mut generator, large_attributes) = (
        TurnGenerator::new(1),
        build_attributes(json!({"bulk": "x".repeat(1_040_000)})),
    );
    let top_span = generator.generate_span("top");
    let mut accepted_spans = vec![top_span.clone()];
    for round in 0..50 {
        let spans: Vec<_> = (0..20)
            .map(|_| generator.generate_child_span(&top_span, "part"))
            .collect();
        let request = merge_exports(spans.iter().enumerate().map(|(index, span)| {
            let mut request =
                build_export(&format!("service-{round}-{index}"), "large", from_ref(span));
            request.resource_spans[0].scope_spans[0]
                .scope
                .as_mut()
                .unwrap()
                .attributes = large_attributes.clone();
            request
        }));
        if send_call_allowing_refusal(
            &fixture
                .envoy
                .build_export_call(WireFormat::Protobuf, &request),
        )
        .await
        {
            accepted_spans.extend(spans);
        }
    }
    export_spans_with_retry(&fixture.envoy, from_ref(&top_span)).await;
    assert_spans_are_stored(&[&fixture.envoy], &fixture.ingest, &accepted_spans).await;
    open_turns
        .assert_delivered_within_memory_limit(&[&fixture.envoy], &fixture.ingest)
        .await;
}

#[tokio::test]
async fn forwarded_large_resources_have_bounded_memory() {
    let _cpu = reserve_cpu().await;
    // Accepted spans are not pushed, since the stand-in would have to read 5 GB.
    let agent_traces_config = json!({"ingest": {"only_agent_traces": true}});
    let fleet = Fleet::start_proxies(1, 1, "assembler", |launch| match launch.role() {
        "assembler" => launch.with_config(agent_traces_config.clone()),
        _ => launch,
    })
    .await;
    let edge = &fleet.edges[0];
    let open_turns = OpenTurns::export_steps(edge).await;
    let mut generator = TurnGenerator::new(1);
    let request = merge_exports((0..35).map(|index| {
        let spans: Vec<Span> = (0..150).map(|_| generator.generate_span("alone")).collect();
        build_export(
            &format!("{index}{}", "x".repeat(1_000_000)),
            "scope",
            &spans,
        )
    }));
    let call = edge.build_export_call(WireFormat::Protobuf, &request);
    let send_messages = async |first_index| {
        for index in first_index..first_index + 20 {
            assert_eq!(
                runtime::build_message_call(edge.ports.public_port, &format!("s{index}"))
                    .send_request()
                    .await
                    .status,
                200
            );
        }
    };
    tokio::join!(send_call_allowing_refusal(&call), send_messages(0));
    send_messages(20).await;
    open_turns
        .assert_delivered_within_memory_limit(&[edge, &fleet.owners[0]], &fleet.ingest)
        .await;
}
