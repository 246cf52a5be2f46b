//! The cluster `journal`.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wholetrace::http::Secret;

use super::builders::{build_http_filter, merge_objects};
use super::clusters::{self, build_cluster, build_http1_options};
use crate::settings::{Bucket, Url, Variables};

pub fn build_directory_cluster(socket: &Path) -> Value {
    build_cluster(
        "journal",
        [json!({"pipe": {"path": socket.to_string_lossy()}})],
        json!({}),
    )
}

/// The cluster of a bucket, or of a store that accepts unsigned requests.
/// `build_credentials` is [`build_inline_credentials`] or [`build_environment_credentials`].
pub fn build_remote_cluster(
    variables: &Variables,
    url: &Url,
    build_credentials: fn(&Bucket) -> Result<Value>,
) -> Result<Value> {
    let cluster = clusters::build_remote_cluster("journal", url, &variables.bucket_ca_file);
    let Some(bucket) = &variables.bucket else {
        return Ok(cluster);
    };
    let signing = json!({
        "service_name": "s3",
        "region": bucket.region,
        // To sign a body, Envoy would have to copy and hash all of it.
        "use_unsigned_payload": true,
        // An intermediate proxy may change these.
        "match_excluded_headers": [{"prefix": "x-envoy-"}, {"prefix": "x-forwarded-"}],
        // Envoy's default chain would fall back to the instance metadata service.
        "credential_provider": merge_objects(json!({"custom_credential_provider_chain": true}), build_credentials(bucket)?),
    });
    let options = json!({
        "http_filters": [
            build_http_filter("aws_request_signing", "AwsRequestSigning", signing),
            build_http_filter("upstream_codec", "UpstreamCodec", json!({})),
        ],
        // S3 closes an idle connection after some seconds; a request that races with that would
        // fail.
        "common_http_protocol_options": {"idle_timeout": "4s"},
    });
    Ok(merge_objects(cluster, build_http1_options(options)))
}

/// Envoy omits the secret key and the session token from a config dump.
pub fn build_inline_credentials(bucket: &Bucket) -> Result<Value> {
    let credentials = bucket.credentials.as_ref();
    let credentials = credentials
        .context("WHOLETRACE_BUCKET_URL needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")?;
    Ok(json!({"inline_credential": {
        "access_key_id": credentials.access_key_id.expose_secret(),
        "secret_access_key": credentials.secret_access_key.expose_secret(),
        "session_token": credentials.session_token.as_ref().map(Secret::expose_secret),
    }}))
}

/// Contains no secret, for the bootstrap of `run --print`.
pub fn build_environment_credentials(_: &Bucket) -> Result<Value> {
    Ok(json!({"environment_credential_provider": {}}))
}
