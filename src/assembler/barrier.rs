//! What waits for the journal: messages until it is loaded, and acknowledgements and pushes until
//! it is durable.

use std::collections::VecDeque;

use crate::delivery::PushRequest;
use crate::http::Call;
use crate::journal::LogSequenceNumber;
use crate::sharing::message::{Message, QueryReply};

#[derive(Default)]
pub struct DurabilityBarrier {
    postponed_messages: VecDeque<Message>,
    /// The sum of the costs of `postponed_messages`.
    postponed_bytes: usize,
    /// The length of a prefix of `postponed_messages` that has no query.
    scanned_message_count: usize,
    pub acknowledgements: VecDeque<(LogSequenceNumber, QueryReply)>,
    pub pushes: VecDeque<(LogSequenceNumber, PushRequest, Call)>,
}

impl DurabilityBarrier {
    pub fn is_empty(&self) -> bool {
        self.postponed_messages.is_empty()
            && self.acknowledgements.is_empty()
            && self.pushes.is_empty()
    }

    pub fn has_postponed_messages(&self) -> bool {
        !self.postponed_messages.is_empty()
    }

    pub fn postponed_bytes(&self) -> usize {
        self.postponed_bytes
    }

    pub fn postpone_message(&mut self, message: Message) {
        self.postponed_bytes += message.cost_bytes;
        self.postponed_messages.push_back(message);
    }

    pub fn pop_postponed_message(&mut self) -> Option<Message> {
        self.scanned_message_count = self.scanned_message_count.saturating_sub(1);
        self.postponed_messages
            .pop_front()
            .inspect(|message| self.postponed_bytes -= message.cost_bytes)
    }

    /// Visits each message once, however often it is called.
    pub fn take_postponed_queries(&mut self) -> Vec<Message> {
        let (queries, other_messages): (Vec<_>, Vec<_>) = self
            .postponed_messages
            .drain(self.scanned_message_count..)
            .partition(Message::is_query);
        self.postponed_messages.extend(other_messages);
        self.scanned_message_count = self.postponed_messages.len();
        self.postponed_bytes -= queries.iter().map(|query| query.cost_bytes).sum::<usize>();
        queries
    }
}
