//! A fake object store with an optional capacity limit.

use std::collections::BTreeMap;

use wholetrace::http::{Call, Response};

use crate::fixture::{build_status_response, get_header};

pub fn build_journal_config() -> serde_json::Value {
    serde_json::json!({ "cluster": "journal", "url": "http://bucket/state" })
}

#[derive(Clone, Default)]
pub struct Bucket {
    pub objects: BTreeMap<String, Vec<u8>>,
    pub capacity: Option<usize>,
    pub bytes_written: usize,
}

impl Bucket {
    /// Loads the objects from a directory under `tests/core/fixtures`.
    pub fn from_fixture(name: &str) -> Self {
        let files = std::fs::read_dir(format!(
            "{}/tests/core/fixtures/{name}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        let objects = files.flatten().map(|file| {
            (
                file.file_name().into_string().unwrap(),
                std::fs::read(file.path()).unwrap(),
            )
        });
        Self {
            objects: objects.collect(),
            ..Self::default()
        }
    }

    pub fn sum_object_bytes(&self) -> usize {
        self.objects.values().map(Vec::len).sum()
    }

    pub fn handle_call(&mut self, call: &Call) -> Response {
        let name = get_header(call, ":path").strip_prefix("/state/").unwrap();
        match (get_header(call, ":method"), self.objects.get(name)) {
            ("GET", Some(object)) => Response {
                body: object.clone(),
                ..build_status_response(200)
            },
            ("GET", None) => build_status_response(404),
            ("PUT", Some(_)) if get_header(call, "if-none-match") == "*" => {
                build_status_response(412)
            }
            ("PUT", _)
                if self.capacity.is_some_and(|capacity| {
                    self.sum_object_bytes() + call.body.len() > capacity
                }) =>
            {
                build_status_response(507)
            }
            ("PUT", _) => {
                self.bytes_written += call.body.len();
                self.objects.insert(name.into(), call.body.clone());
                build_status_response(200)
            }
            ("DELETE", _) => {
                self.objects.remove(name);
                build_status_response(204)
            }
            (method, _) => panic!("unexpected HTTP method {method} in a journal call"),
        }
    }
}
