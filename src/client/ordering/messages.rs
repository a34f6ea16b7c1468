//! Messages that wait for their client's earlier writes.
//!
//! A message often announces a write, which its receiver then expects to see. So it is sent when
//! every write before it has been answered. The requests behind it go ahead meanwhile.

use std::collections::VecDeque;

use bytes::Bytes;

use super::replies::{ReplyOrder, Ticket};
use crate::cluster::LinkSet;

pub struct Message {
    pub ticket: Ticket,
    pub set: LinkSet,
    pub request: Bytes,
    /// When it arrived.
    pub began: u64,
}

#[derive(Default)]
pub struct HeldMessages {
    /// In the order sent.
    pub queue: VecDeque<Message>,
    /// No write before this place is unanswered. It saves looking at a place twice.
    cleared: Ticket,
}

impl HeldMessages {
    /// Whether the writes before the oldest message have been answered.
    pub fn is_due(&mut self, replies: &ReplyOrder) -> bool {
        let Some(oldest) = self.queue.front() else { return false };
        let mut earlier = self.cleared.max(replies.tickets().start)..oldest.ticket;
        self.cleared = earlier.find(|it| replies.awaits_write(*it)).unwrap_or(oldest.ticket);
        self.cleared == oldest.ticket
    }
}
