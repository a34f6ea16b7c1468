//! A client: a socket, and the parts that each own one kind of its state.

mod lanes;
mod monitor;
mod session;
mod subscriptions;
mod tracking;
mod transaction;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

pub use lanes::Queued;
pub use session::{Session, approve, client_name};

use self::monitor::Monitor;
use self::subscriptions::Subscriber;
use self::tracking::Tracking;
use self::transaction::Transaction;
use super::ordering::Label;
use super::socket::Socket;
use super::worker::Worker;
use crate::command::{Call, Command};
use crate::execute::wait::WriteLog;
use crate::execute::{Context, Finished};
use crate::net::Piece;
use crate::resp::Reply;

pub struct Client {
    pub socket: Rc<Socket>,
    pub session: Rc<Session>,
    pub transaction: Transaction,
    pub subscriber: Rc<Subscriber>,
    pub tracking: Tracking,
    pub monitor: Monitor,
    pub writes: WriteLog,
    pub lanes: lanes::Lanes,
    pub last_command: Cell<Option<&'static Command>>,
    /// What its forwarded requests were sent with.
    sent_with: RefCell<Context>,
}

impl Client {
    pub fn new(socket: Rc<Socket>) -> Rc<Self> {
        let session = Session::new(&socket.worker.anonymous);
        Rc::new(Self {
            transaction: Transaction::new(socket.clone()),
            subscriber: Subscriber::new(socket.clone(), session.clone()),
            tracking: Tracking::default(),
            monitor: Monitor::default(),
            writes: WriteLog::default(),
            lanes: Default::default(),
            last_command: Cell::new(None),
            sent_with: RefCell::new(session.context(false)),
            socket,
            session,
        })
    }

    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        &self.socket.worker
    }

    /// For a request that starts now.
    #[inline]
    pub fn context(&self) -> Context {
        self.session.context(self.tracking.is_on())
    }

    /// The context of the requests in flight.
    #[inline]
    pub fn sent_with(&self) -> Ref<'_, Context> {
        self.sent_with.borrow()
    }

    /// Takes the context for the next requests to forward, unless those before are still being sent.
    #[inline]
    pub fn renew_context(&self) {
        if let Ok(mut context) = self.sent_with.try_borrow_mut() {
            *context = self.context();
        }
    }

    /// Whether no state of the client has a say in how a command is served.
    #[inline]
    pub fn is_plain(&self) -> bool {
        let (session, subscriber) = (&self.session, &self.subscriber);
        session.is_authenticated()
            && !(session.is_silent() || self.monitor.is_on() || self.tracking.is_on())
            && !(self.transaction.is_open() || subscriber.is_confined() || subscriber.is_changing())
    }

    /// Whether its reads may be served by a replica, a hot key's copy or the cache.
    pub fn may_detour(&self) -> bool {
        !self.tracking.is_on() && !self.transaction.is_watching()
    }

    /// Tells tracking, hot keys and INFO about a prepared call.
    pub fn before_sending(&self, context: &Context, call: &Call) {
        self.tracking.track(context, call);
        context.before_sending(call);
    }

    /// Tells hot keys and WAIT that a request has finished, before the client is told. Tracking
    /// learns of writes from the nodes, which also see those of other proxies.
    #[inline(always)]
    pub fn after_running(&self, finished: Finished<'_>) {
        self.worker().anonymous.after_running(&self.writes, finished);
    }

    /// Call it after each command, once the reply has its place.
    pub fn conclude(&self, command: &Command) {
        if self.tracking.is_on() {
            self.tracking.conclude(!self.transaction.is_open() && !command.flags.about_client);
        }
    }

    pub fn reply_at_once(&self, label: Label, reply: Reply) {
        self.worker().timing_of(label.command).record(0, reply.is_error());
        if reply.is_error() {
            self.worker().note_error(reply.raw());
        }
        if !label.is_silent {
            self.socket.append(Piece::of(reply.raw()));
        }
    }

    pub fn log_slow<'a>(
        &self,
        command: &Command,
        args: impl Iterator<Item = &'a [u8]>,
        micros: u64,
    ) {
        let (worker, args) = (self.worker(), Vec::from_iter(command.without_secrets(args)));
        let (address, name) = (self.socket.peer.to_string(), self.session.names().client);
        let length = worker.executor.snapshot().settings.clients.slowlog_length;
        worker.shared.slowlog.add(&args, micros, [&address, &name], length);
    }

    /// Gives up everything that the client holds outside its session.
    pub fn release(&self) {
        self.transaction.end();
        self.subscriber.end();
        self.tracking.end();
        self.monitor.end(&self.socket);
    }
}
