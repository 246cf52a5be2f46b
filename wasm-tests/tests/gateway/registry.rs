//! A private registry that serves the image which `./build.sh` wrote.

use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use harness::envoy::resolve_project_path;
use harness::kubernetes::as_text;
use hyper::{Request, Response};
use serde_json::Value;
use stand_ins::http::{Body, Handler, build_response, get_header};

pub const PORT: u16 = 5000;
/// The user and the password are both `test`.
const AUTHORIZATION: &str = "Basic dGVzdDp0ZXN0";

pub struct Registry;

impl Handler for Registry {
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        if get_header(request.headers(), "authorization") != AUTHORIZATION {
            let mut challenge = build_response(401, "application/json", "{}");
            challenge
                .headers_mut()
                .insert("www-authenticate", "Basic realm=\"test\"".parse().unwrap());
            return Ok(challenge);
        }
        let layout = resolve_project_path("target/image/layout");
        let index: Value = serde_json::from_slice(&fs::read(layout.join("index.json"))?)?;
        let digest = match request.uri().path().rsplit('/').next().unwrap_or_default() {
            env!("CARGO_PKG_VERSION") => as_text(&index["manifests"][0]["digest"]),
            digest if digest.starts_with("sha256:") => digest,
            _ => return Ok(build_response(404, "application/json", "{}")),
        };
        let blob = fs::read(layout.join("blobs").join(digest.replace(':', "/")))?;
        let descriptor = serde_json::from_slice::<Value>(&blob).unwrap_or_default();
        Ok(build_response(
            200,
            descriptor["mediaType"]
                .as_str()
                .unwrap_or("application/octet-stream"),
            blob,
        ))
    }
}
