//! What the clients of one thread share. It knows none of them.

pub mod allocator;
mod drops;
mod gate;
mod monitors;
mod shared;
mod slowlog;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use drops::DropReason;
pub use gate::Position;
pub use shared::Shared;
use tokio::sync::watch;
use tokio::task::spawn_local;

use self::slowlog::Gate;
use crate::command::{Command, CommandTable, DenyList};
use crate::config::ReadFrom;
use crate::execute::{self, Budget, Caller, Executor, Pressure, Snapshot};
use crate::metrics::Timing;

const THROTTLE_PERIOD: Duration = Duration::from_millis(5);
const WOKEN_AT_ONCE: usize = 128;

pub struct Worker {
    pub shared: Arc<Shared>,
    pub executor: Rc<Executor>,
    /// What a client starts as.
    pub anonymous: Caller,
    timings: Box<[OnceCell<Arc<Timing>>]>,
    unknown_timing: OnceCell<Arc<Timing>>,
    /// A read may go elsewhere than to its key's owner.
    pub detours_reads: Cell<bool>,
    /// `hot_keys.combine` is on, or has been, so that requests may still wait in a lane.
    pub combines: Cell<bool>,
    /// Either of the two, for reads and for writes.
    pub detours: [Cell<bool>; 2],
    /// The nodes hang up on large replies.
    pub nodes_have_limits: Cell<bool>,
    pub slowlog: Gate,
    pub gate: gate::Gate,
    /// Where requests are encoded anew.
    pub scratch: Cell<Vec<u8>>,
    /// Memory has been taken or freed that may be worth giving back.
    pub has_spike: Cell<bool>,
    /// As last seen, so that asking touches nothing shared.
    pub is_short_of_memory: Cell<bool>,
    /// Set when replies take far too much memory, to the bytes that do not count towards that.
    pub overload: watch::Sender<usize>,
    /// Clients that are not read from for want of memory.
    throttled: RefCell<Vec<Waker>>,
    pub is_draining: Cell<bool>,
}

impl Worker {
    pub fn start(shared: Arc<Shared>) -> Rc<Self> {
        let executor = execute::start(shared.services.clone());
        let worker = Rc::new(Self {
            shared,
            anonymous: executor.own_caller(),
            timings: vec![OnceCell::new(); CommandTable::CAPACITY].into(),
            unknown_timing: OnceCell::new(),
            detours_reads: Cell::new(false),
            combines: Cell::new(false),
            detours: Default::default(),
            nodes_have_limits: Cell::new(false),
            slowlog: Gate::default(),
            gate: Default::default(),
            scratch: Cell::default(),
            has_spike: Cell::new(false),
            is_short_of_memory: Cell::new(false),
            overload: watch::Sender::new(0),
            throttled: RefCell::default(),
            is_draining: Cell::new(false),
            executor,
        });
        let (executor, listener) = (&worker.executor, Rc::downgrade(&worker));
        executor.cluster.reactor.pace_thread();
        executor.cluster.keep_to(worker.budget());
        executor.on_new_snapshot(move |new| listener.upgrade().iter().for_each(|it| it.adopt(new)));
        worker
    }

    fn adopt(&self, snapshot: &Snapshot) {
        let settings = &snapshot.settings;
        allocator::adapt_to(self.budget());
        self.nodes_have_limits.set(self.executor.cluster.client_memory().is_some());
        self.detours_reads
            .set(self.executor.spreads_hot_keys || settings.cluster.read_from != ReadFrom::Master);
        self.combines.update(|combines| combines || settings.hot_keys.combine);
        // Copies, the cache and lanes go by stored names, which a standalone server's databases share.
        if snapshot.view.is_standalone {
            self.detours_reads.set(false);
        }
        self.detours[0].set(self.combines.get() || self.detours_reads.get());
        self.detours[1].set(self.combines.get());
        self.executor.cluster.reactor.pacer.set_limit(settings.batch_interval);
        self.executor.cluster.reactor.fit_spares_to(settings.clients.memory_limit);
        self.slowlog.renew(&settings.clients);
        let denied = DenyList(&settings.clients.deny);
        if snapshot.view.is_ready && !denied.0.is_empty() {
            denied
                .doubts(snapshot.view.commands.all())
                .into_iter()
                .for_each(|it| self.executor.services.warn_once(it));
        }
    }

    /// Microseconds, read once per turn.
    #[inline]
    pub fn now(&self) -> u64 {
        self.executor.cluster.reactor.now()
    }

    /// The time that has passed since a moment on [`Self::now`]'s clock.
    pub fn since(&self, moment: u64) -> Duration {
        Duration::from_micros(self.now().saturating_sub(moment))
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.shared.services.budget
    }

    pub fn note_pressure(&self) {
        self.is_short_of_memory.set(self.budget().pressure() >= Pressure::High);
    }

    /// Wakes a throttled client in a moment. Many of them take turns.
    pub fn retry_soon(self: &Rc<Self>, task: &Waker) {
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

    #[inline]
    pub fn timing(&self, command: &Command) -> &Timing {
        self.timings[command.index].get_or_init(|| self.create_timing(&command.name))
    }

    /// Counts an error on its way to a client, by its code.
    #[cold]
    pub fn note_error(&self, reply: &[u8]) {
        // The reply to a fan-out's last part may be another than the one that failed.
        let error = if reply.starts_with(b"-") { reply } else { b"-ERR" };
        self.shared.services.discovery.metrics.errors.note(error);
    }

    /// All unknown commands share one label, which keeps the number of series bounded.
    pub fn timing_of(&self, command: Option<&Command>) -> &Timing {
        match command {
            Some(command) => self.timing(command),
            None => self.unknown_timing.get_or_init(|| self.create_timing("unknown")),
        }
    }

    #[cold]
    fn create_timing(&self, name: &str) -> Arc<Timing> {
        self.shared.services.discovery.metrics.commands.create(name.to_owned())
    }
}
