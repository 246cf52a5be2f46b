//! Shared accounting of the memory budget. Workers charge it before they acknowledge an export.

use crate::budget::Budget;
use crate::config::Size;
use crate::time::{Instant, MINUTE, Millis, SECOND};

/// Expires the reservation of a VM that has trapped, and so no longer renews it.
const RESERVATION_TTL: Millis = 30 * SECOND;
/// The time for which `retry_bytes` stay free for the retry of a refused export.
const RETRY_RESERVATION_TTL: Millis = 10 * SECOND;
/// Admission resumes if Envoy is still running this long after a final flush.
const STOPPING_TIMEOUT: Millis = 2 * MINUTE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    MemoryFull,
    OverBudget,
    Stopping,
    /// Decoding the body exceeds this worker's working memory allowance. Another worker may accept
    /// it.
    NoWorkingMemory {
        required_bytes: usize,
    },
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Ledger {
    /// A random id that distinguishes this process from other replicas.
    #[prost(fixed64, tag = "1")]
    pub instance_id: u64,
    #[prost(uint64, tag = "2")]
    started_at: u64,
    #[prost(uint64, tag = "3")]
    last_refusal_at: u64,
    /// Bytes that the assembler holds and cannot evict.
    #[prost(uint64, tag = "4")]
    unevictable_bytes: u64,
    #[prost(uint64, tag = "5")]
    queued_bytes: u64,
    #[prost(message, repeated, tag = "6")]
    reservations: Vec<Reservation>,
    #[prost(uint64, tag = "7")]
    retry_bytes: u64,
    #[prost(uint64, tag = "8")]
    stopping_deadline: u64,
    #[prost(bool, tag = "9")]
    pub has_admitted_message: bool,
}

/// One VM's reservation for the request bodies that it is reading.
#[derive(Clone, PartialEq, prost::Message)]
struct Reservation {
    #[prost(fixed64, tag = "1")]
    vm_id: u64,
    #[prost(uint64, tag = "2")]
    reserved_bytes: u64,
    #[prost(uint64, tag = "3")]
    expires_at: u64,
}

impl Ledger {
    /// The start time of this process, or of the last takeover.
    pub fn started_at(&self) -> Instant {
        Instant(self.started_at)
    }

    pub fn last_refusal_at(&self) -> Instant {
        Instant(self.last_refusal_at)
    }

    /// Call for each configured root. `started_at` is the last such call before the first
    /// admission.
    pub fn register_vm(&mut self, random_id: u64, now: Instant) {
        if self.instance_id == 0 {
            self.instance_id = random_id | 1;
        }
        if !self.has_admitted_message {
            self.started_at = now.0;
        }
    }

    /// Sets the reservation of `vm_id` to `requested_bytes`. Only an increase can be refused.
    pub fn set_reservation(
        &mut self,
        vm_id: u64,
        requested_bytes: usize,
        budget: Budget,
        now: Instant,
    ) -> Result<(), Refusal> {
        let previous_bytes = self
            .reservations
            .iter()
            .find(|reservation| reservation.vm_id == vm_id && reservation.expires_at > now.0)
            .map_or(0, |reservation| reservation.reserved_bytes as usize);
        if requested_bytes > previous_bytes
            && self
                .sum_committed_bytes(now)
                .saturating_add(requested_bytes - previous_bytes)
                > budget.span_bytes
        {
            self.retry_bytes = self
                .get_retry_bytes(now)
                .max(requested_bytes.saturating_mul(2).min(budget.span_bytes))
                as u64;
            self.record_refusal(now);
            return Err(Refusal::MemoryFull);
        }
        self.reservations
            .retain(|reservation| reservation.vm_id != vm_id && reservation.expires_at > now.0);
        if requested_bytes > 0 {
            self.reservations.push(Reservation {
                vm_id,
                reserved_bytes: requested_bytes as u64,
                expires_at: (now + RESERVATION_TTL).0,
            });
        }
        Ok(())
    }

    /// Charges a message's whole `cost_bytes` to the queue, or refuses it.
    pub fn admit_message(
        &mut self,
        cost_bytes: usize,
        budget: Budget,
        now: Instant,
    ) -> Result<(), Refusal> {
        if cost_bytes > budget.span_bytes {
            return Err(Refusal::OverBudget);
        }
        if self.sum_committed_bytes(now).saturating_add(cost_bytes) > budget.span_bytes {
            self.retry_bytes = self.get_retry_bytes(now).max(cost_bytes) as u64;
            return Err(Refusal::MemoryFull);
        }
        if cost_bytes as u64 >= self.retry_bytes / 2 {
            self.retry_bytes = 0;
        }
        self.queued_bytes += cost_bytes as u64;
        self.has_admitted_message = true;
        Ok(())
    }

    /// The Runtime may drop a refused batch, so every turn running now may lack spans.
    pub fn record_refusal(&mut self, now: Instant) {
        self.last_refusal_at = (now + 1).0;
    }

    /// An export may have been lost at any time before this.
    pub fn compute_export_gap_end(&self) -> Instant {
        Instant(self.started_at.max(self.last_refusal_at))
    }

    pub fn stop_admission(&mut self, now: Instant) {
        self.stopping_deadline = (now + STOPPING_TIMEOUT).0;
    }

    pub fn is_stopping(&self, now: Instant) -> bool {
        now < Instant(self.stopping_deadline)
    }

    /// Records that the assembler has dequeued `dequeued_bytes`, and now holds `unevictable_bytes`.
    pub fn on_dequeued(&mut self, dequeued_bytes: usize, unevictable_bytes: usize) {
        self.queued_bytes = self.queued_bytes.saturating_sub(dequeued_bytes as u64);
        self.unevictable_bytes = unevictable_bytes as u64;
    }

    /// Resets the accounting after a takeover: the failed assembler's held and dequeued spans are
    /// lost.
    pub fn reset_after_takeover(&mut self, now: Instant) {
        self.started_at = now.0;
        self.unevictable_bytes = 0;
        self.queued_bytes = 0;
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes as usize
    }

    /// Bytes reserved for request bodies, plus queued bytes.
    pub fn sum_in_transit_bytes(&self, now: Instant) -> usize {
        let reservations = self
            .reservations
            .iter()
            .filter(|reservation| reservation.expires_at > now.0);
        Size(
            reservations.fold(self.queued_bytes, |total_bytes, reservation| {
                total_bytes.saturating_add(reservation.reserved_bytes)
            }),
        )
        .to_usize()
    }

    /// Bytes to keep free for the retry of a refused export.
    pub fn get_retry_bytes(&self, now: Instant) -> usize {
        if now < Instant(self.last_refusal_at + RETRY_RESERVATION_TTL) {
            self.retry_bytes as usize
        } else {
            0
        }
    }

    /// Bytes that evicting traces cannot free.
    pub fn sum_committed_bytes(&self, now: Instant) -> usize {
        Size(self.unevictable_bytes)
            .to_usize()
            .saturating_add(self.sum_in_transit_bytes(now))
    }
}
