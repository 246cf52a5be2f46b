//! A config update that removes `ingest` from an assembler.

use serde_json::json;
use wholetrace::metrics::Counter;

use crate::fake_host::Clock;
use crate::fixture::build_settings;
use crate::proxy::Proxy;
use crate::spans::EPOCH;

fn run_proxy_for(proxy: &mut Proxy, clock: &Clock, duration: u64) {
    let end = clock.get() + duration;
    while proxy.next_event_at() < end {
        clock.set(proxy.next_event_at());
        proxy.run_next_event();
    }
}

#[test]
fn demoted_assembler_renews_its_lease() {
    let clock = Clock::new(EPOCH.into());
    let assemblers = json!({ "cluster": "assemblers" });
    let mut proxy = Proxy::start_process(
        &clock,
        build_settings(json!({ "assemblers": assemblers })),
        1,
    );
    // The old module's VMs keep their `ingest` while they drain, and so compete for the lease.
    proxy.upgrade_module(60_000);
    // This request elects an assembler, and posts no message to it.
    proxy.send_request(
        &[(":method", "GET"), (":path", "/wholetrace/owner")],
        Vec::new(),
    );
    run_proxy_for(&mut proxy, &clock, 5000);
    proxy.update_config(
        build_settings(json!({ "assemblers": assemblers, "ingest": null })),
        0,
    );
    run_proxy_for(&mut proxy, &clock, 20_000);
    assert_eq!(
        proxy
            .iter_nodes()
            .filter(|node| node.get_assembler().is_some())
            .count(),
        1
    );
    assert_eq!(proxy.process().get_counter(Counter::Takeovers), 0);
}
