//! A client as a subscriber: its channels, and its commands that change them.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use bytes::Bytes;

use super::session::{Session, approve};
use crate::client::ordering::{Label, Ticket, Way};
use crate::client::socket::Socket;
use crate::client::worker::DropReason;
use crate::command::{Call, PubSub};
use crate::execute::Context;
use crate::execute::pubsub::{Address, Change, Family, Inbox, Recipient, Subscriptions};
use crate::net::Piece;
use crate::resp::{Protocol, Reply};

pub struct Subscriber {
    socket: Rc<Socket>,
    session: Rc<Session>,
    held: RefCell<Option<Rc<Subscriptions>>>,
    /// Commands that have yet to be answered.
    pending: Cell<u32>,
    /// Counts the commands, so that one can tell whether another has followed it.
    begun: Cell<u32>,
    /// Present once another client has redirected its invalidations to this one.
    inbox: OnceCell<Inbox>,
}

impl Subscriber {
    pub fn new(socket: Rc<Socket>, session: Rc<Session>) -> Rc<Self> {
        let (held, pending, begun, inbox) = Default::default();
        Rc::new(Self { socket, session, held, pending, begun, inbox })
    }

    #[inline]
    fn held(&self) -> Option<Rc<Subscriptions>> {
        self.held.borrow().clone()
    }

    /// Channels, patterns and sharded channels.
    pub fn counts(&self) -> [usize; 3] {
        self.held().map_or([0; 3], |held| Family::ALL.map(|family| held.count(family)))
    }

    #[inline]
    pub fn is_subscribed(&self) -> bool {
        self.held().is_some() && self.counts() != [0; 3]
    }

    /// RESP2 cannot tell a message from a reply, so a subscriber may send few commands.
    #[inline]
    pub fn is_confined(&self) -> bool {
        self.is_subscribed() && self.protocol() == Protocol::Resp2
    }

    /// While this is so, other commands must wait.
    #[inline]
    pub fn is_changing(&self) -> bool {
        self.pending.get() > 0
    }

    pub fn may_change_more(&self) -> bool {
        self.is_changing() && self.held().is_none_or(|held| !held.is_busy())
    }

    pub fn confirmed_names(&self, family: Family) -> Option<Vec<Bytes>> {
        Some(self.held()?.confirmed_names(family))
    }

    /// Where other clients send the invalidations that they redirect to this one.
    pub fn address(self: &Rc<Self>) -> Address {
        self.inbox.get_or_init(|| Inbox::open(Rc::<Self>::downgrade(self))).address.clone()
    }

    /// Such commands are pipelined with one another, and with nothing else. Returns false if it
    /// must wait until the earlier requests have been answered.
    pub fn change(self: &Rc<Self>, context: &Context, kind: PubSub, call: Call) -> bool {
        if !self.may_change_more() && !self.socket.pipeline(|it| it.is_empty()) {
            return false;
        }
        let ticket = self.socket.pipeline(|it| it.reserve(Label::default(), Way::Plain));
        let change = self.begin(kind, &call);
        self.pending.update(|count| count + 1);
        self.begun.update(|count| count.wrapping_add(1));
        let answer = self.clone().answer(context.clone(), change, call, ticket, self.begun.get());
        tokio::task::spawn_local(answer);
        true
    }

    /// Inside EXEC. The reply may hold several frames.
    pub async fn change_now(self: &Rc<Self>, kind: PubSub, call: &Call) -> Reply {
        let change = self.begin(kind, call);
        let is_subscribe = change.is_subscribe();
        let (reply, messages) = change.finish().await.unwrap_or_else(|error| (error, Vec::new()));
        if is_subscribe && !messages.is_empty() {
            self.socket.push(Piece::of(&messages.into()));
        }
        reply
    }

    /// On RESET and disconnecting.
    pub fn end(&self) {
        self.held.take();
    }

    fn begin(self: &Rc<Self>, kind: PubSub, call: &Call) -> Change {
        let create = || {
            Subscriptions::new(self.socket.worker.executor.hub.clone(), Rc::<Self>::downgrade(self))
        };
        let held = self.held.borrow_mut().get_or_insert_with(create).clone();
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

    async fn answer(
        self: Rc<Self>,
        context: Context,
        change: Change,
        call: Call,
        ticket: Ticket,
        number: u32,
    ) {
        let (socket, worker) = (&self.socket, &self.socket.worker);
        let began = worker.now();
        let frames = async {
            if !change.is_subscribe() {
                let (confirmations, messages) = change.finish().await?;
                return Ok([&messages[..], confirmations.raw()].concat());
            }
            approve(&context, &call).await?;
            let (confirmations, messages) = change.finish().await?;
            Ok([&confirmations.raw()[..], &messages].concat())
        };
        let reply = frames.await.map_or_else(|error: Reply| error, Reply::from_raw);
        // The later commands have been worked out as if this one had succeeded.
        if reply.is_error() && self.begun.get() != number {
            socket.close_after_replies();
        }
        self.pending.update(|count| count - 1);
        worker.timing(call.command).record(worker.now() - began, reply.is_error());
        socket.fill(ticket, Piece::of(reply.raw()));
        socket.task.wake_by_ref();
    }
}

impl Recipient for Subscriber {
    fn protocol(&self) -> Protocol {
        self.session.protocol.get()
    }

    fn send(&self, frame: &Reply) {
        self.socket.push(Piece::of(frame.raw()));
    }

    fn takes_pushes(&self) -> bool {
        self.protocol() == Protocol::Resp3 || self.is_subscribed()
    }

    fn disconnect(&self) {
        if self.socket.is_open() {
            self.socket.note_drop(DropReason::MissedMessages);
            self.socket.close_after_replies();
        }
    }
}
