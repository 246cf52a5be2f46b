//! The startup check. As the first request, it also triggers the election of the assembler.

use std::convert::Infallible;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::proxy::{ProxyClient, replace_control_characters};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Logs the findings, and never returns: an upstream that is down at startup must not stop the
/// launcher.
pub async fn run_startup_check(proxy: ProxyClient) -> Infallible {
    while TcpStream::connect(&proxy.address).await.is_err() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    match proxy.run_check().await {
        Ok(findings) => {
            for finding in &findings.checks {
                log!(
                    "check {}: {}: {}",
                    finding.target.as_str(),
                    finding.outcome.as_str(),
                    replace_control_characters(&finding.message)
                );
            }
        }
        Err(error) => log!("cannot run the startup check: {error:#}"),
    }
    std::future::pending().await
}
