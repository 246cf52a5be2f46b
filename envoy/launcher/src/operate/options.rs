//! The options that `check`, `status` and `resend` share.

use anyhow::{Context, Result};

use crate::proxy::ProxyClient;
use crate::settings::{self, Url};

#[derive(clap::Args)]
pub struct ClientOptions {
    /// The receive port of a proxy [default: from WHOLETRACE_OTLP_ADDRESS and WHOLETRACE_OTLP_PORT]
    #[arg(long)]
    url: Option<String>,
    /// Print the proxy's response as JSON
    #[arg(long)]
    pub json: bool,
}

impl ClientOptions {
    pub fn create_client(&self) -> Result<ProxyClient> {
        let address = match self.url.as_deref().map(str::trim) {
            Some(url) => {
                let url = Url::parse(url)
                    .or_else(|| Url::parse(&format!("http://{url}")))
                    .filter(|url| !url.is_tls);
                url.context("--url must be plain HTTP, such as http://127.0.0.1:4318")?
                    .address
                    .to_string()
            }
            None => settings::to_local_address(settings::read_otlp_address()?).to_string(),
        };
        Ok(ProxyClient {
            address,
            token: settings::read_secret("WHOLETRACE_TOKEN")?,
        })
    }
}
