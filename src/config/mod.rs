//! The plugin's configuration: its types, and the checks that turn it into [`Settings`].

mod attribute_selector;
mod error;
mod generic_secret;
mod pattern;
mod sections;
mod settings;
mod sources;
mod values;

pub use attribute_selector::AttributeSelector;
pub use error::ConfigError;
pub use generic_secret::CONFIG_ENTRY;
pub use pattern::Pattern;
pub use sections::{
    Assemble, Assemblers, Compression, Config, Content, Ingest, Journal, Personal, Propagate,
    Receive, Redact, Runtime, Sample, TagSource, TagValues, WriteMode,
};
pub use settings::Settings;
pub use sources::{SOURCES_VARIABLE, Sources};
pub use values::{Duration, Size, Url};

#[cfg(test)]
mod reference;
