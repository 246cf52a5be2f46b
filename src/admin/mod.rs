//! The operator endpoints: the status, search, the gauges and `wholetrace check`. It only reads the
//! store.

pub mod check;
pub mod export_monitor;
pub mod inspect;
pub mod report;
pub mod search;
pub mod status;
