#![no_main]

mod replica;

use wholetrace::http::Response;
use wholetrace::receiver::Endpoint;

const ENDPOINTS: [Endpoint; 6] = [
    Endpoint::Forward,
    Endpoint::Turns,
    Endpoint::Backfill,
    Endpoint::Export,
    Endpoint::Adopt,
    Endpoint::TurnStatus,
];

// The input is a series of requests: a 1-byte endpoint index, a 2-byte length and a body.
// The remaining bytes are the peers' response.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut requests = Vec::new();
    let mut rest = input;
    while let Some((&[endpoint_index, low, high], tail)) = rest.split_first_chunk()
        && let Some((body, tail)) = tail.split_at_checked(u16::from_le_bytes([low, high]).into())
        && requests.len() < 8
    {
        requests.push((
            ENDPOINTS[usize::from(endpoint_index) % ENDPOINTS.len()],
            body,
        ));
        rest = tail;
    }
    let status = [200, 200, 413, 503][rest.len() % 4];
    let peer_response = Response {
        status,
        body: rest.into(),
        ..Response::default()
    };
    let mut replica = replica::Replica::new();
    for (endpoint, body) in requests {
        replica.handle_request(endpoint, body, &peer_response);
    }
    replica.drain();
});
