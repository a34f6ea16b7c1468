//! One client connection: its state, its local commands, dispatch and reply order.
//!
//! ```text
//! connection ─► dispatch ─┬─► forward ──► link ──► receive ─┬─► order ─► socket
//!  (reads, paces)         │                     (refused) ▼ │
//!                         │                          recovery
//!                         └─► operation (alone; local commands and `execute`) ─► order
//! ```
//!
//! Forwarded requests are pipelined. Anything else is an *operation*, which starts when the
//! client's earlier requests have been answered and holds back its later ones.

mod allocator;
mod auth;
mod budget;
mod connection;
mod dispatch;
mod forward;
mod hazards;
mod key_use;
mod local;
mod monitor;
mod operation;
mod order;
mod pipeline;
mod receive;
mod recovery;
mod rights;
mod roster;
mod session;
mod shared;
mod slowlog;
mod subscriptions;
mod sweep;
mod tracking;
mod transaction;
mod unknown;
mod worker;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;

pub use session::Peer;
pub use shared::Clients;
pub use worker::Worker;

use crate::cluster::Profile;
use crate::command::Command;
use crate::execute::wait::WriteLog;
use crate::execute::{Caller, Cause, Context, Interrupt};
use crate::net::{Piece, Wire};
use crate::resp::Protocol;
use dispatch::Lane;
use pipeline::Pipeline;
use session::{Replies, Session};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Open,
    /// Takes no more requests, and closes when its replies are out.
    Closing,
    /// The socket is closed. Requests that were taken still run to their end.
    Killed,
}

/// What the session's state means for each request, worked out when that state changes.
#[derive(Clone, Copy, Default)]
struct Mode {
    lane: Lane,
    maps_names: bool,
    /// Reads may be served by a replica.
    may_detour: bool,
    /// Reads may be served by a hot key's copies or the cache.
    may_spread: bool,
}

struct Client {
    id: u64,
    peer: Peer,
    worker: Rc<Worker>,
    wire: Rc<Wire>,
    /// Wakes the connection's task.
    task: Waker,
    life: Cell<Life>,
    mode: Cell<Mode>,
    context: RefCell<Caller>,
    session: RefCell<Session>,
    pipeline: RefCell<Pipeline>,
    last_command: Cell<Option<&'static Command>>,
    /// Present while a command waits for data.
    blocked: RefCell<Option<Rc<Interrupt>>>,
    writes: WriteLog,
    usage: budget::Usage,
    activity: sweep::Activity,
    transaction: transaction::State,
    subscriptions: subscriptions::State,
    tracking: tracking::State,
}

impl Client {
    fn new(worker: Rc<Worker>, peer: Peer, wire: Rc<Wire>, task: Waker) -> Rc<Self> {
        let client = Rc::new(Self {
            id: worker.clients.next_id(),
            peer,
            wire,
            task,
            life: Cell::new(Life::Open),
            mode: Cell::default(),
            context: RefCell::new(worker.anonymous.clone()),
            session: RefCell::new(worker.new_session()),
            pipeline: RefCell::default(),
            last_command: Cell::new(None),
            blocked: RefCell::new(None),
            writes: WriteLog::default(),
            usage: budget::Usage::default(),
            activity: sweep::Activity::new(worker.now()),
            transaction: transaction::State::default(),
            subscriptions: subscriptions::State::default(),
            tracking: tracking::State::default(),
            worker,
        });
        client.refresh_mode();
        client
    }

    fn context(&self) -> Context {
        self.context.borrow().context()
    }

    fn protocol(&self) -> Protocol {
        self.session.borrow().protocol
    }

    /// Brings the context and the mode in line with the session. Runs after each operation.
    fn refresh_mode(&self) {
        let (session, executor) = (self.session.borrow(), &self.worker.executor);
        let tracking = self.is_tracking();
        let profile = Profile { protocol: session.protocol, user: session.user.clone(), tracking };
        let mut context = self.context.borrow().clone();
        if context.gateway.profile != profile || context.gateway.is_revoked() {
            context.gateway = executor.cluster.gateway(&profile);
        }
        context.db = session.db;
        self.context.replace(context);

        let maps_names = !self.worker.snapshot().settings.keyspace.names.is_identity(session.db);
        let may_detour = !self.is_tracking() && !self.is_watching();
        let is_plain = session.is_authenticated
            && session.replies == Replies::On
            && !(session.is_monitor || self.is_tracking())
            && !(self.in_multi()
                || self.is_confined_to_pubsub()
                || self.is_changing_subscriptions());
        self.mode.set(Mode {
            lane: match (is_plain, maps_names) {
                (true, false) => Lane::Direct,
                (true, true) => Lane::Mapped,
                (false, _) => Lane::General,
            },
            maps_names,
            may_detour,
            may_spread: may_detour && session.user.is_none() && executor.hot_keys.spreads(),
        });
    }

    fn is_subscribed(&self) -> bool {
        self.subscription_counts() != [0; 3]
    }

    /// RESP2 cannot tell a message from a reply, so a subscriber may send few commands.
    fn is_confined_to_pubsub(&self) -> bool {
        self.protocol() == Protocol::Resp2 && self.is_subscribed()
    }

    /// Queues an encoded frame that answers no request, behind every reply that is on its way.
    /// Such frames cannot be slowed down, so a client that lets them pile up is dropped.
    fn push(&self, frame: Piece<'_>) {
        if self.life.get() != Life::Open {
            return;
        }
        let backlog = self.unread_output();
        if backlog >= budget::GRAIN && backlog >= self.push_limit() {
            return self.drop_for(sweep::Reason::SlowSubscriber);
        }
        self.pipeline.borrow_mut().order.append(frame, &self.wire);
        if backlog >= budget::GRAIN {
            self.account();
        }
    }

    /// Bytes that are ready for the client and that its socket has not taken.
    fn unread_output(&self) -> usize {
        self.wire.unsent() + self.pipeline.borrow().order.held_bytes()
    }

    /// Takes no more requests, and closes the connection once the replies are out.
    fn close_after_replies(&self) {
        if self.life.get() == Life::Open {
            self.life.set(Life::Closing);
            self.interrupt(Cause::ClientLeft);
            self.task.wake_by_ref();
        }
    }

    /// Closes the connection at once.
    fn kill(&self) {
        self.life.set(Life::Killed);
        self.interrupt(Cause::ClientLeft);
        self.wire.close();
    }

    /// Returns whether the client was waiting for data.
    fn interrupt(&self, cause: Cause) -> bool {
        self.blocked.borrow().as_ref().inspect(|interrupt| interrupt.raise(cause)).is_some()
    }

    /// Gives up everything that the client holds outside its session.
    fn release_features(&self) {
        self.end_transaction();
        self.end_subscriptions();
        self.end_tracking();
        self.end_monitoring();
    }
}
