//! The journal in a directory.

use std::fs;
use std::path::{Path, PathBuf};

use harness::envoy::bootstrap::iter_wasm_filters_mut;
use harness::envoy::{Envoy, LaunchConfig, build_program_command};
use serde_json::{Value, json};
use stand_ins::wait::{wait_until, wait_until_some};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::object_store_client::{ObjectStoreClient, generate_random_bytes};
use super::{assert_launch_is_refused, list_files_recursively, read_file_mode};

async fn start_with_object_client(launch: LaunchConfig) -> (Envoy, ObjectStoreClient) {
    let (launch, object_client) = ObjectStoreClient::add_listener(launch, "");
    (Envoy::start_process(&launch).await, object_client)
}

/// Lists the temporary files that contain a prefix of the test's upload.
fn list_partial_uploads(state_dir: &Path) -> Vec<PathBuf> {
    let is_partial_upload =
        |path: &PathBuf| fs::read(path).is_ok_and(|bytes| bytes.starts_with(b"unfinished"));
    list_files_recursively(&state_dir.join("journal"))
        .into_iter()
        .filter(is_partial_upload)
        .collect()
}

async fn begin_upload(state_dir: &Path, name: &str) -> UnixStream {
    let mut stream = UnixStream::connect(state_dir.join("run/store.sock"))
        .await
        .unwrap();
    let request =
        format!("PUT /{name} HTTP/1.1\r\nHost: journal\r\nContent-Length: 100\r\n\r\nunfinished");
    stream.write_all(request.as_bytes()).await.unwrap();
    wait_until("a partial upload", async || {
        list_partial_uploads(state_dir).len() == 1
    })
    .await;
    stream
}

#[tokio::test]
async fn directory_store_meets_contract_and_is_private() {
    let (envoy, object_client) =
        start_with_object_client(LaunchConfig::new("sidecar").with_journal()).await;
    object_client.assert_contract().await;
    for name in [
        "",
        ".hidden",
        "Upper",
        "a/b",
        "..",
        "a%2Fb",
        &"a".repeat(65),
    ] {
        assert_eq!(object_client.put_object(name, "x").await, 400, "{name}");
    }
    assert_eq!(object_client.put_object(&"a".repeat(64), "x").await, 200);
    let state_dir = envoy.launch.get_state_dir();
    assert_eq!(
        ["", "journal", "run"].map(|part| read_file_mode(&state_dir.join(part))),
        [0o700; 3]
    );
    assert_eq!(
        read_file_mode(&state_dir.join("journal").join("a".repeat(64))),
        0o600
    );
}

#[tokio::test]
async fn interrupted_write_keeps_old_object() {
    let (mut envoy, object_client) =
        start_with_object_client(LaunchConfig::new("assembler").with_journal()).await;
    let state_dir = envoy.launch.get_state_dir();
    assert_eq!(object_client.put_object("test", "old").await, 200);
    drop(begin_upload(&state_dir, "test").await);
    wait_until("the partial upload to be removed", async || {
        list_partial_uploads(&state_dir).is_empty()
    })
    .await;

    let _upload = begin_upload(&state_dir, "test").await;
    envoy.kill_processes();
    assert_eq!(list_partial_uploads(&state_dir).len(), 1);
    envoy.restart_process().await;
    assert!(list_partial_uploads(&state_dir).is_empty());
    assert_eq!(object_client.get_object("test").await.unwrap(), "old");
}

#[tokio::test]
async fn full_disk_returns_507_without_partial_file() {
    let (envoy, object_client) =
        start_with_object_client(LaunchConfig::new("sidecar").with_journal()).await;
    let body = [b"unfinished".as_slice(), &generate_random_bytes(8 << 20)].concat();
    assert_eq!(object_client.put_object("test", "old").await, 200);
    envoy.limit_object_size(Some(1 << 20));
    assert_eq!(object_client.put_object("test", body.clone()).await, 507);
    assert!(list_partial_uploads(&envoy.launch.get_state_dir()).is_empty());
    assert_eq!(object_client.get_object("test").await.unwrap(), "old");
    envoy.limit_object_size(None);
    assert_eq!(object_client.put_object("test", body).await, 200);
}

#[tokio::test]
async fn default_directory_supports_long_xdg_path() {
    let temporary_dir = TempDir::new().unwrap();
    let state_home = temporary_dir.path().join("long ".repeat(30) + "path");
    let launch = LaunchConfig::new("sidecar")
        .with_env("WHOLETRACE_STATE_DIR", "")
        .with_env("XDG_STATE_HOME", state_home.display());
    let (envoy, object_client) = start_with_object_client(launch).await;
    assert_eq!(object_client.put_object("test", "kept").await, 200);
    assert_eq!(
        fs::read(state_home.join(format!("wholetrace/{}/journal/test", envoy.ports.otlp))).unwrap(),
        b"kept"
    );
}

#[tokio::test]
async fn locked_directory_refuses_second_process() {
    let (envoy, object_client) =
        start_with_object_client(LaunchConfig::new("sidecar").with_journal()).await;
    let state_dir = envoy.launch.get_state_dir().display().to_string();
    let second_launch = LaunchConfig::new("sidecar").with_env("WHOLETRACE_STATE_DIR", &state_dir);
    assert_launch_is_refused(
        &second_launch,
        &["WHOLETRACE_STATE_DIR", &state_dir, "another wholetrace"],
    )
    .await;
    let store = build_program_command()
        .args(["store", &state_dir])
        .output()
        .unwrap();
    assert!(!store.status.success() && String::from_utf8_lossy(&store.stderr).contains(&state_dir));
    assert_eq!(object_client.put_object("test", "still served").await, 200);
}

#[tokio::test]
async fn store_serves_bootstrap_socket() {
    let launch = LaunchConfig::new("sidecar").with_journal();
    let mut command = tokio::process::Command::from(build_program_command());
    let _store = command
        .arg("store")
        .arg(launch.get_state_dir())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let socket = launch.get_state_dir().join("run/store.sock");
    assert!(
        launch
            .render_bootstrap()
            .to_string()
            .contains(&json!({"path": socket}).to_string())
    );

    let mut stream = wait_until_some("the socket", async || {
        UnixStream::connect(&socket).await.ok()
    })
    .await;
    stream
        .write_all(b"PUT /a HTTP/1.1\r\nContent-Length: 4\r\nConnection: close\r\n\r\nkept")
        .await
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    assert_eq!(
        fs::read(launch.get_state_dir().join("journal/a")).unwrap(),
        b"kept"
    );
}

#[test]
fn assembling_roles_have_journal_by_default() {
    let get_journal_config = |launch: LaunchConfig| {
        let mut bootstrap = launch.render_bootstrap();
        let text = &iter_wasm_filters_mut(&mut bootstrap).next().unwrap()["typed_config"]["config"]
            ["configuration"]["value"];
        serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap()["journal"].take()
    };
    let default_journal = json!({"cluster": "journal", "url": "http://journal"});
    assert_eq!(
        get_journal_config(LaunchConfig::new("sidecar").with_journal()),
        default_journal
    );
    assert_eq!(
        get_journal_config(LaunchConfig::new("assembler").with_journal()),
        default_journal
    );
    assert_eq!(
        get_journal_config(
            LaunchConfig::new("edge")
                .with_assemblers(&[1])
                .with_journal()
        ),
        Value::Null
    );
    assert_eq!(
        get_journal_config(LaunchConfig::new("sidecar")),
        Value::Null
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    for custom_journal in [
        Value::Null,
        json!({"cluster": "runtime", "url": "http://localhost/own"}),
    ] {
        fs::write(&file, json!({"journal": custom_journal}).to_string()).unwrap();
        assert_eq!(
            get_journal_config(
                LaunchConfig::new("sidecar")
                    .with_journal()
                    .with_env("WHOLETRACE_CONFIG_FILE", file.path().display())
            ),
            custom_journal
        );
    }
}
