//! Runs one schedule: the event loop, the invariants of each process, and the final checks.

use std::sync::LazyLock;

use fastrand::Rng;
use wholetrace::http::{Reply, Response};
use wholetrace::metrics::{Counter, Gauge};

use super::coverage::Coverage;
use super::limits::RECOVERY_TIME;
use super::scenario::{Disturbance, IDLE, Scenario};
use super::workload::Workload;
use super::world::{Machine, World};
use super::{disturbances, producers, promises, upstreams};
use crate::invariants::assert_invariants;
use crate::proxy::{Proxy, ProxyOutput};
use crate::spans::EPOCH;

/// The store's invariants are checked after each callback that has an output, and otherwise at this
/// interval.
const INVARIANT_CHECK_INTERVAL: u64 = 1000;
/// A turn may wait five minutes for a replica that owns no shard, and so counts as absent.
const MAX_RECOVERY_TIME: u64 = 400_000;
const MAX_DRAIN_TIME: u64 = 400_000;

/// Panics if the schedule breaks a promise.
pub fn run_schedule(seed: u64, is_logging: bool) -> Coverage {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario::new(&mut rng);
    let workload = Workload::new(&mut rng, scenario.workload_size);
    let mut world = World::new(scenario, rng, workload.ended_at + 10_000, is_logging);
    world.log_event(|world| format!("{:?}", world.scenario));
    for machine_index in 0..world.machines.len() {
        world.start_process(machine_index);
    }
    for disturbance in world.scenario.disturbances.clone() {
        let delay = world.rng.u64(..world.faults_end_at - EPOCH);
        world.schedule_action(delay, move |world| match disturbance {
            Disturbance::DuplicateExport => export_random_duplicate(world),
            _ => disturbances::apply_disturbance(world, disturbance),
        });
    }
    producers::schedule_workload(&mut world, workload);

    let faults_end_at = world.faults_end_at;
    run_until(&mut world, faults_end_at + IDLE / 2);
    world.scenario.exports_before_kill = None;
    for machine in &mut world.machines {
        machine.calls_before_kill = None;
    }
    run_until_idle(&mut world);
    if world.scenario.follows_feed {
        wait_for_recovery(&mut world);
    }
    if world.scenario.has_journal && world.scenario.replica_count == 0 && world.rng.u8(..6) == 0 {
        replay_exports_after_compaction(&mut world);
    }

    for machine_index in 0..world.machines.len() {
        world.record_counters(machine_index);
        let outages = world.disks[machine_index].iter_outages(world.now());
        world
            .history
            .journal_outages
            .extend(outages.map(|interval| (machine_index, interval)));
    }
    world.history.shard_owners = world.shard_owners;
    promises::check_guarantees(&world.scenario, &world.history, &mut world.coverage);
    world.coverage
}

fn export_random_duplicate(world: &mut World) {
    if let Some(batch) = world.rng.choice(&world.producers.sent_batches).cloned() {
        producers::export_duplicate_batch(world, batch);
    }
}

fn wait_for_recovery(world: &mut World) {
    run_until(world, world.now().max(world.faults_end_at + RECOVERY_TIME));
    let deadline = world.now() + MAX_RECOVERY_TIME;
    while world.now() < deadline && promises::has_unrecovered_turn(&world.scenario, &world.history)
    {
        run_world_for(world, 5000);
    }
    run_until_idle(world);
}

/// Once the journal has been compacted, a kill and a duplicate of every export must break no
/// promise.
fn replay_exports_after_compaction(world: &mut World) {
    run_world_for(world, 150_000);
    disturbances::kill_process(world, 0);
    run_world_for(world, 7000);
    for batch in world.producers.sent_batches.clone() {
        producers::export_duplicate_batch(world, batch);
        run_world_for(world, 100);
    }
    run_until_idle(world);
}

fn is_busy(world: &World) -> bool {
    let proxies = world.machines.iter().flat_map(|machine| &machine.proxy);
    let mut assemblers = proxies
        .flat_map(Proxy::iter_nodes)
        .filter_map(|node| node.get_assembler());
    // Routine calls to the journal and the feed are answered within 300 ms.
    let has_pending_action = world
        .actions
        .last_key_value()
        .is_some_and(|((time, _), _)| *time > world.now() + 300);
    has_pending_action || assemblers.any(|assembler| assembler.has_traces_to_send())
}

fn run_until_idle(world: &mut World) {
    let deadline = world.now() + MAX_DRAIN_TIME;
    let mut idle_seconds = 0;
    while idle_seconds < 8 {
        assert!(
            world.now() < deadline,
            "spans are still undelivered after {MAX_DRAIN_TIME} ms with no fault"
        );
        idle_seconds = if is_busy(world) { 0 } else { idle_seconds + 1 };
        run_world_for(world, 1000);
    }
}

fn run_world_for(world: &mut World, duration: u64) {
    run_until(world, world.now() + duration);
}

fn run_until(world: &mut World, end: u64) {
    loop {
        let next_action_at = world
            .actions
            .first_key_value()
            .map_or(u64::MAX, |((time, _), _)| *time);
        let machines = world.machines.iter().enumerate();
        let next_event = machines
            .filter_map(|(index, machine)| Some((machine.proxy.as_ref()?.next_event_at(), index)));
        match next_event
            .min()
            .filter(|(time, _)| *time <= next_action_at.min(end))
        {
            Some((time, machine_index)) => {
                world.clock.set(time);
                step_machine(world, machine_index);
            }
            None if next_action_at <= end => {
                world.clock.set(next_action_at);
                let (_, action) = world.actions.pop_first().unwrap();
                action(world);
            }
            None => return world.clock.set(end),
        }
    }
}

fn step_machine(world: &mut World, machine_index: usize) {
    let now = world.now();
    let machine = &mut world.machines[machine_index];
    let proxy = machine.proxy.as_mut().unwrap();
    proxy.run_next_event();
    let outputs = std::mem::take(&mut proxy.outputs);
    if !outputs.is_empty() || now >= machine.invariants_checked_at + INVARIANT_CHECK_INTERVAL {
        machine.invariants_checked_at = now;
        for assembler in proxy.iter_nodes().filter_map(|node| node.get_assembler()) {
            assert_invariants(assembler.store());
        }
    }
    let has_loaded_journal =
        world.scenario.has_journal && machine.generation > 1 && now < machine.started_at + 60_000;
    check_process(machine, has_loaded_journal);
    for output in outputs {
        if world.machines[machine_index].proxy.is_none() {
            return;
        }
        match output {
            ProxyOutput::Call(caller, call) => {
                upstreams::serve_call(world, machine_index, caller, call);
                disturbances::count_call(world, machine_index);
            }
            ProxyOutput::Reply(request_id, Reply { status, body, .. }) => {
                if let Some(handler) = world.machines[machine_index]
                    .response_handlers
                    .remove(&request_id)
                {
                    handler(
                        world,
                        Response {
                            status,
                            retry_after: None,
                            body,
                        },
                    );
                }
            }
        }
    }
}

/// Checks the lease and the metrics of one process. After a takeover, its metrics lack the counts
/// of the lost VM.
fn check_process(machine: &mut Machine, has_loaded_journal: bool) {
    let Some(proxy) = machine
        .proxy
        .as_ref()
        .filter(|_| machine.lease_lost_at.is_none())
    else {
        return;
    };
    assert!(
        proxy
            .iter_nodes()
            .filter(|node| node.get_assembler().is_some())
            .count()
            <= 1,
        "two VMs are the assembler"
    );
    let process = proxy.process();
    if std::mem::replace(
        &mut machine.checked_gauge_report_count,
        process.gauge_report_count,
    ) == process.gauge_report_count
    {
        return;
    }
    assert_eq!(
        process.get_counter(Counter::Takeovers),
        0,
        "a live assembler lost its lease"
    );
    let held_bytes = process.get_gauge(Gauge::HeldBytes);
    // The limit "Loading": a journal is loaded in addition to the exports that arrive meanwhile.
    let max_bytes = process.get_gauge(Gauge::BudgetBytes) * if has_loaded_journal { 2 } else { 1 };
    assert!(
        held_bytes <= max_bytes,
        "held_bytes={held_bytes} exceeds {max_bytes}"
    );
    let finished_count: u64 = FINAL_COUNTERS
        .iter()
        .map(|counter| process.get_counter(*counter))
        .sum();
    assert_eq!(
        process.get_counter(Counter::SpansAccepted),
        finished_count + process.get_gauge(Gauge::SpansHeld),
        "spans_accepted differs from the sum of the delivered, duplicate, rehomed, dropped and \
         held spans"
    );
}

/// Each accepted span that is no longer held is counted in one of these.
static FINAL_COUNTERS: LazyLock<Vec<Counter>> = LazyLock::new(|| {
    let is_final = |name: &str| {
        name.starts_with("spans_dropped_")
            || matches!(
                name,
                "spans_delivered" | "spans_duplicate" | "spans_rehomed"
            )
    };
    Counter::ALL
        .iter()
        .zip(Counter::NAMES)
        .filter(|(_, name)| is_final(name))
        .map(|(counter, _)| *counter)
        .collect()
});
