//! Replaces secrets, personal data and hidden content. `docs/privacy.md` lists what is and is not
//! detected.

mod content;
mod fingerprint;
mod json;
mod marker;
mod memory;
mod metadata_keys;
mod part;
mod patterns;
mod prefilter;
mod redactor;
mod secrets;
mod siblings;
mod text;

use std::convert::Infallible;
use std::iter::repeat_n;

pub use content::has_content;
pub use fingerprint::RulesFingerprint;
pub use marker::MARKER;
pub use memory::estimate_max_memory;
pub use part::MessagePart;
pub use redactor::Redactor;

use crate::config::{Content, Settings};
use crate::metrics::{Counter, MetricBuffer};
use crate::otlp::batch::{Batch, BatchEntry, BatchView};
use memory::MemoryPermit;
use text::RedactionRules;

/// The `reserve_memory` argument for a caller that has already reserved the memory.
pub fn skip_memory_reservation(_: usize) -> Result<(), Infallible> {
    Ok(())
}

/// Applies the `redact` settings, except `hide_content_for`. An unchanged batch is not copied.
///
/// Each span keeps its key, its turn id and its session id.
pub fn redact_batch(batch: Batch, settings: &Settings, metrics: &mut MetricBuffer) -> Batch {
    let Ok(batch) =
        redact_batch_with_reservation(batch, settings, metrics, skip_memory_reservation);
    batch
}

/// As [`redact_batch`]. Before it allocates, it calls `reserve_memory` with the total bytes that it
/// needs beside `batch`.
pub fn redact_batch_with_reservation<E>(
    batch: Batch,
    settings: &Settings,
    metrics: &mut MetricBuffer,
    reserve_memory: impl FnMut(usize) -> Result<(), E>,
) -> Result<Batch, E> {
    let mut batch =
        copy_redacted_batch(batch.as_view(), settings, metrics, reserve_memory)?.unwrap_or(batch);
    batch.mark_redacted(RulesFingerprint::from_settings(settings).0);
    Ok(batch)
}

/// As [`redact_batch_with_reservation`], for a borrowed batch. `None` if it is unchanged.
pub fn copy_redacted_batch<E>(
    batch_view: BatchView<'_>,
    settings: &Settings,
    metrics: &mut MetricBuffer,
    reserve_memory: impl FnMut(usize) -> Result<(), E>,
) -> Result<Option<Batch>, E> {
    redact_parts(
        batch_view.0,
        settings,
        metrics,
        reserve_memory,
        |redactor| copy_batch_if_changed(batch_view, redactor),
    )
}

/// As [`redact_batch`], for one span, resource or scope. `None` if it is unchanged.
pub fn redact_part(
    part: MessagePart,
    bytes: &[u8],
    settings: &Settings,
    metrics: &mut MetricBuffer,
) -> Option<Vec<u8>> {
    let Ok(redacted_part) = redact_parts(
        bytes,
        settings,
        metrics,
        skip_memory_reservation,
        |redactor| redactor.redact_part(part, bytes),
    );
    redacted_part
}

/// Calls `visit_parts` with a redactor for the spans, resources and scopes in `encoded_parts`.
pub fn redact_parts<T, E>(
    encoded_parts: &[u8],
    settings: &Settings,
    metrics: &mut MetricBuffer,
    mut reserve_memory: impl FnMut(usize) -> Result<(), E>,
    visit_parts: impl FnOnce(&mut Redactor<'_>) -> T,
) -> Result<T, E> {
    let rules = RedactionRules::new(settings, encoded_parts);
    let mut reservation_result = Ok(());
    let mut try_reserve = |required_bytes| {
        reservation_result = reserve_memory(required_bytes);
        reservation_result.is_ok()
    };
    let hides_content = settings.redact.content == Content::Hide;
    let mut redactor = Redactor::new(
        &rules,
        settings,
        hides_content,
        encoded_parts.len(),
        MemoryPermit::new(encoded_parts.len(), &mut try_reserve),
    );
    let result = visit_parts(&mut redactor);
    let replacement_count = redactor.replacement_count();
    reservation_result?;
    metrics.add_to_counter(Counter::ValuesRedacted, replacement_count);
    Ok(result)
}

/// Returns one span, resource or scope with only what the allow-list of `settings` allows. `None`
/// if it is unchanged.
pub fn hide_content(part: MessagePart, bytes: &[u8], settings: &Settings) -> Option<Vec<u8>> {
    let part_size = bytes.len();
    Redactor::new(
        &RedactionRules::default(),
        settings,
        true,
        part_size,
        MemoryPermit::new(part_size, &mut |_| true),
    )
    .redact_part(part, bytes)
}

fn copy_batch_if_changed(batch_view: BatchView<'_>, redactor: &mut Redactor<'_>) -> Option<Batch> {
    let mut replacements = batch_view.iter_entries().map(|entry| match entry {
        BatchEntry::Resource(bytes) => redactor.redact_part(MessagePart::Resource, bytes),
        BatchEntry::Scope(bytes) => redactor.redact_part(MessagePart::Scope, bytes),
        BatchEntry::Span(key, bytes) => {
            redactor.redact_part(MessagePart::from_role(key.role), bytes)
        }
    });
    let (unchanged_count, first_replacement) = replacements
        .by_ref()
        .enumerate()
        .find(|(_, replacement)| replacement.is_some())?;
    let replacements = repeat_n(None, unchanged_count)
        .chain([first_replacement])
        .chain(replacements);
    let mut redacted_batch =
        Batch::with_capacity(memory::compute_max_redacted_size(batch_view.0.len()));
    for (entry, replacement) in batch_view.iter_entries().zip(replacements) {
        let replacement = replacement.as_deref();
        match entry {
            BatchEntry::Resource(bytes) => {
                redacted_batch.push_resource(replacement.unwrap_or(bytes))
            }
            BatchEntry::Scope(bytes) => redacted_batch.push_scope(replacement.unwrap_or(bytes)),
            BatchEntry::Span(key, bytes) => {
                redacted_batch.push_span(key, replacement.unwrap_or(bytes))
            }
        }
    }
    redacted_batch.copy_routing(batch_view);
    Some(redacted_batch)
}
