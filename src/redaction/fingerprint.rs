//! Identifies a set of redaction rules, so that a span is scanned again only when the rules have
//! changed.

use twox_hash::XxHash3_64;

use crate::config::{Content, Personal, Settings};

/// Stored in batches, snapshots and the journal. The default value means that the rules are
/// unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RulesFingerprint(pub u64);

impl RulesFingerprint {
    /// Covers every setting that changes the result of [`super::redact_batch`], and no other.
    pub fn from_settings(settings: &Settings) -> Self {
        let redact_config = &settings.redact;
        let hides_content = redact_config.content == Content::Hide;
        let mut fingerprint = Self::default();
        // The built-in detectors and the built-in allow-list change between versions.
        fingerprint.add_bytes(env!("CARGO_PKG_VERSION").as_bytes());
        fingerprint.add_bytes(&[redact_config.secrets.into(), hides_content.into()]);
        // A sum, because the order of the patterns does not change the result.
        fingerprint.add_bytes(
            &redact_config
                .patterns
                .iter()
                .map(|pattern| pattern.digest)
                .fold(0, u64::wrapping_add)
                .to_le_bytes(),
        );
        for kind in &redact_config.personal {
            fingerprint.add_bytes(match kind {
                Personal::Email => b"email",
                Personal::Card => b"card",
            });
        }
        if redact_config.secrets {
            fingerprint.add_list(settings.iter_keys().map(|key| key.expose_secret()));
        }
        if hides_content {
            fingerprint.add_list(
                redact_config
                    .allow_attributes
                    .iter()
                    .map(|selector| selector.as_str()),
            );
            fingerprint.add_list(settings.propagate.tags.keys().map(String::as_str));
            fingerprint.add_list(redact_config.hide_content_for.keys().map(String::as_str));
        }
        fingerprint
    }

    fn add_bytes(&mut self, bytes: &[u8]) {
        self.0 = XxHash3_64::oneshot_with_seed(self.0, bytes);
    }

    /// An empty item terminates the list, so that moving an item to the next list changes the hash.
    fn add_list<'a>(&mut self, items: impl Iterator<Item = &'a str>) {
        for item in items.chain([""]) {
            self.add_bytes(item.as_bytes());
        }
    }
}
