//! Sharding across replicas. Envoy hashes a call's `:authority`, so a call that names a shard there
//! reaches the shard's owner. This module has no list of replicas.

mod calls;
mod edges;
mod migration;
mod relay;
mod shard_table;

pub use calls::*;
pub use edges::{DroppedBatch, EdgeRelays};
pub use migration::ShardMigration;
pub use relay::{Relay, RelayProgress};
pub use shard_table::{ShardTable, TurnResponsibility};
