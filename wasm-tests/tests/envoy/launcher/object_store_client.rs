//! A client that accesses the object store as the module does: through Envoy's cluster `journal`.

use bytes::Bytes;
use harness::envoy::LaunchConfig;
use serde_json::json;
use stand_ins::http::{Call, build_url, find_free_port};

pub struct ObjectStoreClient {
    pub port: u16,
    prefix: String,
}

impl ObjectStoreClient {
    /// Adds a listener for that cluster, and leaves the rest of the program's bootstrap as it is.
    pub fn add_listener(launch: LaunchConfig, prefix: &str) -> (LaunchConfig, Self) {
        let port = find_free_port();
        let route =
            json!({"match": {"prefix": "/"}, "route": {"cluster": "journal", "timeout": "60s"}});
        let router =
            json!({"@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"});
        let manager = json!({
            "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
            "stat_prefix": "objects",
            "http_filters": [{"name": "router", "typed_config": router}],
            "route_config": {"virtual_hosts": [{"name": "objects", "domains": ["*"], "routes": [route]}]},
        });
        let extra_config = json!({"static_resources": {"listeners": [{
            "name": "objects",
            "address": {"socket_address": {"address": "127.0.0.1", "port_value": port}},
            "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
        }]}});
        (
            launch.with_envoy_arguments(&["--config-yaml", &extra_config.to_string()]),
            Self {
                port,
                prefix: prefix.into(),
            },
        )
    }

    pub fn build_call(&self, method: &str, name: &str) -> Call {
        Call::new(
            method,
            &build_url(self.port, &format!("{}/{name}", self.prefix)),
        )
    }

    pub async fn put_object(&self, name: &str, body: impl Into<Bytes>) -> u16 {
        self.build_call("PUT", name)
            .with_body(body)
            .send_request()
            .await
            .status
    }

    pub async fn create_object(&self, name: &str, body: impl Into<Bytes>) -> u16 {
        self.build_call("PUT", name)
            .with_header("if-none-match", "*")
            .with_body(body)
            .send_request()
            .await
            .status
    }

    pub async fn get_object(&self, name: &str) -> Option<Bytes> {
        let reply = self.build_call("GET", name).send_request().await;
        assert!([200, 404].contains(&reply.status), "{reply:?}");
        (reply.status == 200).then_some(reply.body)
    }

    /// Asserts the behavior that the module requires of both a directory and a bucket.
    pub async fn assert_contract(&self) {
        assert_eq!(self.get_object("test.a-1_b").await, None);
        for size in [1000, 0, 70 << 20, 3] {
            let body = generate_random_bytes(size);
            assert_eq!(self.put_object("test.a-1_b", body.clone()).await, 200);
            assert!(
                self.get_object("test.a-1_b").await == Some(body),
                "an object of {size} bytes differs when read back"
            );
        }
        for size in [10, 8 << 20] {
            assert_eq!(
                self.create_object("test.a-1_b", generate_random_bytes(size))
                    .await,
                412
            );
        }
        assert_eq!(
            self.get_object("test.a-1_b").await,
            Some(generate_random_bytes(3))
        );
        for _ in 0..2 {
            assert_eq!(
                self.build_call("DELETE", "test.a-1_b")
                    .send_request()
                    .await
                    .status,
                204
            );
        }
        assert_eq!(self.get_object("test.a-1_b").await, None);

        for round in 0..2 {
            let name = format!("test-race-{round}");
            let writers = (0..8)
                .map(|writer| self.create_object(&name, generate_random_bytes(100_000 + writer)));
            let statuses = futures_util::future::join_all(writers).await;
            let winner_index = statuses
                .iter()
                .position(|status| *status == 200)
                .expect("one write succeeds");
            assert_eq!(
                statuses.iter().filter(|status| **status == 412).count(),
                7,
                "{statuses:?}"
            );
            assert!(
                self.get_object(&name).await == Some(generate_random_bytes(100_000 + winner_index)),
                "the object differs from the successful write"
            );
        }
    }
}

/// Deterministic for a given `size`.
pub fn generate_random_bytes(size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes.into()
}
