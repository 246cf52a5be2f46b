//! Real Envoy, started as the Deployment that the controller wrote would start it.

use std::fs::{self, File};
use std::process::{Child, Command};

use harness::envoy::read_resident_bytes;
use harness::kubernetes::{Node, as_items, as_text, find_container};
use stand_ins::http::{Call, Client, build_url};
use stand_ins::wait::wait_until_some;

use crate::api::get_objects;

const LOG_PATH: &str = "/proxy.log";

pub struct Proxy(Child);

impl Proxy {
    pub async fn start_gateway() -> Self {
        let find_deployment = || get_objects("envoy-gateway-system", "deployments").0.pop();
        let deployment =
            wait_until_some("the proxies' Deployment", async || find_deployment()).await;
        let node = Node::new(get_objects("envoy-gateway-system", "configmaps,secrets"));
        let settings = &node
            .objects
            .get("ConfigMap", as_text(&deployment["metadata"]["name"]))["data"];
        // The controller has /certs, so the proxy's own certificates go beside the files that name
        // them.
        for (name, content) in settings.as_object().unwrap() {
            fs::write(
                format!("/sds/{name}"),
                as_text(content).replace("/certs/", "/sds/"),
            )
            .unwrap();
        }
        for name in ["ca.crt", "tls.crt", "tls.key"] {
            fs::write(format!("/sds/{name}"), node.get_secret("envoy", name)).unwrap();
        }
        let envoy = find_container(&deployment, "envoy");
        let variables = node.resolve_variables(envoy, "proxy-0");
        // A name that ends in a dot is not looked up in /etc/hosts, and the controller has the
        // admin and stats ports.
        let replacements = [
            ("cluster.local.", "cluster.local"),
            (": 19000", ": 9000"),
            (": 19001", ": 9001"),
        ];
        let argument = |argument| {
            replacements.iter().fold(
                Node::expand_references(as_text(argument), &variables),
                |text, (pattern, replacement)| text.replace(pattern, replacement),
            )
        };
        let log = || {
            File::options()
                .create(true)
                .append(true)
                .open(LOG_PATH)
                .unwrap()
        };
        let mut command = Command::new(std::env::var_os("ENVOY").unwrap());
        command
            .args(as_items(&envoy["args"]).iter().map(argument))
            .env_clear()
            .envs(variables.clone());
        command.args(["--disable-hot-restart", "--file-flush-interval-msec", "200"]);
        Self(command.stdout(log()).stderr(log()).spawn().unwrap())
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(LOG_PATH).unwrap()
    }

    pub fn read_memory_usage(&self) -> u64 {
        read_resident_bytes(self.0.id())
    }

    /// Returns the metrics that Prometheus would scrape.
    pub async fn scrape_metrics(&self) -> String {
        get_text(9001, "/stats/prometheus").await
    }

    pub async fn send_admin_request(&self, path: &str) -> String {
        get_text(9000, path).await
    }

    pub async fn count_healthy_assemblers(&self) -> usize {
        let clusters = self.send_admin_request("/clusters").await;
        clusters
            .lines()
            .filter(|line| {
                line.contains("wholetrace-otlp") && line.ends_with("health_flags::healthy")
            })
            .count()
    }
}

async fn get_text(port: u16, path: &str) -> String {
    Call::new_get(&build_url(port, path))
        .send_request_with_client(&Client::new_http1())
        .await
        .map(|reply| reply.to_text())
        .unwrap_or_default()
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log
                .lines()
                .filter(|line| !line.contains("Z] POST"))
                .collect();
            eprintln!(
                "--- the gateway's Envoy\n{}",
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
    }
}
