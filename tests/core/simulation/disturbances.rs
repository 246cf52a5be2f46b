//! What operators and failures do to the proxies.

use std::collections::BTreeSet;

use serde_json::json;
use wholetrace::ids::TraceId;

use super::coverage::Limit;
use super::history::{
    ClockStep, Flush, JournalState, MAX_HANDOVER_TIME, Resend, Restart, ShardMove, SpanId,
    WaitKind, get_shard_index,
};
use super::replication::Durability;
use super::scenario::{Disturbance, SETTLE};
use super::world::World;

/// Another VM takes the lease after 5 s without a renewal, and the last renewal may be a second
/// old.
const MIN_TAKEOVER_STALL: u64 = 3000;
/// From a trap or a stall until another VM has the lease.
const MAX_TAKEOVER_TIME: u64 = 8000;
/// From a process's start until a VM has the lease, with no request to show which VM is a worker.
const MAX_ELECTION_TIME: u64 = 4000;
/// A replica that has loaded its journal waits this long before it pushes.
const REJOIN_TIME: u64 = 6000;
const MAX_REJOIN_TIME: u64 = 60_000;
/// Two probes, 2 s apart, confirm a shard's new owner.
const MAX_MIGRATION_TIME: u64 = 5000;

pub fn apply_disturbance(world: &mut World, disturbance: Disturbance) {
    let index = world.rng.usize(..world.machines.len());
    let drain_time = [0, 300, 5000, 30_000][world.rng.usize(..4)];
    let now = world.now();
    world.log_event(|_| format!("{disturbance:?} at proxy {index}, with drain_time={drain_time}"));
    let machine = &mut world.machines[index];
    let Some(proxy) = machine.proxy.as_mut().filter(|_| !machine.is_stopping) else {
        return;
    };
    let is_first_start =
        !machine.has_accepted_spans && (machine.generation == 1 || !world.scenario.has_journal);
    if is_first_start
        && matches!(
            disturbance,
            Disturbance::ConfigUpdate | Disturbance::Upgrade
        )
    {
        world.history.history_resets.push((index, now));
    }
    match disturbance {
        Disturbance::ConfigUpdate => {
            proxy.update_config(
                world
                    .scenario
                    .build_settings(proxy.settings.ingest.is_some(), now % 1000),
                drain_time,
            );
        }
        Disturbance::Upgrade => {
            proxy.upgrade_module(drain_time);
            world.history.upgrades.push((index, now));
            world
                .history
                .add_wait(index, WaitKind::Intake, now..=now + MAX_HANDOVER_TIME);
        }
        Disturbance::Flush => request_flush(world, index, false, |_, _| {}),
        Disturbance::Restart => restart_machine_gracefully(world, index),
        Disturbance::Kill => kill_process(world, index),
        Disturbance::KillAfterCall => machine.calls_before_kill = Some(world.rng.u32(..24)),
        Disturbance::Failover if index > 0 => fail_over_replica(world, index),
        Disturbance::Trap => trap_assembler(world, index),
        Disturbance::Stall => stall_assembler(world, index),
        Disturbance::ClockStep => step_wall_clock(world, index),
        Disturbance::JournalOutage => {
            world.disks[index].outage_until = now + world.rng.u64(1000..30_000);
            world.disks[index].outage_status = [503, 507][world.rng.usize(..2)];
        }
        Disturbance::JournalDamage => {
            damage_journal(world, index);
            kill_process(world, index);
        }
        Disturbance::Resend => request_resend(world),
        Disturbance::ShardMove => move_shards(world, |world, _| world.rng.bool(), None),
        Disturbance::Demotion if index > 0 => demote_replica(world, index, drain_time),
        Disturbance::Failover | Disturbance::Demotion | Disturbance::DuplicateExport => {}
    }
}

/// Kills the owner of the trace before the trace is due.
pub fn schedule_owner_kill(world: &mut World, trace_id: TraceId) {
    let max_delay = [10, SETTLE][world.rng.usize(..2)];
    let delay = world.rng.u64(..max_delay);
    world.schedule_action(delay, move |world| {
        kill_process(world, world.shard_owners[get_shard_index(trace_id)])
    });
}

/// Call after each call that the machine's process makes.
pub fn count_call(world: &mut World, index: usize) {
    let remaining_calls = &mut world.machines[index].calls_before_kill;
    if remaining_calls.take_if(|count| *count == 0).is_some() {
        kill_process(world, index);
    } else if let Some(count) = remaining_calls {
        *count -= 1;
    }
}

fn set_shard_owner(world: &mut World, shard_index: usize, owner_index: usize) {
    let source_index = std::mem::replace(&mut world.shard_owners[shard_index], owner_index);
    if source_index != owner_index {
        let now = world.now();
        world.history.shard_moves.push(ShardMove {
            shard_index,
            source_index,
            moved_at: now,
        });
        world
            .history
            .add_wait(source_index, WaitKind::Push, now..=now + MAX_MIGRATION_TIME);
        // A replica that has just loaded its journal does not push while traces are moving.
        let is_rejoining = |restart: &Restart| {
            restart.machine_index == owner_index && now < restart.resumed_at + MAX_REJOIN_TIME
        };
        if world.history.restarts.iter().any(is_rejoining) {
            world
                .history
                .add_wait(owner_index, WaitKind::Push, now..=now + MAX_MIGRATION_TIME);
        }
    }
}

/// Routes each shard whose owner `should_move` accepts to a running assembler other than
/// `excluded_index`, if any.
fn move_shards(
    world: &mut World,
    should_move: impl Fn(&mut World, usize) -> bool,
    excluded_index: Option<usize>,
) {
    let can_own_shards = |index: &usize| {
        let machine = &world.machines[*index];
        let has_ingest = machine
            .proxy
            .as_ref()
            .is_some_and(|proxy| proxy.settings.ingest.is_some());
        has_ingest && !machine.is_stopping && Some(*index) != excluded_index
    };
    let candidates: Vec<_> = (1..world.machines.len()).filter(can_own_shards).collect();
    for shard_index in 0..world.shard_owners.len() {
        if should_move(world, world.shard_owners[shard_index])
            && let Some(owner_index) = world.rng.choice(&candidates)
        {
            set_shard_owner(world, shard_index, *owner_index);
        }
    }
    world.log_event(|world| format!("the shard owners are {:?}", world.shard_owners));
}

fn demote_replica(world: &mut World, index: usize, drain_time: u64) {
    move_shards(world, |_, owner| owner == index, Some(index));
    if world.shard_owners.contains(&index) {
        return;
    }
    let now = world.now();
    let settings = world.scenario.build_settings(false, 0);
    world.machines[index]
        .proxy
        .as_mut()
        .unwrap()
        .update_config(settings, drain_time);
    // The update also removes `journal`, so spans that have yet to be loaded from it stay there.
    let last_restart = world
        .history
        .restarts
        .iter_mut()
        .rfind(|restart| restart.machine_index == index);
    let is_failing = world.disks[index].is_failing_since(now, now);
    if let Some(restart) = last_restart.filter(|restart| now < restart.resumed_at || is_failing) {
        restart.journal_state = JournalState::Absent;
        let span_ids: Vec<_> = world
            .span_copies
            .iter_copies(index)
            .map(|(span_id, _)| span_id)
            .collect();
        world.destroy_copies(index, &span_ids, Limit::NoJournal);
    }
}

/// `handler` is told whether the flush answered 200.
fn request_flush(
    world: &mut World,
    index: usize,
    is_stopping: bool,
    handler: impl FnOnce(&mut World, bool) + 'static,
) {
    let requested_at = world.now();
    let is_only_copy = |span_id: &SpanId| world.span_copies.count_copies(*span_id) == 1;
    let mut span_ids: Vec<_> = world
        .span_copies
        .iter_copies(index)
        .map(|(span_id, _)| span_id)
        .filter(is_only_copy)
        .collect();
    let path = if is_stopping {
        "/wholetrace/flush?stopping"
    } else {
        "/wholetrace/flush"
    };
    world.send_request(
        index,
        &[(":method", "POST"), (":path", path)],
        Vec::new(),
        move |world, response| {
            let status = response.status;
            world.log_event(|_| {
                format!(
                    "the flush got {status}: {}",
                    String::from_utf8_lossy(&response.body)
                )
            });
            let may_push_unfinished =
                !is_stopping || world.find_volatility_limit(index, requested_at).is_some();
            if world.machines[index].stalled_until > requested_at {
                let volatile_span_ids = list_volatile_spans(world, index);
                span_ids.retain(|span_id| !volatile_span_ids.contains(span_id));
            }
            let interval = requested_at..=world.now();
            world.history.flushes.push(Flush {
                machine_index: index,
                interval,
                status,
                is_stopping,
                may_push_unfinished,
                span_ids,
            });
            handler(world, status == 200);
        },
    );
}

/// As the launcher does: the shards move away, and a stopping flush follows.
fn restart_machine_gracefully(world: &mut World, index: usize) {
    world.machines[index].is_stopping = true;
    if index > 0 {
        move_shards(world, |_, owner| owner == index, None);
    }
    request_flush(world, index, true, move |world, is_flushed| {
        restart_process(world, index, is_flushed)
    });
}

pub fn kill_process(world: &mut World, index: usize) {
    if world.machines[index].proxy.is_some() && !world.machines[index].is_stopping {
        record_kill(world, index);
        restart_process(world, index, false);
    }
}

fn record_kill(world: &mut World, index: usize) {
    world.log_event(|_| format!("proxy {index} is killed"));
    for (span_id, _) in world.span_copies.iter_copies(index) {
        let span = world.history.spans.get_mut(&span_id).unwrap();
        span.was_held_at_kill |= span.acknowledged_at.is_some() && span.first_stored_at.is_none();
    }
}

fn restart_process(world: &mut World, index: usize, is_clean: bool) {
    let downtime = world.rng.u64(100..6000);
    stop_process(world, index, is_clean, downtime);
    if index > 0 && world.rng.bool() {
        world.schedule_action(downtime + 1000, |world| {
            move_shards(world, |world, _| world.rng.bool(), None)
        });
    }
}

/// Ends the machine's process, and starts the next one after `downtime`.
fn stop_process(world: &mut World, index: usize, is_clean: bool, downtime: u64) {
    // A flush does not reach a stalled VM that has lost the lease.
    let is_clean = is_clean && world.now() >= world.machines[index].stalled_until;
    record_restart(world, index, is_clean, downtime, MAX_ELECTION_TIME);
    if !is_clean {
        destroy_volatile_copies(world, index);
    }
    world.end_process(index);
    world.schedule_action(downtime, move |world| world.start_process(index));
}

/// As health checks do: a dead assembler's shards move to the others, and return soon after it
/// does.
fn fail_over_replica(world: &mut World, index: usize) {
    let detection_time = world.rng.u64(1000..2000);
    let downtime = world.rng.u64(2000..30_000);
    let return_delay = downtime + world.rng.u64(..2000);
    record_kill(world, index);
    stop_process(world, index, false, downtime);
    world.schedule_action(detection_time, move |world| {
        move_shards(world, |_, owner| owner == index, None)
    });
    world.schedule_action(return_delay, move |world| {
        for shard_index in
            (index - 1..world.shard_owners.len()).step_by(world.scenario.replica_count)
        {
            set_shard_owner(world, shard_index, index);
        }
        world.log_event(|_| format!("proxy {index} owns its shards again"));
    });
}

fn trap_assembler(world: &mut World, index: usize) {
    if world.machines[index]
        .proxy
        .as_mut()
        .unwrap()
        .trap_assembler()
    {
        world.machines[index].lease_lost_at = Some(world.now());
        record_restart(world, index, false, MAX_TAKEOVER_TIME, 0);
        destroy_volatile_copies(world, index);
        // A worker may be about to acknowledge spans that the trapped VM had taken.
        world.schedule_action(3, move |world| destroy_volatile_copies(world, index));
    }
}

fn stall_assembler(world: &mut World, index: usize) {
    let duration = world.rng.u64(1000..12_000);
    let now = world.now();
    let machine = &mut world.machines[index];
    if !machine.proxy.as_mut().unwrap().stall_assembler(duration) {
        return;
    }
    world.log_event(|_| format!("the assembler stalls for {duration} ms"));
    world
        .history
        .add_wait(index, WaitKind::Intake, now..=now + duration);
    if duration >= MIN_TAKEOVER_STALL {
        world.machines[index].lease_lost_at = Some(now);
        record_restart(world, index, false, duration.max(MAX_TAKEOVER_TIME), 0);
        world.machines[index].stalled_until = now + duration + MAX_HANDOVER_TIME;
        world.history.add_wait(
            index,
            WaitKind::Intake,
            now..=now + duration + MAX_HANDOVER_TIME,
        );
    }
}

/// All but the smallest backward step go to before the process started.
fn step_wall_clock(world: &mut World, index: usize) {
    let magnitude = [2000, 200_000, 3_600_000, 2 * 86_400_000][world.rng.usize(..4)];
    let offset = if world.rng.bool() {
        magnitude
    } else {
        -magnitude
    };
    set_wall_clock_offset(world, index, offset);
    if world.rng.bool() {
        let delay = world.rng.u64(..30_000);
        world.schedule_action(delay, move |world| set_wall_clock_offset(world, index, 0));
    }
}

fn set_wall_clock_offset(world: &mut World, index: usize, offset: i64) {
    world.log_event(|_| format!("proxy {index} has wall_clock_offset={offset}"));
    world.history.clock_steps.push(ClockStep {
        machine_index: index,
        stepped_at: world.now(),
        offset,
    });
    let machine = &mut world.machines[index];
    machine.wall_clock_offset = offset;
    if let Some(proxy) = &mut machine.proxy {
        proxy.set_wall_clock_offset(offset);
    }
}

/// The machine's assembler has lost its memory, and the next one has the lease within `downtime +
/// election_time`.
fn record_restart(
    world: &mut World,
    index: usize,
    is_clean: bool,
    downtime: u64,
    election_time: u64,
) {
    let now = world.now();
    let scenario = &world.scenario;
    let has_journal = scenario.has_journal && scenario.is_assembler(index);
    let load_time = if has_journal {
        scenario.get_max_load_time()
    } else {
        0
    };
    let resumed_at = now + downtime + election_time + load_time;
    let owned_shards = (0..world.shard_owners.len())
        .filter(|shard_index| world.shard_owners[*shard_index] == index);
    let held_spans = world
        .span_copies
        .iter_copies(index)
        .map(|(span_id, _)| &world.history.spans[&span_id]);
    // A process that has yet to load the journal has only written its claim.
    let last_restart = world
        .history
        .restarts
        .iter()
        .rfind(|restart| restart.machine_index == index);
    let last_segment_at = match last_restart.filter(|restart| now < restart.resumed_at) {
        Some(restart) => restart.last_segment_at,
        None => world.disks[index].last_segment_at,
    };
    // The state that a stalled VM hands over is not in the journal until it has been rewritten.
    let machine = &world.machines[index];
    let is_demoted = index > 0
        && machine
            .proxy
            .as_ref()
            .is_some_and(|proxy| proxy.settings.ingest.is_none());
    let is_rewriting =
        now < machine.stalled_until && !world.disks[index].bucket.objects.contains_key("complete");
    let journal_state = match machine.lease_lost_at {
        _ if !has_journal || is_demoted => JournalState::Absent,
        Some(failure_start_time) if is_rewriting => JournalState::Lagging {
            failure_start_time,
            is_marked: true,
        },
        _ => world.disks[index].get_journal_state(now),
    };
    let mut shard_indexes: BTreeSet<_> = owned_shards
        .chain(held_spans.map(|span| get_shard_index(span.trace_id)))
        .collect();
    if is_demoted && has_journal {
        // The next process is an assembler again, and loads the traces that this one has passed on.
        let outgoing_moves = world
            .history
            .shard_moves
            .iter()
            .filter(|shard_move| shard_move.source_index == index);
        shard_indexes.extend(outgoing_moves.map(|shard_move| shard_move.shard_index));
    }
    let restart = Restart {
        machine_index: index,
        stopped_at: now,
        started_at: now + downtime,
        resumed_at,
        has_saved_cursor: world.disks[index].has_saved_cursor,
        is_clean,
        journal_state,
        last_segment_at,
        written_span_ids: world.span_copies.list_journaled_spans(),
        shard_indexes,
    };
    world
        .history
        .add_wait(index, WaitKind::Intake, now..=resumed_at);
    if index > 0 {
        world.history.add_wait(
            index,
            WaitKind::Push,
            now..=resumed_at + REJOIN_TIME + MAX_MIGRATION_TIME,
        );
    }
    world.log_event(|_| {
        format!(
            "is_clean={is_clean}, and the journal is {:?}",
            restart.journal_state
        )
    });
    world.history.restarts.push(restart);
}

fn list_volatile_spans(world: &World, index: usize) -> Vec<SpanId> {
    let copies = world
        .span_copies
        .iter_copies(index)
        .filter(|(_, durability)| *durability == Durability::Volatile);
    copies.map(|(span_id, _)| span_id).collect()
}

fn destroy_volatile_copies(world: &mut World, index: usize) {
    let span_ids = list_volatile_spans(world, index);
    let limit = if world.scenario.has_journal {
        Limit::FailingJournal
    } else {
        Limit::NoJournal
    };
    world.destroy_copies(index, &span_ids, limit);
}

/// Flips a bit of one object, or deletes a segment that is not the last.
fn damage_journal(world: &mut World, index: usize) {
    let objects = &mut world.disks[index].bucket.objects;
    let Some((name, object)) = world.rng.choice(objects.iter_mut()) else {
        return;
    };
    let name = name.clone();
    let span_ids = world.history.find_span_ids(object);
    if let Some(byte) = world.rng.choice(object) {
        *byte ^= 1;
    }
    if name.starts_with("segment") {
        if world.rng.bool() && objects.keys().last() != Some(&name) {
            objects.remove(&name);
        }
        world.disks[index].damaged_segments.insert(name.clone());
    }
    world.log_event(|_| format!("{name} is damaged, with the spans {span_ids:?}"));
    world.destroy_copies(index, &span_ids, Limit::DamagedJournal);
}

fn request_resend(world: &mut World) {
    let Some(turn_id) = world.rng.choice(world.producers.turn_log.keys()) else {
        return;
    };
    let is_replacement = world.rng.u8(..4) == 0;
    let body = json!({ "session": "session/1", "turn": turn_id, "replace": is_replacement });
    world.history.resends.push(Resend {
        turn_id: turn_id.parse().unwrap(),
        requested_at: world.now(),
        is_replacement,
    });
    let headers = [(":method", "POST"), (":path", "/wholetrace/backfill")];
    world.send_request(
        0,
        &headers,
        body.to_string().into_bytes(),
        move |world, response| {
            world.log_event(|_| {
                format!(
                    "{body} got {}: {}",
                    response.status,
                    String::from_utf8_lossy(&response.body)
                )
            });
            assert!(
                response.status != 409 || !is_replacement,
                "a re-send with replace=true got 409"
            );
        },
    );
}
