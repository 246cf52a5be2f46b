//! The address and keys of the Runtime under test.

use std::env;
use std::time::Duration;

use stand_ins::http::{Call, build_url, find_free_port};
use stand_ins::runtime::{self, Runtime};

pub struct RuntimeEndpoint {
    url: String,
    /// A `Host` that the Runtime allows.
    host: String,
    api_key: String,
    management_key: String,
    /// The port of 127.0.0.1 that the Runtime exports to.
    pub otlp_port: u16,
    _stand_in: Option<Runtime>,
}

impl RuntimeEndpoint {
    pub(super) async fn connect_to_runtime() -> Self {
        match env::var("CONTRACT_RUNTIME_URL") {
            Ok(url) => Self::read_environment(url.trim_end_matches('/')),
            Err(_) => Self::start_stand_in().await,
        }
    }

    fn read_environment(url: &str) -> Self {
        let read_variable = |name| {
            env::var(name).unwrap_or_else(|_| panic!("CONTRACT_RUNTIME_URL needs {name} too"))
        };
        let host = url
            .strip_prefix("http://")
            .expect("CONTRACT_RUNTIME_URL must begin with http://");
        let otlp_port = env::var("CONTRACT_OTLP_PORT").map_or(Ok(4318), |port| port.parse());
        Self {
            url: url.into(),
            host: host.into(),
            api_key: read_variable("CONTRACT_API_KEY"),
            management_key: read_variable("CONTRACT_MANAGEMENT_KEY"),
            otlp_port: otlp_port.expect("CONTRACT_OTLP_PORT must be a port number"),
            _stand_in: None,
        }
    }

    async fn start_stand_in() -> Self {
        let mut stand_in = Runtime::start_server(find_free_port()).await;
        let otlp_port = find_free_port();
        let batch_delay = Duration::from_millis(100);
        stand_in.start_exporter(runtime::ExportTarget {
            url: build_url(otlp_port, "/v1/traces"),
            token: None,
            batch_delay,
        });
        Self {
            url: build_url(stand_in.port, ""),
            host: runtime::HOST.into(),
            api_key: runtime::KEY.into(),
            management_key: runtime::MANAGEMENT_KEY.into(),
            otlp_port,
            _stand_in: Some(stand_in),
        }
    }

    /// A request with no key and no protocol version.
    pub fn build_bare_call(&self, method: &str, path: &str) -> Call {
        Call::new(method, &format!("{}{path}", self.url)).with_header("host", &self.host)
    }

    /// A request with the application key and no protocol version.
    pub fn build_unversioned_call(&self, method: &str, path: &str) -> Call {
        self.build_bare_call(method, path)
            .with_bearer_token(&self.api_key)
    }

    pub fn build_call(&self, method: &str, path: &str) -> Call {
        self.build_unversioned_call(method, path)
            .with_header("nylorun-protocol", "23")
    }

    pub fn build_management_call(&self, method: &str, path: &str) -> Call {
        self.build_call(method, path)
            .replace_header("authorization", format!("Bearer {}", self.management_key))
    }
}
