#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| wholetrace_fuzz::decode_and_encode(
    wholetrace::otlp::Encoding::Json,
    body
));
