//! What the workers share about their clients.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use tokio::time::Instant;

use super::drops::DropReason;
use super::monitors::Monitors;
use super::slowlog::SlowLog;
use crate::execute::Services;

pub struct Shared {
    pub services: Arc<Services>,
    pub last_id: AtomicU64,
    pub started: Instant,
    /// A client may go on sending although the memory limit is reached.
    pub has_privileged: AtomicBool,
    pub monitors: Monitors,
    pub slowlog: SlowLog,
    pub connected: AtomicU64,
    pub blocked: IntGauge,
    pub auth_failures: IntCounter,
    dropped: IntCounterVec,
}

impl Shared {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        let metrics = services.discovery.metrics.clone();
        let dropped = metrics.counters_by(
            "clients_dropped_total",
            "Clients that the proxy disconnected.",
            "reason",
            &DropReason::ALL.map(|reason| reason.describe().0),
        );
        Arc::new(Self {
            services,
            last_id: AtomicU64::new(0),
            started: Instant::now(),
            has_privileged: AtomicBool::new(false),
            monitors: Monitors::default(),
            slowlog: SlowLog::default(),
            connected: AtomicU64::new(0),
            blocked: metrics.gauge("blocked_clients", "Clients whose command waits for data."),
            auth_failures: metrics.counter("auth_failures_total", "Credentials that were refused."),
            dropped,
        })
    }

    pub fn count_drop(&self, reason: DropReason) {
        self.dropped.with_label_values(&[reason.describe().0]).inc();
    }
}
