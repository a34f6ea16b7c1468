//! Settles requests that were refused, lost or never sent, without changing their order.
//!
//! Slots are recovered side by side. Within a slot, one request or one run of requests on the same
//! key is sent again at a time. If a reply was shed, all slots take turns instead, to save memory.
//! So they do if a message is held, which must follow the earlier writes of every slot.

use std::collections::{HashSet, VecDeque};

use bytes::Bytes;

use super::replies::{Label, Ticket};
use crate::cluster::{Effect, Failure, Reason, after_loss};
use crate::command::{Call, Kind};
use crate::keyspace::Slot;
use crate::resp::Reply;

/// What became of a request when it was last sent.
pub enum Fate {
    /// It was not sent, or a migration of its keys was in the way.
    NotRun,
    /// It did not run, as the node did not serve its slot at that moment.
    TurnedAway,
    /// It did not run, and the node said so with this error.
    LacksScript(Reply),
    /// Its connection to the node with this index ended. It may have run, and may be the cause.
    Lost(usize),
    /// A read whose reply, of this size, there was no room for.
    Shed(usize),
    Ran(Reply),
    /// It will not be sent again, and the client gets the node's error.
    Rejected(Reply),
    /// It will not be sent again.
    Failed(Failure),
}

impl Fate {
    pub fn after(refusal: &Reason) -> Self {
        match refusal {
            Reason::Ask(_) | Reason::TryAgain => Self::NotRun,
            Reason::Moved(_) | Reason::Unavailable(_) => Self::TurnedAway,
        }
    }
}

pub struct Unsettled {
    pub ticket: Ticket,
    pub request: Bytes,
    pub fate: Fate,
    /// When it arrived.
    pub began: u64,
}

pub struct Step {
    pub ticket: Ticket,
    pub slot: Slot,
    pub call: Call,
    pub fate: Fate,
    pub began: u64,
}

#[derive(PartialEq, Eq, Hash)]
enum Name<'a> {
    Key(&'a [u8]),
    Channel(&'a [u8]),
}

impl Step {
    /// The names that order matters for. A channel has nothing to do with a key of its name.
    fn names(&self) -> impl Iterator<Item = Name<'_>> {
        let channel = self.is_message().then(|| Name::Channel(self.call.view().arg(1)));
        self.call.keys().filter(|_| !self.is_message()).map(Name::Key).chain(channel)
    }

    fn is_message(&self) -> bool {
        self.call.command.kind == Kind::Publish
    }

    fn is_write(&self) -> bool {
        !self.call.command.flags.read_only
    }

    /// Why it is not sent again, if its connection has ended.
    fn loss(&self) -> Option<Failure> {
        let effect = if self.is_write() { Effect::Write } else { Effect::Read };
        after_loss(effect).err().filter(|_| matches!(self.fate, Fate::Lost(_)))
    }

    fn may_have_written(&self) -> bool {
        self.is_write() && matches!(self.fate, Fate::Ran(_) | Fate::Lost(_))
    }

    /// Whether it is to be sent again.
    fn is_due(&self) -> bool {
        !matches!(self.fate, Fate::Ran(_) | Fate::Rejected(_) | Fate::Failed(_))
            && self.loss().is_none()
    }

    /// Requests with the same only key are accepted or refused alike, so they can travel together.
    fn sole_key(&self) -> Option<&[u8]> {
        let is_plain = matches!(self.fate, Fate::NotRun) && self.call.command.kind == Kind::Keyed;
        self.call.keys().next().filter(|_| is_plain && self.call.key_positions.len() == 1)
    }
}

pub enum Action {
    /// Fill the request's place.
    Answer(Answer),
    /// Send its steps, set their fates, and give it back.
    Resend(Resend),
}

pub struct Answer {
    pub ticket: Ticket,
    pub call: Call,
    pub result: Result<Reply, Failure>,
    pub began: u64,
}

/// Steps of one slot to send together, with those that wait for them.
pub struct Resend {
    queue: VecDeque<Step>,
    length: usize,
}

impl Resend {
    pub fn steps(&mut self) -> &mut [Step] {
        &mut self.queue.make_contiguous()[..self.length]
    }

    /// Whether it is one request that has several keys or none, is a script, or may be too much
    /// for a shared link.
    pub fn goes_alone(&self) -> bool {
        self.queue[0].sole_key().is_none()
    }

    /// Fails the steps that would have been sent again.
    pub fn give_up(&mut self, failure: &Failure) {
        for step in self.steps().iter_mut().filter(|step| step.is_due()) {
            step.fate = Fate::Failed(failure.clone());
        }
    }
}

#[derive(Default)]
pub struct Recovery {
    unsettled: Vec<Unsettled>,
    is_shedding: bool,
    has_held_message: bool,
    /// Queues of steps, each in the order sent, that wait for no resend.
    ready: Vec<VecDeque<Step>>,
    resends: usize,
}

impl Recovery {
    pub fn add(&mut self, request: Unsettled) {
        self.is_shedding |= matches!(request.fate, Fate::Shed(_));
        self.unsettled.push(request);
    }

    /// Adds a message that still waits for the writes before it.
    pub fn add_held(&mut self, message: Unsettled) {
        self.has_held_message = true;
        self.add(message);
    }

    pub fn is_shedding(&self) -> bool {
        self.is_shedding
    }

    pub fn has_begun(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub fn is_over(&self) -> bool {
        self.has_begun() && self.ready.is_empty() && self.resends == 0
    }

    pub fn begin(
        &mut self,
        label: impl Fn(Ticket) -> Label,
        decode: impl Fn(Label, Bytes) -> Call,
    ) {
        let queue_of = |slot| (!self.is_shedding && !self.has_held_message).then_some(slot);
        self.unsettled.sort_by_key(|it| (queue_of(label(it.ticket).slot), it.ticket));
        for Unsettled { ticket, request, fate, began } in self.unsettled.drain(..) {
            let (slot, call) = (label(ticket).slot, decode(label(ticket), request));
            let step = Step { ticket, slot, call, fate, began };
            match self.ready.last_mut().filter(|it| queue_of(it[0].slot) == queue_of(slot)) {
                Some(queue) => queue.push_back(step),
                None => self.ready.push([step].into()),
            }
        }
        self.ready.iter_mut().for_each(|queue| triage(queue.make_contiguous()));
    }

    pub fn poll(&mut self) -> Option<Action> {
        let mut queue = self.ready.pop()?;
        if queue.front()?.is_due() {
            let key = queue[0].sole_key().filter(|_| !self.is_shedding);
            let length =
                queue.iter().take_while(|it| key.is_some() && it.sole_key() == key).count();
            self.resends += 1;
            return Some(Action::Resend(Resend { queue, length: length.max(1) }));
        }
        let loss = queue[0].loss();
        let Step { ticket, call, fate, began, .. } = queue.pop_front()?;
        self.ready.extend((!queue.is_empty()).then_some(queue));
        let result = match fate {
            Fate::Ran(reply) | Fate::Rejected(reply) => Ok(reply),
            Fate::Failed(failure) => Err(failure),
            _ => Err(loss.expect("any other step is due")),
        };
        Some(Action::Answer(Answer { ticket, call, result, began }))
    }

    pub fn resent(&mut self, mut resend: Resend) {
        if resend.steps().iter().any(Step::is_due) {
            triage(resend.queue.make_contiguous());
        }
        self.resends -= 1;
        self.ready.push(resend.queue);
    }
}

/// Decides which steps are sent again.
fn triage(steps: &mut [Step]) {
    // A request is overtaken if a later write to one of its keys has run, or may have. So is a write
    // by any later write in its slot, unless a migration, which splits the slot, refused it.
    // Writes to keys may pass a message, but nothing that can publish may.
    let (mut written_names, mut written_slots) = (HashSet::new(), HashSet::new());
    let mut published_slots = HashSet::new();
    let mut overtaken = vec![false; steps.len()];
    for (step, overtaken) in steps.iter().zip(&mut overtaken).rev() {
        let heeds_slot = step.is_write() && !matches!(step.fate, Fate::NotRun);
        let slots = if step.is_message() { &published_slots } else { &written_slots };
        *overtaken = heeds_slot && slots.contains(&step.slot)
            || step.names().any(|name| written_names.contains(&name));
        if step.may_have_written() {
            written_names.extend(step.names());
            written_slots.insert(step.slot);
            published_slots.extend((step.call.command.kind != Kind::Keyed).then_some(step.slot));
        }
    }

    let mut sent_again = HashSet::<Vec<u8>>::new();
    for (step, is_overtaken) in steps.iter_mut().zip(overtaken) {
        // Such a read would miss the earlier write, or show an older value than the earlier read.
        let came_early = || step.call.keys().any(|key| sent_again.contains(key));
        match &step.fate {
            Fate::Rejected(_) | Fate::Failed(_) => {}
            _ if step.may_have_written() => {}
            Fate::Ran(_) if !came_early() => {}
            Fate::LacksScript(error) if is_overtaken => step.fate = Fate::Rejected(error.clone()),
            _ if is_overtaken => step.fate = Fate::Failed(Failure::WouldReorder),
            Fate::Lost(_) | Fate::Shed(_) => {}
            _ => step.fate = Fate::NotRun,
        }
        if step.is_due() && !step.is_message() {
            sent_again.extend(step.call.keys().map(Vec::from));
        }
    }
}
