//! The identifiers of traces, spans and turns, and the maps keyed by them.

use std::cmp::Ordering;
use std::fmt;

use foldhash::fast::FixedState;
use twox_hash::{XxHash3_64, XxHash3_128};

/// A map with a hash seeded by its owner, so that callers, who choose trace ids, cannot cause
/// collisions.
pub type Map<K, V> = hashbrown::HashMap<K, V, FixedState>;

pub fn create_seeded_map<K, V>(seed: u64) -> Map<K, V> {
    Map::with_hasher(FixedState::with_seed(seed))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id<const N: usize>(pub [u8; N]);

/// Lexicographic byte order. The derived `Ord` would call `memcmp`, which in Wasm compares one byte
/// at a time.
impl<const N: usize> Ord for Id<N> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        const { assert!(N == 8 || N == 16) };
        let split_words = |id: &Self| {
            let mut words = id.0.as_chunks().0.iter().copied().map(u64::from_be_bytes);
            (words.next(), words.next())
        };
        split_words(self).cmp(&split_words(other))
    }
}

impl<const N: usize> PartialOrd for Id<N> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub type TraceId = Id<16>;
pub type SpanId = Id<8>;

impl<const N: usize> Id<N> {
    /// `None` for the wrong size and for all zeros, which W3C and OTLP both forbid.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let id: [u8; N] = bytes.try_into().ok()?;
        (id != [0; N]).then_some(Self(id))
    }

    pub fn from_hex(hex_digits: &[u8]) -> Option<Self> {
        Self::from_bytes(&const_hex::decode_to_array::<_, N>(hex_digits).ok()?)
    }

    pub fn generate_random_id(rng: &mut impl rand_core::Rng) -> Self {
        let mut id = [0; N];
        while id == [0; N] {
            rng.fill_bytes(&mut id);
        }
        Self(id)
    }
}

impl TraceId {
    pub fn compute_digest(self) -> u64 {
        XxHash3_64::oneshot(&self.0)
    }

    /// Keeps the first 8 bytes, so that a search by prefix finds every part. The rest is random,
    /// because no process knows which continuation ids an earlier one has used.
    pub fn generate_continuation_id(self, rng: &mut fastrand::Rng) -> Self {
        let mut id = self.0;
        rng.fill(&mut id[8..]);
        Self(id)
    }
}

impl SpanId {
    /// Returns the id for a server span that has the same id as its client span.
    pub fn derive_server_span_id(self) -> Self {
        Self((XxHash3_64::oneshot(&self.0) | 1).to_be_bytes())
    }
}

impl<const N: usize> fmt::Display for Id<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(const_hex::Buffer::<N>::new().format(&self.0))
    }
}

impl<const N: usize> fmt::Debug for Id<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> serde::Serialize for Id<N> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> serde::Deserialize<'de> for Id<N> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let hex_digits = String::deserialize(deserializer)?;
        Self::from_hex(hex_digits.as_bytes())
            .ok_or_else(|| serde::de::Error::custom("expected an id in hex"))
    }
}

/// A digest of a session's id. Later modules must compute the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionKey(pub u64);

impl SessionKey {
    pub fn from_id(session_id: &[u8]) -> Self {
        Self(XxHash3_64::oneshot(session_id))
    }
}

/// A digest of `nylorun.turn.id`. Replicas and later modules must compute the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TurnKey(pub [u8; 16]);

impl TurnKey {
    pub fn from_id(turn_id: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(turn_id).to_le_bytes())
    }
}

/// The trace that a turn belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TurnRoute {
    pub turn: TurnKey,
    pub trace: TraceId,
}

impl TurnRoute {
    pub const ENCODED_SIZE: usize = 32;

    pub fn encode_into(self, output_buffer: &mut Vec<u8>) {
        output_buffer.extend_from_slice(&self.turn.0);
        output_buffer.extend_from_slice(&self.trace.0);
    }

    pub fn decode_routes(packed_bytes: &[u8]) -> impl Iterator<Item = Self> {
        packed_bytes
            .as_chunks::<{ Self::ENCODED_SIZE }>()
            .0
            .iter()
            .filter_map(|route_bytes| {
                let (turn_bytes, trace_id_bytes) = route_bytes.split_first_chunk()?;
                Some(Self {
                    turn: TurnKey(*turn_bytes),
                    trace: Id::from_bytes(trace_id_bytes)?,
                })
            })
    }
}

/// A partition of the id space. Envoy assigns each one to an assembler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shard(pub u8);

impl Shard {
    pub const TOTAL_COUNT: u8 = 32;

    pub fn from_id(key: &[u8; 16]) -> Self {
        Self::from_digest(XxHash3_64::oneshot(key))
    }

    pub fn from_digest(digest: u64) -> Self {
        Self((digest % u64::from(Self::TOTAL_COUNT)) as u8)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardSet(u32);

impl ShardSet {
    pub const ALL: Self = Self(u32::MAX);

    pub fn from_shard(shard: Shard) -> Self {
        Self(1 << shard.0)
    }

    pub fn set_membership(&mut self, shard: Shard, is_member: bool) {
        self.0 = self.0 & !(1 << shard.0) | u32::from(is_member) << shard.0;
    }

    pub fn contains(self, shard: Shard) -> bool {
        self.0 >> shard.0 & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = Shard> {
        (0..Shard::TOTAL_COUNT)
            .map(Shard)
            .filter(move |shard| self.contains(*shard))
    }
}
