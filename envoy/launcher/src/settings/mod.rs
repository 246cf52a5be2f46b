//! The user's settings: the environment variables, the files, and the module configuration built
//! from both.

mod address;
mod bucket;
mod environment;
mod files;
pub mod module;
mod names;
mod overlay;
mod plugin;
mod role;
mod sources;
mod variables;

pub use address::Url;
pub use bucket::Bucket;
pub use environment::read_secret;
pub use files::{EMPTY_FILE_ERROR, ParsedFiles, WatchedFile, removes_settings};
pub use plugin::{JournalLocation, PluginConfig};
pub use role::Role;
pub use variables::{KEY_VARIABLES, Variables, read_otlp_address, to_local_address};
