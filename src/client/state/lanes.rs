//! A client's pipelined commands on atomic keys.
//!
//! A lock may bounce one command and be gone for the next. So each slot has one request in flight,
//! and the commands that arrive meanwhile go together in the one after it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use crate::client::ordering::Ticket;
use crate::execute::atomic::Step;
use crate::keyspace::Slot;

const MOST_AT_ONCE: usize = 256;
const BYTES_AT_ONCE: usize = 256 << 10;
/// No command is taken once this many bytes are unanswered.
const MOST_BYTES: usize = 2 << 20;

pub struct Queued {
    pub step: Step,
    pub ticket: Ticket,
    pub arrived: u64,
}

impl Queued {
    fn bytes(&self) -> usize {
        self.step.stored.request.raw().len()
    }
}

#[derive(Default)]
pub struct Lanes {
    /// A slot is listed for as long as a task serves it.
    queues: RefCell<BTreeMap<Slot, VecDeque<Queued>>>,
    bytes: Cell<usize>,
}

impl Lanes {
    pub fn is_idle(&self) -> bool {
        self.bytes.get() == 0
    }

    pub fn has_room(&self) -> bool {
        self.bytes.get() < MOST_BYTES
    }

    /// Returns whether the slot needs a task.
    pub fn add(&self, slot: Slot, queued: Queued) -> bool {
        self.bytes.update(|bytes| bytes + queued.bytes());
        let mut queues = self.queues.borrow_mut();
        let is_new = !queues.contains_key(&slot);
        queues.entry(slot).or_default().push_back(queued);
        is_new
    }

    /// The commands to send next. If there are none, the slot's task must end.
    pub fn take(&self, slot: Slot) -> Vec<Queued> {
        let mut queues = self.queues.borrow_mut();
        let Some(queue) = queues.get_mut(&slot).filter(|queue| !queue.is_empty()) else {
            queues.remove(&slot);
            return Vec::new();
        };
        let mut bytes = 0;
        let mut count = 0;
        while count < queue.len().min(MOST_AT_ONCE) && bytes < BYTES_AT_ONCE {
            (bytes, count) = (bytes + queue[count].bytes(), count + 1);
        }
        queue.drain(..count).collect()
    }

    pub fn note_answered(&self, queued: &Queued) {
        self.bytes.update(|bytes| bytes - queued.bytes());
    }
}
