//! What the whole process knows about the cluster.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use tokio::sync::{Notify, watch};

use super::{Dialer, Topology};
use crate::command::CommandTable;
use crate::metrics::Metrics;
use crate::resp::{Limits, Reply};

const EVENTS_KEPT: usize = 50;

/// Replaced as a whole after every refresh.
#[derive(Clone, Default)]
pub struct View {
    /// Empty until the cluster has been reached.
    pub topology: Arc<Topology>,
    pub commands: Arc<CommandTable>,
    pub facts: Arc<ServerFacts>,
    /// Why the last refresh failed, or why the cluster cannot serve.
    pub problem: Option<String>,
    /// The cluster has been seen whole, and has not been out of reach for `cluster.hold` since.
    pub is_ready: bool,
}

/// Settings and properties of the node that the commands were learned from.
pub struct ServerFacts {
    /// Its reply to HELLO, in RESP2.
    pub greeting: Reply,
    /// Requests past these would make a node hang up on a shared connection.
    pub limits: Limits,
    pub node_timeout: Option<Duration>,
}

impl Default for ServerFacts {
    fn default() -> Self {
        Self { greeting: Reply::array(&[]), limits: Limits::NONE, node_timeout: None }
    }
}

pub struct Discovery {
    dialer: ArcSwap<Dialer>,
    pub(super) view: watch::Sender<Arc<View>>,
    pub(super) demand: Demand,
    events: Mutex<VecDeque<(SystemTime, String)>>,
    pub metrics: Arc<Metrics>,
    pub(super) counters: Counters,
}

/// What the workers ask of the refresher.
#[derive(Default)]
pub(super) struct Demand {
    pub soon: AtomicBool,
    pub urgent: AtomicBool,
    pub commands: AtomicBool,
    pub changed: Notify,
}

pub(super) struct Counters {
    pub redirects: IntCounterVec,
    pub held: IntGauge,
    pub holds: IntCounter,
    pub failures: IntCounterVec,
    pub connections: IntGaugeVec,
    pub leases: IntGauge,
    pub refreshes: IntCounterVec,
    pub changes: IntCounter,
}

impl Counters {
    fn new(metrics: &Metrics) -> Self {
        Self {
            redirects: metrics.counters_by(
                "redirects_total",
                "Redirects absorbed.",
                "kind",
                &["moved", "ask", "tryagain"],
            ),
            held: metrics
                .gauge("held_requests", "Requests or runs of requests that wait for their slot."),
            holds: metrics
                .counter("holds_total", "Times that a request began to wait for its slot."),
            failures: metrics.counters_by(
                "request_failures_total",
                "Requests that the proxy itself had to fail.",
                "reason",
                &["hold_expired", "outcome_unknown", "order", "leases", "user_revoked"],
            ),
            connections: metrics.gauges(
                "node_connections",
                "Shared connections to a node.",
                &["node"],
            ),
            leases: metrics
                .gauge("leased_connections", "Node connections lent to a single request."),
            refreshes: metrics.counters_by(
                "topology_refreshes_total",
                "Topology refreshes.",
                "result",
                &["ok", "failed"],
            ),
            changes: metrics.counter("topology_changes_total", "Refreshes that found a change."),
        }
    }
}

impl Discovery {
    pub fn new(dialer: Dialer, metrics: Arc<Metrics>) -> Arc<Self> {
        let problem = Some("the cluster has not been reached yet".into());
        Arc::new(Self {
            dialer: ArcSwap::from_pointee(dialer),
            view: watch::Sender::new(Arc::new(View { problem, ..View::default() })),
            demand: Demand::default(),
            events: Mutex::default(),
            counters: Counters::new(&metrics),
            metrics,
        })
    }

    pub fn dialer(&self) -> Arc<Dialer> {
        self.dialer.load_full()
    }

    /// New connections use the new settings; open ones stay.
    pub fn reconfigure(&self, dialer: Dialer) {
        self.dialer.store(Arc::new(dialer));
        self.refresh_soon();
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// The topology looks outdated, but nothing waits for it.
    pub fn refresh_soon(&self) {
        self.ask(&self.demand.soon);
    }

    /// Requests are waiting for the topology to change.
    pub fn refresh_urgently(&self) {
        self.ask(&self.demand.urgent);
    }

    /// A node knows a command that the table lacks.
    pub fn relearn_commands(&self) {
        self.demand.commands.store(true, Relaxed);
        self.refresh_urgently();
    }

    fn ask(&self, flag: &AtomicBool) {
        if !flag.swap(true, Relaxed) {
            self.demand.changed.notify_one();
        }
    }

    /// The latest changes to the cluster, oldest first.
    pub fn events(&self) -> Vec<(SystemTime, String)> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    pub(super) fn record_event(&self, text: String) {
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        if events.len() == EVENTS_KEPT {
            events.pop_front();
        }
        events.push_back((SystemTime::now(), text));
    }
}
