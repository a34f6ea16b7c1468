//! An owned request together with what is known about it.

use super::{Command, KeyPosition};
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

    /// The slot of the first key.
    pub fn slot(&self) -> Option<Slot> {
        self.keys().next().map(slot_of)
    }

    pub fn spans_slots(&self) -> bool {
        let first = self.slot();
        self.keys().skip(1).any(|key| Some(slot_of(key)) != first)
    }
}
