#![no_main]

mod replica;

use wholetrace::http::Response;
use wholetrace::receiver::Endpoint;

// An odd length adopts twice, so that the state is also merged with held traces.
libfuzzer_sys::fuzz_target!(|state: &[u8]| {
    let mut replica = replica::Replica::new();
    for _ in 0..=state.len() % 2 {
        replica.handle_request(Endpoint::Adopt, state, &Response::default());
    }
    replica.drain();
});
