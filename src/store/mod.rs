//! The held traces: their spans, when each is pushed, and under which trace id.
//!
//! [`TraceStore`] reports each change as a [`StoreEvent`], and knows nothing of the journal, the
//! network or metrics.

pub mod duplicates;
pub mod events;
pub mod evicted_ids;
pub mod eviction;
pub mod history;
pub mod span_times;

pub mod id_selection;
pub mod intake;
pub mod origins;
pub mod plan;
pub mod provenance;
pub mod push;
mod push_writer;
mod pushing;
mod reading;
pub mod schedule;
pub mod sessions;
pub mod spans;
pub mod stage;
mod stale_spans;
mod tag_expiry;
mod timers;
pub mod timing;
pub mod tombstones;
pub mod trace;
mod trace_store;
mod transfer;
pub mod turn;
pub mod turn_interaction;
pub mod turns;
pub mod watermarks;

pub use events::{DirtyLevel, StoreEvent, StoreKey};
pub use id_selection::ContinuationCause;
pub use plan::{PlanOptions, PushBounds};
pub use push::{PushOutcome, PushReason, PushResult};
pub use pushing::PushStart;
pub use reading::TurnName;
pub use trace_store::TraceStore;
pub use turn::TurnDeliveryStatus;
