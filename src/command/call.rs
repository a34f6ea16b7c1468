//! An owned request together with what is known about it.

use super::{AcrossSlots, Command, End, Frame, KeyPosition, Take};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Request, RequestBuf};

/// A request for work that outlives the buffer it arrived in.
#[derive(Clone, Debug)]
pub struct Call {
    pub command: &'static Command,
    pub request: RequestBuf,
    pub key_positions: Vec<KeyPosition>,
}

impl Call {
    pub fn new(command: &'static Command, request: RequestBuf) -> Self {
        let mut key_positions = Vec::new();
        command.find_keys(request.view(), &mut key_positions);
        Self { command, request, key_positions }
    }

    pub fn view(&self) -> Request<'_> {
        self.request.view()
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.key_positions.iter().map(|key| self.view().arg(key.index))
    }

    /// The end that a pop takes from. `None` if it is no pop, or names no valid end.
    pub fn popped_end(&self) -> Option<End> {
        match self.command.takes? {
            Take::Pop(end) => Some(end),
            Take::MultiPop(ends) => {
                End::at(self.view(), self.key_positions.last()?.index + 1, ends)
            }
            _ => None,
        }
    }

    /// The ends that an element is moved from and to, if the call does that and is valid.
    pub fn moved_ends(&self) -> Option<[End; 2]> {
        self.command.takes?.moved_ends(self.view(), 3)
    }

    /// The slot of the first key.
    pub fn slot(&self) -> Option<Slot> {
        self.keys().next().map(slot_of)
    }

    /// Whether it can be split among its keys. A condition on all of them at once rules that out.
    pub fn fans_out(&self) -> bool {
        let (request, Some(last)) = (self.view(), self.key_positions.last()) else { return false };
        let is_condition = |index| request.is(index, "nx") || request.is(index, "xx");
        match self.command.across_slots {
            AcrossSlots::FanOut { frame: Frame::Counted, stride, .. } => {
                !(last.index + stride..request.arg_count()).any(is_condition)
            }
            other => matches!(other, AcrossSlots::FanOut { .. }),
        }
    }

    pub fn spans_slots(&self) -> bool {
        let first = self.slot();
        self.keys().skip(1).any(|key| Some(slot_of(key)) != first)
    }
}
