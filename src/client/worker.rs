//! The clients of one thread, and what they share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::session::Session;
use super::shared::{Clients, Errand};
use super::slowlog::Gate;
use super::{Client, Peer};
use crate::command::{Command, CommandTable, DenyList};
use crate::config::ReadFrom;
use crate::execute::{self, Caller, Executor, Pressure, Snapshot};
use crate::metrics::Timing;
use crate::net::{Stream, Wire};

/// The end of a drain that is kept for ending blocked commands cleanly, at most.
const DRAIN_RESERVE: Duration = Duration::from_secs(1);
const THROTTLE_PERIOD: Duration = Duration::from_millis(5);
const WOKEN_AT_ONCE: usize = 128;

/// The clients of one thread.
pub struct Worker {
    pub(super) clients: Arc<Clients>,
    pub(super) executor: Rc<Executor>,
    /// The context that a client starts with.
    pub(super) anonymous: Caller,
    pub(super) members: RefCell<BTreeMap<u64, Rc<Client>>>,

    timings: Box<[OnceCell<Arc<Timing>>]>,
    unknown_timing: OnceCell<Arc<Timing>>,

    detours_reads: Cell<bool>,
    /// The nodes hang up on large replies, so reads have links of their own.
    pub(super) parts_reads: Cell<bool>,
    pub(super) slowlog: Gate,
    /// Where the parts of a fan-out are encoded.
    pub(super) scratch: Cell<Vec<u8>>,

    has_spike: Cell<bool>,
    is_short_of_memory: Cell<bool>,
    /// Clients that are not read from for want of memory.
    throttled: RefCell<Vec<Waker>>,
    is_draining: Cell<bool>,
    emptied: Notify,
}

impl Worker {
    /// Call once on each worker thread, inside its local runtime.
    pub fn start(clients: Arc<Clients>) -> Rc<Self> {
        let executor = execute::start(clients.services.clone());
        let errands = clients.open_mailbox();
        let worker = Rc::new(Self {
            clients,
            anonymous: executor.own_caller(),
            members: RefCell::default(),

            timings: vec![OnceCell::new(); CommandTable::CAPACITY].into(),
            unknown_timing: OnceCell::new(),

            detours_reads: Cell::new(false),
            parts_reads: Cell::new(false),
            slowlog: Gate::default(),
            scratch: Cell::default(),

            has_spike: Cell::new(false),
            is_short_of_memory: Cell::new(false),
            throttled: RefCell::default(),
            is_draining: Cell::new(false),
            emptied: Notify::new(),
            executor,
        });

        worker.executor.cluster.reactor.pace_thread();
        let listener = Rc::downgrade(&worker);
        worker
            .executor
            .on_new_snapshot(move |new| listener.upgrade().iter().for_each(|it| it.adopt(new)));
        spawn_local(worker.clone().attend(errands));
        spawn_local(worker.clone().keep_sweeping());
        spawn_local(worker.clone().keep_verifying_users());
        spawn_local(worker.clone().keep_checking_subscribers());
        worker
    }

    /// Serves an admitted connection to its end. Run it in a task of its own.
    pub async fn serve(self: Rc<Self>, stream: Stream, peer: Peer) {
        let wire = Wire::new(self.executor.cluster.reactor.clone());
        wire.attach(stream).await;
        let task = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let client = Client::new(self.clone(), peer, wire, task);
        self.members.borrow_mut().insert(client.id, client.clone());
        self.clients.connected.fetch_add(1, Relaxed);

        let mut connection = Connection::new(client.clone());
        std::future::poll_fn(|cx| connection.poll(cx)).await;

        client.release_features();
        client.kill();
        client.charge(0);
        self.clients.connected.fetch_sub(1, Relaxed);
        self.members.borrow_mut().remove(&client.id);
        self.note_spike();
        if self.members.borrow().is_empty() {
            self.emptied.notify_waiters();
        }
    }

    /// Closes each client once it has nothing in flight, and all of them by `deadline`.
    pub async fn drain(&self, deadline: Instant) {
        let reserve = (deadline.saturating_duration_since(Instant::now()) / 5).min(DRAIN_RESERVE);
        self.is_draining.set(true);
        self.each_client(|client| client.task.wake_by_ref());
        self.wait_until_empty(deadline - reserve).await;
        self.each_client(Client::close_after_replies);
        self.wait_until_empty(deadline).await;
        self.each_client(Client::kill);
    }

    async fn wait_until_empty(&self, deadline: Instant) {
        while !self.members.borrow().is_empty() {
            if timeout_at(deadline, self.emptied.notified()).await.is_err() {
                return;
            }
        }
    }

    async fn attend(self: Rc<Self>, mut errands: mpsc::UnboundedReceiver<Errand>) {
        while let Some(errand) = errands.recv().await {
            errand(&self);
        }
    }

    #[inline]
    pub(super) fn snapshot(&self) -> Rc<Snapshot> {
        self.executor.snapshot()
    }

    fn adopt(&self, snapshot: &Snapshot) {
        let settings = &snapshot.settings;
        let budget = self.executor.services.budget.clone();
        super::allocator::adapt_to(&budget);
        let has_memory = move |bytes| budget.pressure_with(bytes as i64 / 2) == Pressure::None;
        self.executor.cluster.set_reply_room(settings.clients.memory_limit / 16, has_memory);
        self.parts_reads.set(self.executor.cluster.client_memory().is_some());
        self.detours_reads
            .set(self.executor.spreads_hot_keys || settings.cluster.read_from != ReadFrom::Master);
        self.executor.cluster.reactor.pacer.set_limit(settings.batch_interval);
        self.slowlog.renew(&settings.clients);
        let denied = DenyList(&settings.clients.deny);
        if snapshot.view.is_ready && !denied.0.is_empty() {
            denied
                .doubts(snapshot.view.commands.all())
                .into_iter()
                .for_each(|it| self.executor.services.warn_once(it));
        }
    }

    /// From the live settings, by which the client was admitted; the snapshot may lag a reload.
    pub(super) fn new_session(&self) -> Session {
        Session::new(&self.clients.services.settings.borrow().clients)
    }

    /// Visits the clients that are still connected, in the order of their ids.
    pub(super) fn each_client(&self, mut visit: impl FnMut(&Client)) {
        let members = self.members.borrow();
        members.values().filter(|it| it.life.get() != super::Life::Killed).for_each(|it| visit(it));
    }

    /// Microseconds, read once per turn.
    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.executor.cluster.reactor.now()
    }

    /// Whether a read may go elsewhere than to its key's owner.
    #[inline]
    pub(super) fn detours_reads(&self) -> bool {
        self.detours_reads.get()
    }

    #[inline]
    pub(super) fn is_draining(&self) -> bool {
        self.is_draining.get()
    }

    /// Memory has been taken or freed that may be worth giving back.
    pub(super) fn note_spike(&self) {
        self.has_spike.set(true);
    }

    pub(super) fn note_pressure(&self, pressure: Pressure) {
        self.is_short_of_memory.set(pressure >= Pressure::High);
    }

    /// As last seen, so that asking touches nothing shared.
    #[inline]
    pub(super) fn is_short_of_memory(&self) -> bool {
        self.is_short_of_memory.get()
    }

    /// Wakes a throttled client in a moment. Many of them take turns.
    pub(super) fn retry_soon(self: &Rc<Self>, task: &Waker) {
        let (mut throttled, worker) = (self.throttled.borrow_mut(), self.clone());
        throttled.push(task.clone());
        if throttled.len() > 1 {
            return;
        }
        spawn_local(async move {
            while !worker.throttled.borrow().is_empty() {
                tokio::time::sleep(THROTTLE_PERIOD).await;
                let mut throttled = worker.throttled.borrow_mut();
                let count = throttled.len().min(WOKEN_AT_ONCE);
                throttled.drain(..count).for_each(Waker::wake);
            }
        });
    }

    pub(super) fn take_spike(&self) -> bool {
        self.has_spike.take()
    }

    #[inline]
    pub(super) fn timing(&self, command: &Command) -> &Timing {
        self.timings[command.index].get_or_init(|| self.create_timing(&command.name))
    }

    /// Counts an error on its way to a client, by its code.
    #[cold]
    pub(super) fn note_error(&self, reply: &[u8]) {
        // The reply to a fan-out's last part may be another than the one that failed.
        let error = if reply.starts_with(b"-") { reply } else { b"-ERR" };
        self.clients.services.discovery.metrics.errors.note(error);
    }

    /// All unknown commands share one label, which keeps the number of series bounded.
    pub(super) fn timing_of(&self, command: Option<&Command>) -> &Timing {
        match command {
            Some(command) => self.timing(command),
            None => self.unknown_timing.get_or_init(|| self.create_timing("unknown")),
        }
    }

    #[cold]
    fn create_timing(&self, name: &str) -> Arc<Timing> {
        self.clients.services.discovery.metrics.commands.create(name.to_owned())
    }
}
