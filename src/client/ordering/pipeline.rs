//! A client's requests, from when they are taken until their replies are out.
//!
//! ```text
//!              a request is refused,            nothing is
//!              lost or has no link              in flight
//!   Flowing ─────────────────────► Draining ───────────────► Recovering
//!      ▲                                                         │
//!      └────────────────── every request is answered ────────────┘
//! ```
//!
//! - *Flowing:* requests are sent and replies passed on.
//! - *Draining:* new requests are set aside unsent, and so are the replies behind the setback.
//! - *Recovering:* no request is taken. Those set aside are answered or sent again, in order.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;

use super::hazards::{Hazards, Likeness};
use super::messages::{HeldMessages, Message};
use super::recovery::{Action, Fate, Recovery, Resend, Unsettled};
use super::replies::{Label, Output, Progress, ReplyOrder, Ticket};
use super::window::{USUAL_SIZE, Window};
use crate::cluster::{LinkChoice, LinkSet, Risk};
use crate::command::Call;
use crate::execute::fan_out::Split;
use crate::keyspace::Slot;
use crate::net::Piece;

/// No request follows once this many bytes of requests are unanswered.
const REQUEST_BYTES: usize = 2 << 20;
/// What a request in flight takes beside its bytes, here and on its link.
const PLACE_BYTES: usize = 160;
const NONE: Ticket = Ticket::MAX;

/// Whether a later write to one of its keys could pass a request. See [`Hazards`].
#[derive(Clone, Copy)]
pub enum Way {
    Plain,
    Fragile(Likeness),
}

pub struct Pipeline {
    replies: ReplyOrder,
    hazards: Hazards,
    /// Present while a message waits.
    messages: Option<Box<HeldMessages>>,
    window: Window,
    /// Requests that were sent and have not been reported on.
    in_flight: usize,
    /// The size of the requests that are in flight or held, and of all that is set aside.
    request_bytes: usize,
    /// The oldest request with a setback, or [`NONE`] while flowing.
    first_unsettled: Ticket,
    recovery: Option<Box<Recovery>>,
    links: LinkChoice,
    /// The routing table's generation when the requests in flight were sent.
    generation: u64,
    /// The connection's task is woken when fewer places than this are taken.
    wake_below: usize,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self {
            replies: ReplyOrder::default(),
            hazards: Hazards::default(),
            messages: None,
            window: Window::default(),
            in_flight: 0,
            request_bytes: 0,
            first_unsettled: NONE,
            recovery: None,
            links: LinkChoice::default(),
            generation: 0,
            wake_below: 0,
        }
    }
}

/// Taking requests.
impl Pipeline {
    /// Whether requests may be taken under this routing table. After a change they would take
    /// other links than those in flight, and could overtake them.
    #[inline]
    pub fn takes_requests(&mut self, generation: u64) -> bool {
        if self.replies.is_empty() {
            self.hazards = Hazards::default();
            self.generation = generation;
        }
        self.generation == generation && !self.recovery.as_ref().is_some_and(|it| it.has_begun())
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.replies.len() < self.window.size() && self.request_bytes < REQUEST_BYTES
    }

    /// Whether a request must wait until all earlier ones have been answered.
    #[inline(always)]
    pub fn must_wait(&self, label: Label, likeness: Likeness) -> bool {
        label.is_write
            && !label.is_message
            && (self.hazards.bars_write(label.slot, likeness)
                || self.messages.is_some() && label.may_publish())
    }

    /// Whether a request that goes its own way could publish before a message that is held or set
    /// aside.
    pub fn could_pass_message(&self, label: Label) -> bool {
        (self.messages.is_some() || !self.is_flowing()) && label.may_publish()
    }

    /// Whether a message must be given to [`Self::hold_message`] instead of being sent.
    pub fn holds_messages(&self) -> bool {
        self.hazards.has_writes()
    }

    /// Takes a message. It comes back from [`Self::release_message`], or in a recovery.
    pub fn hold_message(&mut self, label: Label, set: LinkSet, request: Bytes, began: u64) {
        self.request_bytes += request.len();
        let message = Message { ticket: self.replies.reserve(label), set, request, began };
        self.messages.get_or_insert_default().queue.push_back(message);
    }

    #[inline]
    pub fn has_held_message(&self) -> bool {
        self.messages.is_some()
    }

    /// The next message whose earlier writes have been answered. `Ok` says to send it now, and
    /// `Err` to [`Self::set_aside`] it, as the routing table has changed.
    #[inline]
    pub fn release_message(&mut self, generation: u64) -> Option<Result<Message, Message>> {
        self.has_due_message().then_some(())?;
        let message = self.messages.as_mut()?.queue.pop_front()?;
        self.messages.take_if(|it| it.queue.is_empty());
        self.in_flight += 1;
        Some(if generation == self.generation { Ok(message) } else { Err(message) })
    }

    #[inline]
    fn has_due_message(&mut self) -> bool {
        let is_flowing = self.is_flowing();
        self.messages.as_mut().is_some_and(|it| is_flowing && it.is_due(&self.replies))
    }

    /// Whether a read that does not follow the slot's writes on their link could miss one.
    #[inline]
    pub fn is_written(&self, slot: Slot) -> bool {
        self.hazards.is_written(slot)
    }

    /// Takes a request. `Ok` says to send it now, and `Err` to [`Self::set_aside`] it instead.
    #[inline(always)]
    pub fn send(
        &mut self,
        label: Label,
        set: LinkSet,
        way: Way,
        bytes: usize,
    ) -> Result<Ticket, Ticket> {
        if label.is_write && !label.is_message {
            self.hazards.note_write(label.slot);
        }
        let ticket =
            self.reserve(label, if self.links.is_apart(set) { Way::Fragile(None) } else { way });
        self.request_bytes += bytes;
        self.in_flight += 1;
        if self.is_flowing() { Ok(ticket) } else { Err(ticket) }
    }

    /// Whether a request with one key may take the main links now, with [`Self::send_plain`].
    #[inline(always)]
    pub fn is_clear_for(&self, slot: Slot, is_write: bool) -> bool {
        self.is_flowing()
            && !self.links.is_special()
            && !(is_write && self.hazards.bars_write(slot, None))
    }

    /// Like [`Self::send`], for a request that [`Self::is_clear_for`] has allowed.
    #[inline(always)]
    pub fn send_plain(&mut self, label: Label, bytes: usize) -> Ticket {
        if label.is_write {
            self.hazards.note_write(label.slot);
        }
        self.request_bytes += bytes;
        self.in_flight += 1;
        self.replies.reserve(label)
    }

    /// Keeps a place for a reply that comes from no link. [`Self::fill`] it exactly once.
    #[inline(always)]
    pub fn reserve(&mut self, label: Label, way: Way) -> Ticket {
        if let Way::Fragile(likeness) = way {
            self.hazards.note_fragile(label.slot, likeness);
        }
        self.replies.reserve(label)
    }

    /// Makes a place that of a fan-out, whose parts are all the places behind it.
    pub fn set_split(&mut self, whole: Ticket, split: Split) {
        self.replies.set_split(whole, split);
    }

    /// Has the replies to all present requests written together.
    #[inline]
    pub fn end_batch(&mut self) {
        self.replies.end_batch();
    }

    /// A node that is so many microseconds away has answered.
    #[inline]
    pub fn note_round_trip(&mut self, micros: u64) {
        self.window.note_round_trip(micros, self.tickets());
    }

    /// Sets how far the window may grow, if its replies may take `room` bytes.
    pub fn fit_window(&mut self, room: usize) {
        self.window.fit(if self.is_flowing() { room } else { 0 }, self.tickets().start);
    }

    /// The client has sent or received a large value.
    pub fn note_heavy(&mut self, now: u64) {
        self.links.note_heavy(now);
    }

    /// If not, and the nodes have no limits, there is no need to [`Self::choose_links`].
    #[inline]
    pub fn has_special_links(&self) -> bool {
        self.links.is_special()
    }

    /// `None` if the request must wait until all earlier ones have been answered.
    pub fn choose_links(
        &mut self,
        risk: Risk,
        has_limits: bool,
        now: u64,
        free_private_set: impl FnOnce() -> Option<LinkSet>,
    ) -> Option<LinkSet> {
        self.links.choose(risk, self.is_empty(), has_limits, now, free_private_set)
    }
}

/// What becomes of them.
impl Pipeline {
    /// A request of `bytes` has been answered. Returns whether to [`Self::fill`] its place now.
    /// Otherwise it must be [`Self::set_aside`].
    #[inline(always)]
    pub fn accept_reply(&mut self, ticket: Ticket, bytes: usize) -> bool {
        let is_in_turn = ticket < self.first_unsettled;
        if is_in_turn {
            self.in_flight -= 1;
            self.request_bytes -= bytes;
        }
        is_in_turn
    }

    /// A reply leaves it unclear whether its request ran. It counts as in flight until it is set
    /// aside, and nothing passes it meanwhile.
    pub fn doubt(&mut self, ticket: Ticket) {
        self.first_unsettled = self.first_unsettled.min(ticket);
    }

    /// Leaves a request to recovery.
    #[cold]
    pub fn set_aside(&mut self, mut request: Unsettled) {
        if let Fate::Ran(reply) = &request.fate {
            let is_shedding = self.recovery.as_ref().is_some_and(|it| it.is_shedding());
            // Otherwise it would be kept for as long as the earlier one is put off.
            if is_shedding && self.may_repeat(request.ticket) {
                request.fate = Fate::Shed(reply.raw().len());
            } else {
                self.request_bytes += reply.raw().len();
            }
        }
        if let Fate::Shed(bytes) = request.fate {
            self.window.note_reply(bytes);
        }
        self.window.narrow();
        self.in_flight -= 1;
        self.doubt(request.ticket);
        self.recovery.get_or_insert_default().add(request);
    }

    /// Whether a reply may be thrown away, to be fetched again when there is room for it.
    pub fn may_shed(&self, ticket: Ticket) -> bool {
        self.may_repeat(ticket) && !self.holds_up_data(ticket)
    }

    /// Whether a request can be sent again without a later write having overtaken it.
    fn may_repeat(&self, ticket: Ticket) -> bool {
        let Label { slot, is_write, .. } = self.label(ticket);
        let is_overtaken = || self.behind(ticket).any(|it| it.is_write && it.slot == slot);
        !(is_write || self.is_written(slot) && is_overtaken())
    }

    /// Whether a later request may get a large reply that cannot be fetched again. That would
    /// have to be kept for as long as this one is put off.
    fn holds_up_data(&self, ticket: Ticket) -> bool {
        let mut written_later = HashSet::new();
        self.hazards.has_writes()
            && self.behind(ticket).rev().any(|label| match label.command {
                Some(command) if label.is_write => {
                    written_later.insert(label.slot);
                    command.flags.returns_data
                }
                Some(_) => written_later.contains(&label.slot),
                None => false,
            })
    }

    fn behind(&self, ticket: Ticket) -> impl DoubleEndedIterator<Item = Label> {
        (ticket + 1..self.tickets().end).map(|it| self.label(it))
    }

    /// Gives a place its reply, and writes out all that are now in order.
    #[inline(always)]
    pub fn fill(&mut self, ticket: Ticket, reply: Piece<'_>, out: &impl Output) -> Progress {
        self.window.note_reply(reply.len());
        let progress = self.replies.fill(ticket, reply, reply.starts_with(b"-"), out);
        self.write_ready(out);
        progress
    }

    /// Like [`Self::fill`], for a success. It leaves the replies behind it to [`Self::write_ready`].
    #[inline(always)]
    pub fn fill_one_of_many(
        &mut self,
        ticket: Ticket,
        reply: Piece<'_>,
        out: &impl Output,
    ) -> Progress {
        self.window.note_reply(reply.len());
        self.replies.fill(ticket, reply, false, out)
    }

    #[inline(always)]
    pub fn write_ready(&mut self, out: &impl Output) {
        self.replies.write_ready(out);
    }

    /// Adds a frame that is ready now, behind every reply that is on its way.
    pub fn append(&mut self, frame: Piece<'_>, out: &impl Output) {
        self.replies.append(frame, out);
    }
}

/// Recovering.
impl Pipeline {
    /// Only with nothing in flight is it known what each request did.
    #[inline]
    pub fn is_ripe_for_recovery(&self) -> bool {
        self.in_flight == 0 && self.recovery.as_ref().is_some_and(|it| !it.has_begun())
    }

    pub fn begin_recovery(&mut self, decode: impl Fn(Label, Bytes) -> Call) {
        if let Some(recovery) = &mut self.recovery {
            for Message { ticket, request, began, .. } in
                self.messages.take().into_iter().flat_map(|it| it.queue)
            {
                recovery.add_held(Unsettled { ticket, request, fate: Fate::NotRun, began });
            }
            recovery.begin(|ticket| self.replies.label(ticket), decode);
        }
    }

    /// What to do next. `None` if that depends on a resend, or if recovery is over.
    pub fn poll_recovery(&mut self) -> Option<Action> {
        let recovery = self.recovery.as_mut()?;
        let action = recovery.poll();
        if recovery.is_over() {
            (self.recovery, self.first_unsettled, self.request_bytes) = (None, NONE, 0);
        }
        action
    }

    /// Takes a resend back, with the new fate of each of its steps.
    pub fn resent(&mut self, resend: Resend) {
        if let Some(recovery) = &mut self.recovery {
            recovery.resent(resend);
        }
    }
}

/// Its state, and waiting for a change.
impl Pipeline {
    #[inline]
    pub fn is_flowing(&self) -> bool {
        self.first_unsettled == NONE
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    /// The places whose replies are not out yet.
    pub fn tickets(&self) -> Range<Ticket> {
        self.replies.tickets()
    }

    #[inline]
    pub fn label(&self, ticket: Ticket) -> Label {
        self.replies.label(ticket)
    }

    #[inline]
    pub fn request_bytes(&self) -> usize {
        self.request_bytes
    }

    /// What its requests take beside their bytes. Those of a usual window are too few to count.
    #[inline]
    pub fn overhead(&self) -> usize {
        let has_grown = self.window.size() > USUAL_SIZE as usize;
        if has_grown { self.replies.len() * PLACE_BYTES } else { 0 }
    }

    /// The size of the replies that wait for earlier ones.
    #[inline]
    pub fn reply_bytes(&self) -> usize {
        self.replies.held_bytes()
    }

    /// Frees the memory that a burst left behind.
    pub fn shrink(&mut self) {
        self.replies.shrink();
        self.window.narrow();
    }

    /// Has the task woken when the next reply is out.
    pub fn await_reply(&mut self) {
        self.wake_below = self.replies.len();
    }

    /// Has the task woken when half of the places are free again.
    pub fn await_room(&mut self) {
        self.wake_below = self.replies.len().min(self.window.size()) / 2 + 1;
    }

    /// Has the task woken when all replies are out. Returns whether they are.
    pub fn await_drain(&mut self) -> bool {
        self.wake_below = usize::from(!self.is_empty());
        self.is_empty()
    }

    /// Whether the connection's task has something to do now.
    #[inline]
    pub fn take_wake(&mut self) -> bool {
        let is_due = self.replies.len() < self.wake_below
            || self.is_ripe_for_recovery()
            || self.has_due_message();
        if is_due {
            self.wake_below = 0;
        }
        is_due
    }
}
