//! State shared by the VMs of one Envoy process: the memory ledger, the assembler's lease, the VM
//! registry, and messages.
//!
//! Two module versions run concurrently during an upgrade. Each rewrites the shared values and
//! drops unknown fields. So those values never gain a field: new data gets a new key.

pub mod lease;
pub mod ledger;
pub mod message;
pub mod rejection;
pub mod vm_registry;
pub mod wrong_paths;
