#![no_main]

use rand_core::SeedableRng;
use wholetrace::propagation::{Route, TraceContext, TraceParent};
use wholetrace::receiver::Endpoint;

// The first line is `traceparent`, and the others are `tracestate`.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let lines: Vec<&[u8]> = input.split(|byte| *byte == b'\n').collect();
    let mut rng = chacha20::ChaCha8Rng::from_seed([0; 32]);
    let context = TraceContext::new(&lines[..1], &lines[1..], true, &mut rng);
    let outgoing_header = context.outgoing_traceparent.to_header();
    assert_eq!(
        TraceParent::parse_header(outgoing_header.as_bytes()),
        Some(context.outgoing_traceparent)
    );
    if let Some(state) = context.tracestate {
        assert!(state.len() <= 512 && state.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
        assert_eq!(
            TraceContext::new(
                &[outgoing_header.as_bytes()],
                &[state.as_bytes()],
                true,
                &mut rng
            )
            .tracestate,
            Some(state)
        );
    }
    _ = Route::from_path(input);
    _ = Endpoint::from_path(input);
});
