//! The clocks of one VM.

use super::host::Host;
use super::shared::{ClockOrigin, SharedValue};
use crate::time::{Instant, NANOS_PER_MILLI, Timestamp};

/// Reads [`Instant`]s that all VMs of the process agree on.
#[derive(Clone, Copy)]
pub struct MonotonicClock {
    /// Added to the host's monotonic clock. The first VM sets it, so that an `Instant` starts at
    /// the wall clock's value. Version 0.2.0 writes wall-clock times to the shared values, and runs
    /// beside this module in an upgrade.
    offset_millis: u64,
}

impl MonotonicClock {
    pub fn new(host: &impl Host) -> Self {
        let initial_offset = read_wall_clock(host)
            .0
            .wrapping_sub(host.read_monotonic_millis());
        Self {
            offset_millis: ClockOrigin::update_value(host, |origin| {
                *origin.offset_millis.get_or_insert(initial_offset)
            }),
        }
    }

    pub fn read_instant(self, host: &impl Host) -> Instant {
        Instant(
            host.read_monotonic_millis()
                .wrapping_add(self.offset_millis),
        )
    }
}

pub fn read_wall_clock(host: &impl Host) -> Timestamp {
    Timestamp(host.read_wall_clock_nanos() / NANOS_PER_MILLI)
}
