//! The one assembler of a process. It owns the store, and drives the journal, delivery, backfill
//! and shard migration.
//!
//! It does no I/O. Input goes in through the `handle_*` methods, and output comes from the `poll_*`
//! methods:
//!
//! - [`Assembler::handle_message`], [`Assembler::handle_response`] and
//!   [`Assembler::handle_handover`] take input.
//! - [`Assembler::handle_timeout`] does what is due. Call it by [`Assembler::poll_timeout`], and at
//!   least once a second.
//! - [`Assembler::poll_call`] and [`Assembler::poll_reply`] return output. Call them after any of
//!   the above.

mod barrier;
mod calls;
mod flush;
mod handover;
mod messages;
mod pushes;
mod queries;
mod reads;
mod restore;
mod state;
mod store_events;
mod timers;

pub use state::{Assembler, CallId};
