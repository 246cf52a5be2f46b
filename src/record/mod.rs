//! The store's entries as bytes: one record type for the journal, a handover and a migration.

mod apply;
mod backfill_state;
mod builder;
mod load;
mod redact;
mod save;
mod validation;
mod wire;

pub use apply::apply_record;
pub use backfill_state::{BackfillState, FeedPosition};
pub use builder::{Chunk, RecordBuilder, TraceDelta, build_chunk, estimate_entry_bytes};
pub use redact::redact_snapshot;
pub use validation::{
    SnapshotError, clear_invalid_spans, count_undelivered_spans, decode_snapshot, estimate_cost,
    estimate_decoding_memory,
};
pub use wire::{CompletedShard, Record, Snapshot};
