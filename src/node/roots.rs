//! A VM's root contexts and their tick rates. Each tick wakes the thread, so an idle proxy ticks
//! once a second.

use std::rc::Rc;

use super::host::{Host, RootId};
use crate::config::Settings;
use crate::sharing::lease::RootConfig;
use crate::time::{Instant, Interval, Millis};

/// The number of maintenance rounds that a VM stays at [`TickRate::Active`] after any activity.
const ACTIVE_ROUND_COUNT: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TickRate {
    /// Processes a backlog in short steps, yielding the thread between them.
    Backlog = 1,
    Active = 100,
    Idle = 1000,
}

impl TickRate {
    pub const fn to_period(self) -> Millis {
        self as Millis
    }

    /// Whether `timeout` comes before the next tick at the idle rate.
    pub fn is_due_before_idle_tick(timeout: Option<Instant>, now: Instant) -> bool {
        timeout.is_some_and(|due_at| due_at < now + Self::Idle.to_period())
    }
}

struct Root {
    config: RootConfig,
    settings: Rc<Settings>,
    tick_rate: TickRate,
}

#[derive(Default)]
pub struct Roots {
    /// Oldest first.
    roots: Vec<Root>,
    /// The root with the lease's current settings, if this VM has one.
    pub current_root_id: Option<RootId>,
    remaining_active_rounds: u8,
    maintenance_timer: Interval,
}

impl Roots {
    pub fn add_root(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        settings: Rc<Settings>,
        now: Instant,
    ) {
        let config = RootConfig {
            id: root_id,
            settings_fingerprint: settings.fingerprint,
            created_at: now.0,
            latest_connection: (0, 0),
        };
        self.roots.push(Root {
            config,
            settings,
            tick_rate: TickRate::Active,
        });
        self.current_root_id = None;
        self.remaining_active_rounds = ACTIVE_ROUND_COUNT;
        host.set_tick_period(root_id, TickRate::Active.to_period());
    }

    pub fn remove_root(&mut self, root_id: RootId) -> Option<Rc<Settings>> {
        self.roots
            .extract_if(.., |root| root.config.id == root_id)
            .next()
            .map(|root| root.settings)
    }

    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    pub fn get_settings(&self, root_id: RootId) -> Option<&Rc<Settings>> {
        self.roots
            .iter()
            .rfind(|root| root.config.id == root_id)
            .map(|root| &root.settings)
    }

    pub fn has_any_ingest(&self) -> bool {
        self.roots.iter().any(|root| root.settings.ingest.is_some())
    }

    pub fn list_configs(&self) -> Vec<RootConfig> {
        self.roots.iter().map(|root| root.config).collect()
    }

    /// The root that runs the VM's periodic work: `current_root_id`, or else the newest.
    pub fn find_active_root_id(&self) -> Option<RootId> {
        self.find_active_root().map(|root| root.config.id)
    }

    fn find_active_root(&self) -> Option<&Root> {
        self.roots
            .iter()
            .find(|root| Some(root.config.id) == self.current_root_id)
            .or(self.roots.last())
    }

    /// A new connection to the receive port identifies the root whose listener is active.
    pub fn record_connection(&mut self, root_id: RootId, connection_id: u64, now: Instant) {
        if let Some(root) = self.roots.iter_mut().find(|root| {
            root.config.id == root_id && connection_id > root.config.latest_connection.0
        }) {
            root.config.latest_connection = (connection_id, now.0);
        }
    }

    pub fn set_tick_rate(&mut self, host: &impl Host, root_id: RootId, tick_rate: TickRate) {
        if let Some(root) = self
            .roots
            .iter_mut()
            .find(|root| root.config.id == root_id && root.tick_rate != tick_rate)
        {
            root.tick_rate = tick_rate;
            host.set_tick_period(root_id, tick_rate.to_period());
        }
    }

    /// Raises the active root to at least [`TickRate::Active`] for `ACTIVE_ROUND_COUNT`.
    pub fn wake_active_root(&mut self, host: &impl Host) {
        self.remaining_active_rounds = ACTIVE_ROUND_COUNT;
        if let Some(root) = self
            .find_active_root()
            .filter(|root| root.tick_rate == TickRate::Idle)
        {
            self.set_tick_rate(host, root.config.id, TickRate::Active);
        }
    }

    /// Returns whether maintenance is due, and if so starts a round. Rounds are at least half of
    /// the active tick period apart, even at [`TickRate::Backlog`].
    pub fn start_maintenance(&mut self, now: Instant) -> bool {
        let is_due = self
            .maintenance_timer
            .poll_tick(TickRate::Active.to_period() / 2, now);
        if is_due {
            self.remaining_active_rounds = self.remaining_active_rounds.saturating_sub(1);
        }
        is_due
    }

    pub fn end_tick(
        &mut self,
        host: &impl Host,
        root_id: RootId,
        has_backlog: bool,
        is_busy: bool,
    ) {
        if has_backlog || is_busy {
            self.remaining_active_rounds = ACTIVE_ROUND_COUNT;
        }
        let tick_rate = match (has_backlog, self.remaining_active_rounds) {
            (true, _) => TickRate::Backlog,
            (false, 0) => TickRate::Idle,
            (false, _) => TickRate::Active,
        };
        self.set_tick_rate(host, root_id, tick_rate);
    }
}
