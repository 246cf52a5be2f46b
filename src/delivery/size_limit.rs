//! Finds the largest request that the ingest accepts, and caches it.
//!
//! A 413 alone proves no limit: a wrong address gives one to every request, and a firewall to one
//! trace. So after a 413, probes with padding and no span measure the limit, and no trace is split
//! until the limit is known.

use crate::config::Size;
use crate::store::PushBounds;
use crate::time::{DAY, Instant, Millis, SECOND};

/// No limit below this is searched for.
const MIN_LIMIT_BYTES: usize = 16 << 10;
/// A search ends when it knows the limit to within one part in this many.
const SEARCH_PRECISION_DIVISOR: usize = 50;
const MAX_PROBE_FAILURES: u32 = 5;
const PROBE_RETRY_DELAY: Millis = SECOND;
/// After this, a limit is measured again, since the operator may have raised it.
const LIMIT_LIFETIME: Millis = DAY;

/// The size of one request.
#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    /// As the store wrote it.
    pub protobuf_bytes: usize,
    /// In the ingest's encoding.
    pub encoded_bytes: usize,
    /// After any compression.
    pub sent_bytes: usize,
}

#[derive(Clone, Copy)]
struct MeasuredLimit {
    /// The ingest accepted a request of this size. A split trace is sent in requests of at most
    /// this.
    accepted_bytes: usize,
    /// It refused one of this size. A request between the two sizes is tried, so that no trace is
    /// split needlessly.
    refused_bytes: usize,
    is_before_compression: bool,
}

impl MeasuredLimit {
    fn get_limited_bytes(self, request_size: RequestSize) -> usize {
        if self.is_before_compression {
            request_size.encoded_bytes
        } else {
            request_size.sent_bytes
        }
    }
}

/// A search checks both ends of its range, bisects it, and checks the result. The last check fails
/// if the ingest has begun to refuse everything meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SearchStep {
    CheckLowerBound,
    CheckUpperBound,
    Bisect,
    CheckResult,
}

struct LimitSearch {
    refused_request: RequestSize,
    step: SearchStep,
    lower_bound: usize,
    upper_bound: usize,
    failure_count: u32,
    /// `None` while a probe is in flight.
    next_probe_at: Option<Instant>,
}

impl LimitSearch {
    fn compute_probe_bytes(&self) -> usize {
        match self.step {
            SearchStep::CheckLowerBound | SearchStep::CheckResult => self.lower_bound,
            SearchStep::CheckUpperBound => self.upper_bound,
            SearchStep::Bisect => {
                (self.lower_bound as u64 * self.upper_bound as u64).isqrt() as usize
            }
        }
    }
}

#[derive(Default)]
pub struct SizeLimit {
    /// With its expiry time.
    measured_limit: Option<(MeasuredLimit, Instant)>,
    active_search: Option<LimitSearch>,
}

impl SizeLimit {
    /// Returns whether the limit expired now.
    pub fn expire_limit(&mut self, now: Instant) -> bool {
        self.measured_limit
            .take_if(|(_, expires_at)| *expires_at <= now)
            .is_some()
    }

    pub fn limit_bytes(&self) -> Option<usize> {
        self.measured_limit.map(|(limit, _)| limit.accepted_bytes)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.active_search.as_ref()?.next_probe_at
    }

    /// `None` unless `request_size` is known to be over the limit.
    pub fn compute_push_bounds(&self, request_size: RequestSize) -> Option<PushBounds> {
        let (limit, _) = self
            .measured_limit
            .filter(|(limit, _)| limit.get_limited_bytes(request_size) >= limit.refused_bytes)?;
        let target_bytes = request_size.protobuf_bytes as u64 * limit.accepted_bytes as u64
            / limit.get_limited_bytes(request_size) as u64;
        Some(PushBounds {
            target_bytes: target_bytes as usize,
            oversized_bytes: request_size.protobuf_bytes,
        })
    }

    /// Call it for each request that got 413. It starts a search unless it is known whether
    /// `request_size` is the cause.
    pub fn record_refusal(&mut self, request_size: RequestSize, now: Instant) {
        if let Some((limit, _)) = self
            .measured_limit
            .as_mut()
            .filter(|(limit, _)| limit.get_limited_bytes(request_size) > limit.accepted_bytes)
        {
            limit.refused_bytes = limit
                .refused_bytes
                .min(limit.get_limited_bytes(request_size));
        } else if request_size.encoded_bytes > MIN_LIMIT_BYTES {
            self.active_search.get_or_insert(LimitSearch {
                refused_request: request_size,
                step: SearchStep::CheckLowerBound,
                lower_bound: MIN_LIMIT_BYTES,
                upper_bound: request_size.encoded_bytes,
                failure_count: 0,
                next_probe_at: Some(now),
            });
        }
    }

    /// The size of the next probe to send. Pass its result to [`Self::record_probe_result`].
    pub fn poll_probe(&mut self, now: Instant) -> Option<usize> {
        let search = self.active_search.as_mut()?;
        search.next_probe_at.take_if(|due_at| *due_at <= now)?;
        Some(search.compute_probe_bytes())
    }

    /// `is_within_limit` is `None` if the response does not depend on `probe_bytes`.
    pub fn record_probe_result(
        &mut self,
        probe_bytes: usize,
        is_within_limit: Option<bool>,
        now: Instant,
    ) {
        // The probe may belong to a search from before a config update.
        let Some(mut search) = self
            .active_search
            .take_if(|search| search.compute_probe_bytes() == probe_bytes)
        else {
            return;
        };
        search.next_probe_at = Some(now);
        match (search.step, is_within_limit) {
            (_, None) if search.failure_count < MAX_PROBE_FAILURES => {
                search.failure_count += 1;
                search.next_probe_at = Some(now + PROBE_RETRY_DELAY);
            }
            // No limit explains the 413. The next one starts another search.
            (_, None)
            | (SearchStep::CheckLowerBound | SearchStep::CheckResult, Some(false))
            | (SearchStep::CheckUpperBound, Some(true)) => return,
            (SearchStep::CheckLowerBound, Some(true)) => search.step = SearchStep::CheckUpperBound,
            (SearchStep::CheckUpperBound, Some(false)) => search.step = SearchStep::Bisect,
            (SearchStep::Bisect, Some(true)) => search.lower_bound = probe_bytes,
            (SearchStep::Bisect, Some(false)) => search.upper_bound = probe_bytes,
            (SearchStep::CheckResult, Some(true)) => return self.set_limit(&search, now),
        }
        let is_precise = search.upper_bound - search.lower_bound
            <= search.lower_bound / SEARCH_PRECISION_DIVISOR;
        if search.step == SearchStep::Bisect && is_precise {
            search.step = SearchStep::CheckResult;
        }
        self.active_search = Some(search);
    }

    /// Probes are not compressed. So only a request that was refused though it was sent within the
    /// limit shows that the ingest measures it before compression.
    fn set_limit(&mut self, search: &LimitSearch, now: Instant) {
        let is_before_compression = search.refused_request.sent_bytes <= search.lower_bound;
        let limit = MeasuredLimit {
            accepted_bytes: search.lower_bound,
            refused_bytes: search.upper_bound,
            is_before_compression,
        };
        self.measured_limit = Some((limit, now + LIMIT_LIFETIME));
        log::warn!(
            "wholetrace: the ingest answers 413 to a request of over about {} {} compression, so \
             larger traces are split between requests. If a proxy sets that limit, raise it there",
            Size::from_bytes(limit.accepted_bytes),
            if is_before_compression {
                "before"
            } else {
                "after"
            },
        );
    }
}
