//! A client's subscriptions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;

use super::dispatch::Flow;
use super::order::{Label, Ticket};
use super::sweep::Reason;
use super::{Client, Life};
use crate::command::{Call, PubSub};
use crate::execute::pubsub::{Change, Family, Recipient, Subscriptions};
use crate::net::Piece;
use crate::resp::{Protocol, Reply};

/// Their replies are small, so far more may be in flight than forwarded requests.
const MAX_PENDING_CHANGES: u32 = 4096;

#[derive(Default)]
pub(super) struct State {
    held: RefCell<Option<Rc<Subscriptions>>>,
    /// Commands that have yet to be answered.
    pending: Cell<u32>,
    /// Counts the commands, so that one can tell whether another has followed it.
    begun: Cell<u32>,
}

impl Client {
    /// Channels, patterns and sharded channels.
    pub(super) fn subscription_counts(&self) -> [usize; 3] {
        let held = self.subscriptions.held.borrow();
        held.as_ref().map_or([0; 3], |it| Family::ALL.map(|family| it.count(family)))
    }

    /// While this is so, other commands must wait.
    pub(super) fn is_changing_subscriptions(&self) -> bool {
        self.subscriptions.pending.get() > 0
    }

    pub(super) fn may_change_more_subscriptions(&self) -> bool {
        (1..MAX_PENDING_CHANGES).contains(&self.subscriptions.pending.get())
            && self.subscriptions.held.borrow().as_ref().is_none_or(|held| !held.is_busy())
    }

    /// Such commands are pipelined with one another, and with nothing else.
    pub(super) fn change_subscriptions(self: &Rc<Self>, kind: PubSub, call: Call) -> Flow {
        if !self.is_changing_subscriptions() && !self.pipeline.borrow().order.is_empty() {
            return Flow::Park;
        }
        let ticket = self.pipeline.borrow_mut().order.reserve(Label::default());
        let (change, state) = (self.begin_change(kind, &call), &self.subscriptions);
        state.pending.set(state.pending.get() + 1);
        state.begun.set(state.begun.get().wrapping_add(1));
        self.refresh_mode();
        let number = state.begun.get();
        tokio::task::spawn_local(self.clone().answer_change(change, call, ticket, number));
        Flow::Next
    }

    /// Inside EXEC. The reply may hold several frames.
    pub(super) async fn subscription_command(self: &Rc<Self>, kind: PubSub, call: &Call) -> Reply {
        let change = self.begin_change(kind, call);
        let is_subscribe = change.is_subscribe();
        let (reply, messages) = change.finish().await.unwrap_or_else(|error| (error, Vec::new()));
        if is_subscribe && !messages.is_empty() {
            self.push(Piece::of(&messages.into()));
        }
        reply
    }

    /// On RESET and disconnecting.
    pub(super) fn end_subscriptions(&self) {
        self.subscriptions.held.take();
    }

    fn begin_change(self: &Rc<Self>, kind: PubSub, call: &Call) -> Change {
        let create =
            || Subscriptions::new(self.worker.executor.hub.clone(), Rc::<Self>::downgrade(self));
        let held = self.subscriptions.held.borrow_mut().get_or_insert_with(create).clone();
        let (protocol, names) = (self.protocol(), Vec::from_iter(call.view().args().skip(1)));
        match kind {
            PubSub::Subscribe => held.subscribe(protocol, Family::Channel, &names),
            PubSub::PatternSubscribe => held.subscribe(protocol, Family::Pattern, &names),
            PubSub::ShardSubscribe => held.subscribe(protocol, Family::Shard, &names),
            PubSub::Unsubscribe => held.unsubscribe(protocol, Family::Channel, &names),
            PubSub::PatternUnsubscribe => held.unsubscribe(protocol, Family::Pattern, &names),
            PubSub::ShardUnsubscribe => held.unsubscribe(protocol, Family::Shard, &names),
        }
    }

    async fn answer_change(
        self: Rc<Self>,
        change: Change,
        call: Call,
        ticket: Ticket,
        number: u32,
    ) {
        let (began, state) = (self.worker.now(), &self.subscriptions);
        let frames = async {
            if !change.is_subscribe() {
                let (confirmations, messages) = change.finish().await?;
                return Ok([&messages[..], confirmations.raw()].concat());
            }
            self.approve(&call).await?;
            let (confirmations, messages) = change.finish().await?;
            Ok([&confirmations.raw()[..], &messages].concat())
        };
        let reply = frames.await.map_or_else(|error: Reply| error, Reply::from_raw);
        // The later commands have been worked out as if this one had succeeded.
        if reply.is_error() && state.begun.get() != number {
            self.close_after_replies();
        }
        state.pending.set(state.pending.get() - 1);
        self.refresh_mode();
        self.worker.timing(call.command).record(self.worker.now() - began, reply.is_error());
        self.pipeline.borrow_mut().order.fill(ticket, Piece::of(reply.raw()), &self.wire);
        self.task.wake_by_ref();
    }

    /// The cluster user that it acts as, and its subscriptions of one family.
    pub(super) fn subscribed_as(&self, family: Family) -> Option<(Vec<u8>, Vec<Bytes>)> {
        let names = self.subscriptions.held.borrow().as_ref()?.confirmed_names(family);
        Some((self.session.borrow().user.as_ref()?.username.clone(), names))
    }
}

impl Recipient for Client {
    fn protocol(&self) -> Protocol {
        Client::protocol(self)
    }

    fn send(&self, frame: &Reply) {
        self.push(Piece::of(frame.raw()));
    }

    fn takes_pushes(&self) -> bool {
        self.protocol() == Protocol::Resp3 || self.is_subscribed()
    }

    fn disconnect(&self) {
        if self.life.get() == Life::Open {
            self.note_drop(Reason::MissedMessages);
            self.close_after_replies();
        }
    }
}
