//! The sections of the configuration. The schema and the reference page are generated from these
//! types.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::attribute_selector::AttributeSelector;
use super::pattern::Pattern;
use super::values::{Duration, Size, Url};
use crate::otlp::Encoding;
use crate::time::{MINUTE, SECOND};

macro_rules! sections {
    ($($section:item)*) => {
        $(
            #[derive(Clone, Debug, Deserialize, Serialize)]
            #[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
            #[serde(deny_unknown_fields, rename_all = "snake_case")]
            $section
        )*
    };
}

sections! {
    /// The configuration of the wholetrace filter. At least one of `ingest` and `assemblers` is required.
    #[serde(expecting = "an object")]
    pub struct Config {
        /// Glassray's OTLP endpoint. With this section, the proxy is an assembler: it holds traces and pushes them.
        pub ingest: Option<Ingest>,
        /// The receive port, which takes [exports](exporting.md) and the `/wholetrace/` requests.
        #[serde(default)]
        pub receive: Receive,
        /// [Trace context and tags](trace-context.md), on the Runtime's command, AG-UI and A2A routes.
        #[serde(default)]
        pub propagate: Propagate,
        /// [When the assembler pushes a trace](delivery.md), and how much [memory](memory.md) it may use.
        #[serde(default)]
        pub assemble: Assemble,
        /// What wholetrace removes before it sends spans to Glassray. See [privacy](privacy.md).
        #[serde(default)]
        pub redact: Redact,
        /// [Which traces are sent](delivery.md#sampling). A trace is sent whole or not at all, and a failed one always.
        #[serde(default)]
        pub sample: Sample,
        /// The Runtime's API. This section turns [backfill](backfill.md) on.
        pub runtime: Option<Runtime>,
        /// [The assemblers](replicas.md). With this section, the proxy forwards each span to the owner of its trace.
        pub assemblers: Option<Assemblers>,
        /// The HTTP object store, such as a bucket, that keeps [the journal](journal.md).
        pub journal: Option<Journal>,
    }

    #[serde(expecting = "an object")]
    pub struct Ingest {
        /// The Envoy cluster that reaches the ingest. It decides the address and TLS.
        pub cluster: String,
        /// The `Host` and the path of each request. With no path, it is `/api/public/otel/v1/traces`.
        pub url: Url,
        /// The name of the environment variable that holds the ingest key.
        pub api_key_env: String,
        /// The encoding of requests. Glassray Coach takes only JSON.
        #[serde(default)]
        pub encoding: Encoding,
        /// The compression of requests.
        #[serde(default)]
        pub compression: Compression,
        /// What the ingest does with a second push of a trace id. `"replace"` is safe under [both kinds of ingest](delivery.md#two-kinds-of-ingest).
        #[serde(default)]
        pub write_mode: WriteMode,
        /// The maximum number of traces in one request.
        #[serde(default = "get_default_traces_per_request")]
        #[cfg_attr(test, schemars(range(min = 1)))]
        pub traces_per_request: u32,
        /// Send no trace that lacks a span with `gen_ai.*` attributes, such as that of a health probe.
        #[serde(default)]
        pub only_agent_traces: bool,
    }

    #[derive(Copy, Default, PartialEq, Eq)]
    pub enum WriteMode {
        #[default]
        Replace,
        Merge,
    }

    #[derive(Copy, Default, PartialEq, Eq)]
    pub enum Compression {
        #[default]
        Gzip,
        None,
    }

    #[serde(default, expecting = "an object")]
    pub struct Receive {
        /// The port of your OTLP listener. wholetrace answers requests to it, and does not pass them on.
        #[cfg_attr(test, schemars(range(min = 1)))]
        pub port: u16,
        /// The maximum size of an export or read-back, both compressed and decompressed. From 1 KiB to 128 MiB.
        pub max_body: Size,
        /// The name of an environment variable with the bearer token that exports and `/wholetrace/` need.
        pub token_env: Option<String>,
    }

    #[serde(default, expecting = "an object")]
    pub struct Propagate {
        /// Continue the caller's trace. If false, start a new trace that links to the caller's.
        pub trust_caller: bool,
        /// Attributes for the trace's root, by name: `{"header": "x-customer"}`, `{"property": ["a", "b"]}` or `{"value": "text"}`.
        pub tags: BTreeMap<String, TagSource>,
    }

    pub enum TagSource {
        /// A request header. It is only as trustworthy as its sender.
        Header(String),
        /// The path of an Envoy property, such as a verified JWT claim.
        Property(Vec<String>),
        /// A constant.
        Value(String),
    }

    #[serde(default, expecting = "an object")]
    pub struct Assemble {
        /// How long a complete trace must get no new span before it is pushed. Keep it above your SDKs' batch delay.
        pub settle: Duration,
        /// How long an unfinished trace must get no new span before it is pushed incomplete.
        pub idle: Duration,
        /// How long a delivered trace is held before its release, so that a late span can be pushed with the rest.
        pub retain: Duration,
        /// The memory budget for all buffered data. At least 1 MiB. A value over 768 MiB counts as 768 MiB, since a VM has only 1 GiB.
        pub memory: Size,
    }

    #[serde(default, expecting = "an object")]
    pub struct Redact {
        /// Replace values under credential keys, and well-known credentials in any text.
        pub secrets: bool,
        /// The kinds of personal data to replace: `"email"`, `"card"`.
        pub personal: Vec<Personal>,
        /// Regular expressions whose matches are replaced.
        pub patterns: Vec<Pattern>,
        /// Whether to send what people, models and tools wrote. `"hide"` sends only [allowed text](privacy.md#hiding-content).
        pub content: Content,
        /// Hide content by tag, as in `{"glassray.customer": ["acme"]}`, in any letter case. A trace that lacks the tag is hidden too.
        pub hide_content_for: TagValues,
        /// Further attributes to send while content is hidden: keys such as `"order.state"`, or prefixes such as `"order.*"`.
        pub allow_attributes: Vec<AttributeSelector>,
    }

    #[derive(Copy, PartialEq, Eq)]
    pub enum Personal {
        Email,
        Card,
    }

    #[derive(Copy, PartialEq, Eq)]
    pub enum Content {
        Keep,
        Hide,
    }

    #[serde(default, expecting = "an object")]
    pub struct Sample {
        /// The fraction of traces to send, from 0 to 1, selected by trace id.
        #[cfg_attr(test, schemars(range(min = 0, max = 1)))]
        pub rate: f64,
        /// Also send every trace that lasts longer than this.
        pub keep_slower_than: Option<Duration>,
        /// Also send every trace that costs more than this many dollars.
        #[cfg_attr(test, schemars(range(min = 0)))]
        pub keep_costlier_than: Option<f64>,
    }

    #[serde(expecting = "an object")]
    pub struct Runtime {
        /// The Envoy cluster that reaches the Runtime.
        pub cluster: String,
        /// The `Host` of each request, which must be one that the Runtime lists, and any path prefix. It has no query.
        pub url: Url,
        /// The name of the environment variable that holds an application key.
        pub api_key_env: String,
        /// Follow the Runtime's feed, and deliver the turns whose exports never arrived.
        #[serde(default = "get_default_follow")]
        pub follow: bool,
    }

    #[serde(expecting = "an object")]
    pub struct Assemblers {
        /// A Maglev or ring-hash cluster of the assemblers' receive ports.
        pub cluster: String,
    }

    #[serde(expecting = "an object")]
    pub struct Journal {
        /// The Envoy cluster that reaches the store. It decides the address, TLS and signing.
        pub cluster: String,
        /// The assembler writes, reads and deletes objects under this URL. Each assembler needs its own.
        pub url: Url,
    }
}

impl Config {
    /// Returns the case-insensitive edit distance from `name` to `valid_name`, if it is small
    /// enough to be a typo.
    pub fn count_typos(name: &str, valid_name: &str) -> Option<usize> {
        // Names share prefixes, such as `glassray.`, so the limit depends only on the length of the
        // suffix.
        let suffix = valid_name
            .split_once(['.', '_'])
            .map_or(valid_name, |(_, suffix)| suffix);
        let max_distance = if suffix.len() > 5 { 2 } else { 1 };
        let distance =
            strsim::osa_distance(&name.to_ascii_lowercase(), &valid_name.to_ascii_lowercase());
        (distance <= max_distance).then_some(distance)
    }

    /// Yields the path of each `*_env` setting that is set, with the variable that it names.
    pub fn iter_key_variables(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.list_key_settings()
            .into_iter()
            .filter_map(|(key, name)| Some((key, name?.as_str())))
    }

    pub(super) fn list_key_settings(&self) -> [(&'static str, Option<&String>); 3] {
        [
            (
                "ingest.api_key_env",
                self.ingest.as_ref().map(|ingest| &ingest.api_key_env),
            ),
            (
                "runtime.api_key_env",
                self.runtime.as_ref().map(|runtime| &runtime.api_key_env),
            ),
            ("receive.token_env", self.receive.token_env.as_ref()),
        ]
    }
}

/// A list of values for each tag name.
pub type TagValues = BTreeMap<String, Vec<String>>;

fn get_default_follow() -> bool {
    true
}

fn get_default_traces_per_request() -> u32 {
    1
}

impl Default for Receive {
    fn default() -> Self {
        Self {
            port: 4318,
            max_body: Size::from_mib(64),
            token_env: None,
        }
    }
}

impl Default for Propagate {
    fn default() -> Self {
        Self {
            trust_caller: true,
            tags: BTreeMap::new(),
        }
    }
}

impl Default for Assemble {
    fn default() -> Self {
        Self {
            settle: Duration(6 * SECOND),
            idle: Duration(15 * MINUTE),
            retain: Duration(15 * MINUTE),
            memory: Size::from_mib(256),
        }
    }
}

impl Default for Redact {
    fn default() -> Self {
        Self {
            secrets: true,
            personal: Vec::new(),
            patterns: Vec::new(),
            content: Content::Keep,
            hide_content_for: TagValues::new(),
            allow_attributes: Vec::new(),
        }
    }
}

impl Default for Sample {
    fn default() -> Self {
        Self {
            rate: 1.0,
            keep_slower_than: None,
            keep_costlier_than: None,
        }
    }
}
