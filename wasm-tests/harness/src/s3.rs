//! A real S3 server on loopback: SeaweedFS, with one bucket and signatures checked.

use std::fs::{self, File};
use std::iter::repeat_with;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use stand_ins::http::{Call, Client, build_url, find_free_port};
use stand_ins::wait::wait_until;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::envoy::resolve_project_path;

pub const REGION: &str = "us-east-1";
pub const ACCESS_KEY_ID: &str = "MADEUPACCESSKEY";
pub const SECRET_ACCESS_KEY: &str = "stand-in-bucket-secret";
const BUCKET: &str = "journal";

/// Dropping it terminates the server.
pub struct S3Server {
    pub port: u16,
    master_port: u16,
    filer_port: u16,
    /// The server always creates these sockets in /tmp.
    sockets: Vec<String>,
    process: Child,
    directory: TempDir,
}

impl S3Server {
    /// Returns once the bucket accepts writes, after about 20 s.
    pub async fn start_server() -> Self {
        let directory = TempDir::new().expect("cannot create a temporary directory");
        let credentials = json!({"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY});
        let identity = json!({"name": "wholetrace", "credentials": [credentials], "actions": ["Read", "Write", "List"]});
        fs::write(
            directory.path().join("s3.json"),
            json!({"identities": [identity]}).to_string(),
        )
        .expect("cannot write the S3 server's config");

        let mut command = Command::new(resolve_project_path("target/tools/weed"));
        command
            .env_clear()
            .env("HOME", directory.path())
            .env("TMPDIR", directory.path())
            .current_dir(&directory);
        command.args([
            "-logtostderr",
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]);
        command.args([
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=256",
        ]);
        command.args([
            "-volume.max=32",
            "-volume.minFreeSpace=0",
            "-filer",
            "-filer.localSocket=filer.sock",
        ]);
        command.args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
        ]);
        let mut sockets = Vec::new();
        let [master_port, _, filer_port, port] =
            ["master", "volume", "filer", "s3"].map(|component| {
                let socket = |port: &u16| format!("/tmp/seaweedfs-{component}-grpc-{port}.sock");
                // A killed run leaves its sockets, which another user cannot replace.
                let grpc_port = repeat_with(find_free_port)
                    .find(|port| !Path::new(&socket(port)).exists())
                    .expect("a gRPC port is available");
                let port = find_free_port();
                sockets.push(socket(&grpc_port));
                command.args([
                    format!("-{component}.port={port}"),
                    format!("-{component}.port.grpc={grpc_port}"),
                ]);
                port
            });
        let log = File::create(directory.path().join("log")).expect("cannot open the log");
        let process = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .kill_on_drop(true)
            .spawn();
        let process = process.expect("cannot run SeaweedFS; run ./build.sh tools seaweedfs");
        Self {
            port,
            master_port,
            filer_port,
            sockets,
            process,
            directory,
        }
        .wait_until_ready()
        .await
    }

    async fn wait_until_ready(mut self) -> Self {
        // A directory under /buckets is a bucket, and the first write to it creates its volumes.
        let first_write = Call::new("PUT", &self.build_filer_url("ready")).with_body("ready");
        // The first volume starts a 15 s warm-up of the master, which the first write can precede.
        // During the warm-up the master assigns no space, and a write to the bucket hangs or gets
        // 500.
        let assignment = Call::new_get(&build_url(
            self.master_port,
            &format!("/dir/assign?collection={BUCKET}"),
        ));
        let unsigned_read = Call::new_get(&self.build_object_url("ready"));
        for (call, status) in [(first_write, 201), (assignment, 200), (unsigned_read, 403)] {
            wait_until("SeaweedFS to start", async || {
                assert_eq!(
                    self.process.try_wait().expect("cannot poll SeaweedFS"),
                    None,
                    "{}",
                    self.read_log()
                );
                call.send_request_with_client(&Client::new_http1())
                    .await
                    .is_ok_and(|reply| reply.status == status)
            })
            .await;
        }
        self
    }

    pub fn build_object_url(&self, key: &str) -> String {
        build_url(self.port, &format!("/{BUCKET}/{key}"))
    }

    /// The URL of object `key` in the filer API, which allows unsigned reads, writes and deletes.
    pub fn build_filer_url(&self, key: &str) -> String {
        build_url(self.filer_port, &format!("/buckets/{BUCKET}/{key}"))
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read_log();
            let errors: Vec<_> = log
                .lines()
                .filter(|line| line.starts_with(['E', 'F']))
                .take(25)
                .collect();
            eprintln!("--- SeaweedFS's errors\n{}", errors.join("\n"));
        }
        self.sockets
            .iter()
            .for_each(|socket| drop(fs::remove_file(socket)));
    }
}
