//! The variables of a journal in an S3 bucket.

use anyhow::{Context, Result};
use wholetrace::http::Secret;

use super::address::Url;
use super::environment;

pub struct Bucket {
    pub url: Url,
    pub region: String,
    pub credentials: Option<Credentials>,
}

pub struct Credentials {
    pub access_key_id: Secret,
    pub secret_access_key: Secret,
    pub session_token: Option<Secret>,
}

impl Bucket {
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(url) = environment::read_text("WHOLETRACE_BUCKET_URL")? else {
            return Ok(None);
        };
        let url = Url::parse(&url)
            .context("WHOLETRACE_BUCKET_URL must be a URL such as https://BUCKET.s3.eu-west-1.amazonaws.com/PREFIX")?;
        let region = environment::read_text("WHOLETRACE_BUCKET_REGION")?
            .or(environment::read_text("AWS_REGION")?)
            .or(environment::read_text("AWS_DEFAULT_REGION")?)
            .filter(|region| {
                region
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            })
            .context(
                "WHOLETRACE_BUCKET_REGION or AWS_REGION must be the bucket's region, such as \
                 eu-west-1",
            )?;
        let session_token = environment::read_secret("AWS_SESSION_TOKEN")?;
        let credentials = environment::read_secret("AWS_ACCESS_KEY_ID")?
            .zip(environment::read_secret("AWS_SECRET_ACCESS_KEY")?)
            .map(|(access_key_id, secret_access_key)| Credentials {
                access_key_id,
                secret_access_key,
                session_token,
            });
        Ok(Some(Self {
            url,
            region,
            credentials,
        }))
    }
}
