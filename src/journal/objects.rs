//! The calls to the object store.

use super::format::{HEAD_NAMES, MARKER_NAME, format_segment_name};
use crate::config::{self, Settings};
use crate::http::{Call, Response};
use crate::time::{Millis, SECOND};

const CALL_TIMEOUT: Millis = 5 * SECOND;
pub const DISK_FULL_STATUS: u32 = 507;

/// The purpose of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    LoadHead(usize),
    LoadMarker,
    LoadSegment(u64),
    /// Of the writer's next segment.
    WriteSegment,
    /// Whether another process has written the writer's next segment.
    ProbeNextSegment,
    /// Whether another process has moved the head past the writer.
    VerifyHead,
    /// Writes the marker if `true`, and deletes it if `false`.
    SetMarker(bool),
    WriteHead,
    DeleteSegment(u64),
}

pub type JournalRequest = (Operation, Call);

#[derive(Clone, PartialEq)]
pub struct ObjectStore {
    cluster: String,
    url: config::Url,
}

impl ObjectStore {
    pub fn new(config: &config::Journal) -> Self {
        Self {
            cluster: config.cluster.clone(),
            url: config.url.clone(),
        }
    }

    pub fn url(&self) -> &config::Url {
        &self.url
    }

    pub fn compute_digest(&self) -> u64 {
        twox_hash::XxHash3_64::oneshot(format!("{} {}", self.cluster, self.url).as_bytes())
    }

    pub fn create_call(&self, method: &str, object_name: &str) -> Call {
        let path = match self.url.path.split_once('?') {
            Some((path, query)) => format!("{}/{object_name}?{query}", path.trim_end_matches('/')),
            None => format!("{}/{object_name}", self.url.path),
        };
        Call::new(
            &self.cluster,
            method,
            self.url.authority.clone(),
            path,
            CALL_TIMEOUT,
        )
    }

    pub fn put_object(&self, object_name: &str, object: Vec<u8>) -> Call {
        // One span can make a segment far larger than the usual.
        let timeout = CALL_TIMEOUT + (object.len() >> 22) as Millis * SECOND;
        Call {
            timeout,
            ..self
                .create_call("PUT", object_name)
                .with_body("application/octet-stream", object)
        }
    }

    pub fn get_head(&self, copy_index: usize) -> Call {
        self.create_call("GET", HEAD_NAMES.get(copy_index).unwrap_or(&""))
    }

    pub fn put_head(&self, copy_index: usize, object: Vec<u8>) -> Call {
        self.put_object(HEAD_NAMES.get(copy_index).unwrap_or(&""), object)
    }

    pub fn get_marker(&self) -> Call {
        self.create_call("GET", MARKER_NAME)
    }

    pub fn set_marker(&self, should_exist: bool) -> Call {
        if should_exist {
            self.put_object(MARKER_NAME, b"yes\n".into())
        } else {
            self.create_call("DELETE", MARKER_NAME)
        }
    }

    pub fn get_segment(&self, segment_number: u64) -> Call {
        self.create_call("GET", &format_segment_name(segment_number))
    }

    /// Unless it `should_replace`, the store answers 412 if the segment exists.
    pub fn put_segment(&self, segment_number: u64, object: Vec<u8>, should_replace: bool) -> Call {
        let call = self.put_object(&format_segment_name(segment_number), object);
        if should_replace {
            call
        } else {
            call.with_header("if-none-match", "*")
        }
    }

    pub fn delete_segment(&self, segment_number: u64) -> Call {
        self.create_call("DELETE", &format_segment_name(segment_number))
    }
}

pub(super) fn describe_failure(
    object_store: &ObjectStore,
    response: &Response,
    settings: &Settings,
) -> String {
    format!(
        "the journal at {} {}: {}",
        object_store.url,
        response.describe_status(),
        format_advice(response.status, settings)
    )
}

/// Names the likely cause of a response with `status`, or the setting to check.
pub fn format_advice(status: u32, settings: &Settings) -> String {
    settings.sources.annotate_keys(match status {
        DISK_FULL_STATUS => "its disk is full",
        401 | 403 => "check its credentials, which on S3 also need ListBucket",
        0 | 408 | 409 | 429 | 500.. => "check the address and health of journal.cluster",
        _ => "check journal.url",
    })
}
