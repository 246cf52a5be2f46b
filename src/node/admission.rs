//! One VM's reservation in the ledger, which it makes before it reads a body or acknowledges an
//! export.

use super::host::Host;
use super::shared::SharedValue;
use crate::budget::Budget;
use crate::config::Settings;
use crate::sharing::ledger::{Ledger, Refusal};
use crate::sharing::message::Message;
use crate::time::Instant;

/// Extra bytes reserved in advance, so that not every chunk updates the ledger.
const RESERVATION_STEP_BYTES: usize = 64 << 10;

pub struct Admission {
    vm_id: u64,
    /// Bytes used by this VM's requests.
    used_bytes: usize,
    /// Bytes reserved in the ledger. At least `used_bytes`.
    reserved_bytes: usize,
}

impl Admission {
    pub fn new(vm_id: u64) -> Self {
        Self {
            vm_id,
            used_bytes: 0,
            reserved_bytes: 0,
        }
    }

    /// A reservation is renewed or released at the next tick.
    pub fn poll_timeout(&self) -> Option<Instant> {
        (self.reserved_bytes > 0).then_some(Instant::ZERO)
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn reserve_bytes(
        &mut self,
        host: &impl Host,
        byte_count: usize,
        settings: &Settings,
        now: Instant,
    ) -> Result<(), Refusal> {
        let used_bytes = self.used_bytes.saturating_add(byte_count);
        if used_bytes > self.reserved_bytes {
            let budget = Budget::from_settings(settings);
            let target_bytes = used_bytes
                .saturating_add(RESERVATION_STEP_BYTES.min(budget.span_bytes / 64))
                .min(budget.span_bytes)
                .max(used_bytes);
            Ledger::update_value(host, |ledger| {
                ledger.set_reservation(self.vm_id, target_bytes, budget, now)
            })?;
            self.reserved_bytes = target_bytes;
        }
        self.used_bytes = used_bytes;
        Ok(())
    }

    pub fn release_bytes(&mut self, byte_count: usize) {
        self.used_bytes -= byte_count;
    }

    /// Atomically shrinks the reservation to `used_bytes`, and charges `message.cost` to the queue.
    pub fn admit_message(
        &mut self,
        host: &impl Host,
        message: &Message,
        settings: &Settings,
        now: Instant,
    ) -> Result<(), Refusal> {
        let budget = Budget::from_settings(settings);
        self.reserved_bytes = self.used_bytes;
        Ledger::update_value(host, |ledger| {
            _ = ledger.set_reservation(self.vm_id, self.used_bytes, budget, now);
            // An exporter retries against the next process. Nothing retries an edge span, so those
            // are admitted.
            if ledger.is_stopping(now) && !message.has_only_edge_spans() {
                return Err(Refusal::Stopping);
            }
            ledger.admit_message(message.cost_bytes, budget, now)
        })
    }

    /// Shrinks the reservation to `used_bytes`, and extends its expiry.
    pub fn renew_reservation(&mut self, host: &impl Host, settings: &Settings, now: Instant) {
        if self.reserved_bytes > 0 {
            self.reserved_bytes = self.used_bytes;
            _ = Ledger::update_value(host, |ledger| {
                ledger.set_reservation(
                    self.vm_id,
                    self.used_bytes,
                    Budget::from_settings(settings),
                    now,
                )
            });
        }
    }
}
