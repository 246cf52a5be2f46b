//! Election of the assembler VM across config pushes, upgrades, rollbacks and crashes.

use wholetrace::sharing::lease::{Election, Lease, LeaseRole, RootConfig};
use wholetrace::time::Instant;

struct Vm {
    election: Election,
    roots: Vec<RootConfig>,
    role: LeaseRole,
    has_taken_over: bool,
}

#[derive(Default)]
struct Process {
    lease: Lease,
    vms: Vec<Vm>,
    now: u64,
}

impl Process {
    /// Starts a VM for the main thread and for two workers. The first worker has served a request.
    fn load_module(&mut self, fingerprint: u64) {
        for thread in 0..3 {
            let mut election = Election::new(self.vms.len() as u64 + 1);
            election.has_served_request = thread == 1;
            self.vms.push(Vm {
                election,
                roots: Vec::new(),
                role: LeaseRole::Follower,
                has_taken_over: false,
            });
        }
        self.push_config(fingerprint);
    }

    fn start_with_module() -> Self {
        let mut process = Self {
            now: 1_000_000,
            ..Self::default()
        };
        process.load_module(1);
        process.advance_time(5);
        process
    }

    fn push_config(&mut self, fingerprint: u64) {
        for vm in self.vms.iter_mut().rev().take(3) {
            vm.roots.push(RootConfig {
                id: fingerprint as u32,
                settings_fingerprint: fingerprint,
                created_at: self.now,
                latest_connection: (0, 0),
            });
        }
    }

    fn advance_time(&mut self, seconds: u64) {
        for _ in 0..seconds * 10 {
            self.now += 100;
            for (id, vm) in (1..)
                .zip(&mut self.vms)
                .filter(|(_, vm)| !vm.roots.is_empty())
            {
                vm.role = vm
                    .election
                    .run_round(&mut self.lease, &vm.roots, Instant(self.now));
                vm.has_taken_over |= vm.role == LeaseRole::TookOver;
                if vm.role == LeaseRole::Outdated {
                    self.lease.release_lease(id);
                }
            }
        }
    }

    /// Returns the index of the VM that holds the lease, and the root context that it follows.
    fn get_lease_holder(&self) -> (usize, u32) {
        let lease_holders: Vec<_> = (0..)
            .zip(&self.vms)
            .filter(|(_, vm)| vm.role == LeaseRole::Holder)
            .collect();
        assert_eq!(lease_holders.len(), 1);
        (
            lease_holders[0].0,
            lease_holders[0].1.election.current_root_id.unwrap(),
        )
    }
}

#[test]
fn worker_keeps_lease_across_config_push() {
    let mut process = Process::start_with_module();
    assert_eq!(process.get_lease_holder(), (1, 1));
    process.push_config(2);
    process.advance_time(5);
    assert_eq!(process.get_lease_holder(), (1, 2));
}

#[test]
fn new_module_takes_lease_from_old() {
    let mut process = Process::start_with_module();
    process.load_module(1);
    process.advance_time(2);
    assert_eq!(process.get_lease_holder().0, 4);
    assert!(process.vms.iter().all(|vm| !vm.has_taken_over));
}

#[test]
fn rollback_is_detected_by_connection_or_drain() {
    for has_new_connection in [true, false] {
        let mut process = Process::start_with_module();
        process.push_config(2);
        process.advance_time(5);
        if has_new_connection {
            process.vms[2].roots[0].latest_connection = (9, process.now);
        } else {
            process.vms.iter_mut().for_each(|vm| vm.roots.truncate(1));
        }
        process.advance_time(5);
        assert_eq!(process.get_lease_holder().1, 1);
    }
}

#[test]
fn lease_expires_on_crash_but_not_suspend() {
    let mut process = Process::start_with_module();
    process.now += 3_600_000;
    process.advance_time(1);
    assert_eq!(process.get_lease_holder(), (1, 1));
    process.vms[1].roots.clear();
    process.vms[1].role = LeaseRole::Follower;
    process.vms[2].election.has_served_request = true;
    process.advance_time(6);
    assert_eq!(
        (process.get_lease_holder(), process.vms[2].has_taken_over),
        ((2, 1), true)
    );
}
