//! Leader election for one VM: acquires the lease, and hands the assembler's state over when its
//! settings are outdated.

use std::rc::Rc;

use super::driver::AssemblerDriver;
use super::host::{Host, Metric, RootId};
use super::roots::Roots;
use super::shared::{LastTakeover, RegistryHandle, SharedValue};
use crate::budget::Budget;
use crate::config::Settings;
use crate::metrics::Counter;
use crate::sharing::lease::{Election, Lease, LeaseRole};
use crate::sharing::ledger::Ledger;
use crate::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
enum AssemblerRole {
    /// The VM has no assembler state, or must hand it over.
    None,
    Assembling,
    /// The VM must hand over, but the process lacks the memory for another copy of the state.
    AwaitingHandoverMemory,
}

pub struct Leadership {
    vm_id: u64,
    pub election: Election,
    assembler_role: AssemblerRole,
    /// Present while the assembler is running, handing over, or awaiting its last responses.
    pub driver: Option<AssemblerDriver>,
    rng: fastrand::Rng,
}

impl Leadership {
    pub fn new(vm_id: u64, seed: u64) -> Self {
        Self {
            vm_id,
            election: Election::new(vm_id),
            assembler_role: AssemblerRole::None,
            driver: None,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn get_running_driver(&mut self) -> Option<&mut AssemblerDriver> {
        self.driver.as_mut().filter(|driver| {
            self.assembler_role != AssemblerRole::None && !driver.is_handing_over()
        })
    }

    /// The next deadline, in addition to the idle tick.
    pub fn poll_timeout(&self) -> Option<Instant> {
        match (&self.driver, self.assembler_role) {
            (Some(driver), AssemblerRole::AwaitingHandoverMemory) => {
                driver.assembler.poll_timeout()
            }
            _ if self.election.is_in_transition => Some(Instant::ZERO),
            (Some(driver), AssemblerRole::Assembling) => driver.assembler.poll_timeout(),
            (driver, _) => driver.as_ref().map(|_| Instant::ZERO),
        }
    }

    /// Runs one election round, and creates the driver if this VM holds the lease.
    pub fn run_election(
        &mut self,
        host: &impl Host,
        roots: &mut Roots,
        settings: &Rc<Settings>,
        registry: &RegistryHandle,
        now: Instant,
    ) {
        self.election.has_journal = settings.journal.is_some();
        let (lease_role, election) = Lease::update_value(host, |lease| {
            let mut election = self.election.clone();
            (
                election.run_round(lease, &roots.list_configs(), now),
                election,
            )
        });
        self.election = election;
        roots.current_root_id = self.election.current_root_id;
        self.assembler_role = match lease_role {
            LeaseRole::Holder | LeaseRole::TookOver => AssemblerRole::Assembling,
            LeaseRole::Outdated if !has_handover_memory(host, registry, settings, now) => {
                if self.assembler_role != AssemblerRole::AwaitingHandoverMemory {
                    log::warn!(
                        "wholetrace: the handover to the new module is deferred, because earlier \
                         modules would hold more than 1.5 times assemble.memory. The new settings \
                         apply to the held traces once the listeners of those modules have drained"
                    );
                }
                AssemblerRole::AwaitingHandoverMemory
            }
            LeaseRole::Outdated | LeaseRole::Follower => AssemblerRole::None,
        };
        if lease_role == LeaseRole::TookOver {
            log::error!(
                "wholetrace: the assembler's VM stopped renewing its lease, and its in-memory \
                 traces are lost. Another VM has taken over. Report the trap that is logged above"
            );
            host.report_metric(Metric::Counter(Counter::Takeovers), 1);
            Ledger::update_value(host, |ledger| ledger.reset_after_takeover(now));
            LastTakeover::update_value(host, |takeover| takeover.detected_at = now.0);
        }
        if self.driver.is_none() && lease_role != LeaseRole::Follower {
            self.driver = Some(AssemblerDriver::new(
                host,
                settings.clone(),
                self.rng.u64(..),
            ));
        }
    }

    /// Runs one step of the assembler or its handover. Returns whether more work is ready.
    pub fn run_tick(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        settings: &Rc<Settings>,
        now: Instant,
    ) -> bool {
        if let Some(driver) = self.get_running_driver() {
            return driver.run_tick(host, root_id, settings, now);
        }
        let Some(driver) = &mut self.driver else {
            return false;
        };
        if !driver.advance_handover(host, now) {
            return driver.is_handing_over();
        }
        self.resign_leadership(host, now);
        true
    }

    /// Hands over all remaining state synchronously, and releases the lease.
    pub fn resign_leadership(&mut self, host: &impl Host, now: Instant) {
        if let Some(driver) = self.driver.take() {
            driver.finish_handover(host, now);
            self.assembler_role = AssemblerRole::None;
            Lease::update_value(host, |lease| lease.release_lease(self.vm_id));
        }
    }
}

/// Whether the memory of former assemblers, plus this one's, fits the budget's limit for retired
/// VMs. A former assembler's VM retains its memory until its listeners have drained.
fn has_handover_memory(
    host: &impl Host,
    registry: &RegistryHandle,
    settings: &Settings,
    now: Instant,
) -> bool {
    let retired_bytes: u64 = registry
        .read_other_usages(host, now)
        .iter()
        .map(|other_usage| other_usage.assembler_bytes)
        .sum();
    retired_bytes == 0
        || retired_bytes + registry.usage().assembler_bytes
            <= Budget::from_settings(settings).get_retired_limit() as u64
}
