//! What the workers share about their clients.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::monitor::Monitors;
use super::slowlog::SlowLog;
use super::sweep::Reason;
use super::{Client, Worker};
use crate::execute::Services;

/// A question from a client of any worker. Each client has at most one open.
pub(super) type Errand = Box<dyn FnOnce(&Worker) + Send>;

/// What the workers share about clients.
pub struct Clients {
    pub(super) services: Arc<Services>,
    pub(super) last_id: AtomicU64,
    mailboxes: Mutex<Vec<mpsc::UnboundedSender<Errand>>>,
    pub(super) started: Instant,
    /// The id of the client that may go on sending although the memory limit is reached.
    pub(super) privileged: AtomicU64,
    pub(super) monitors: Monitors,
    pub(super) slowlog: SlowLog,
    pub(super) connected: AtomicU64,
    pub(super) blocked: IntGauge,
    pub(super) auth_failures: IntCounter,
    dropped: IntCounterVec,
}

impl Clients {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        let metrics = services.discovery.metrics.clone();
        let dropped = metrics.counters_by(
            "clients_dropped_total",
            "Clients that the proxy disconnected.",
            "reason",
            &Reason::ALL.map(|reason| reason.describe().0),
        );
        Arc::new(Self {
            services,
            last_id: AtomicU64::new(0),
            mailboxes: Mutex::default(),
            started: Instant::now(),
            privileged: AtomicU64::new(0),
            monitors: Monitors::default(),
            slowlog: SlowLog::default(),
            connected: AtomicU64::new(0),
            blocked: metrics.gauge("blocked_clients", "Clients whose command waits for data."),
            auth_failures: metrics.counter("auth_failures_total", "Credentials that were refused."),
            dropped,
        })
    }

    pub(super) fn open_mailbox(&self) -> mpsc::UnboundedReceiver<Errand> {
        let (mailbox, errands) = mpsc::unbounded_channel();
        self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner).push(mailbox);
        errands
    }

    pub(super) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn count_drop(&self, reason: Reason) {
        self.dropped.with_label_values(&[reason.describe().0]).inc();
    }

    /// Runs `visit` on every client of every worker, and collects what it returns.
    pub(super) async fn survey<T: Send + 'static>(
        &self,
        visit: impl Fn(&Client) -> Option<T> + Send + Sync + 'static,
    ) -> Vec<T> {
        self.ask_workers(move |worker| {
            let mut found = Vec::new();
            worker.each_client(|client| found.extend(visit(client)));
            found
        })
        .await
    }

    /// Runs `ask` on every worker, and collects what it returns.
    pub(super) async fn ask_workers<T, Found: IntoIterator<Item = T> + Send + 'static>(
        &self,
        ask: impl Fn(&Worker) -> Found + Send + Sync + 'static,
    ) -> Vec<T> {
        let (ask, (sender, mut answers)) = (Arc::new(ask), mpsc::unbounded_channel());
        for mailbox in self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let (ask, sender) = (ask.clone(), sender.clone());
            // A worker that has stopped has no clients, and an asker that has gone no interest.
            let _ = mailbox.send(Box::new(move |worker| drop(sender.send(ask(worker)))));
        }
        drop(sender);
        let mut all = Vec::new();
        while let Some(found) = answers.recv().await {
            all.extend(found);
        }
        all
    }
}
