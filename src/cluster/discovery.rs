//! What the whole process knows about the cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use dashmap::DashSet;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use tokio::sync::{Notify, watch};

use super::capacity::Capacity;
use super::events::Events;
use super::registry::Registry;
use super::{Dialer, Topology};
use crate::command::CommandTable;
use crate::metrics::Metrics;
use crate::resp::{Limits, Reply};

/// Replaced as a whole after every refresh.
#[derive(Clone, Default)]
pub struct View {
    /// Empty until the cluster has been reached.
    pub topology: Arc<Topology>,
    pub commands: Arc<CommandTable>,
    pub facts: Arc<ServerFacts>,
    /// Why the last refresh failed, or why the cluster cannot serve.
    pub problem: Option<String>,
    /// The cluster has been seen whole, and has not been unable to serve for `cluster.hold` since.
    pub is_ready: bool,
    /// The only node is a standalone server.
    pub is_standalone: bool,
}

/// A node raises a smaller `maxmemory-clients` to this.
const LEAST_CLIENT_MEMORY: usize = 128 << 10;

/// Settings and properties of the masters. They are read again with every routine refresh.
#[derive(Clone)]
pub struct ServerFacts {
    /// A reply to HELLO, in RESP2.
    pub greeting: Reply,
    /// Requests past these would make a node hang up on a shared connection.
    pub limits: Limits,
    pub node_timeout: Option<Duration>,
    /// The least of the limits, in bytes, at which a node ends a normal client's connection.
    pub client_memory: Option<usize>,
    /// `maxmemory`, in bytes.
    pub max_memory: Option<usize>,
    /// A master's error, if it refuses MULTI or EXEC to the proxy's own user.
    pub transaction_denial: Option<Reply>,
    /// The number of a standalone server's databases.
    pub databases: Option<u32>,
}

impl Default for ServerFacts {
    fn default() -> Self {
        Self { limits: Limits::NONE, ..Self::read(Reply::array(&[]), &Reply::array(&[])) }
    }
}

impl ServerFacts {
    pub(super) const QUESTION: &[&str] = &[
        "CONFIG",
        "GET",
        "proto-max-bulk-len",
        "client-query-buffer-limit",
        "cluster-node-timeout",
        "client-output-buffer-limit",
        "maxmemory",
        "maxmemory-clients",
    ];

    /// Managed services often forbid CONFIG, so the server's defaults stand in for its answer.
    pub(super) fn read(greeting: Reply, config: &Reply) -> Self {
        let text = |name| config.field(name).map(|value| value.text()).unwrap_or_default();
        let number = |name| positive(&text(name));
        let limit = |name, default: usize, most: usize| number(name).unwrap_or(default).min(most);
        let limits = Limits {
            argument_bytes: limit("proto-max-bulk-len", usize::MAX, Limits::NONE.argument_bytes),
            request_bytes: limit("client-query-buffer-limit", 1 << 30, Limits::NONE.request_bytes),
            ..Limits::NONE
        };
        let max_memory = number("maxmemory");
        let all_clients = match text("maxmemory-clients").strip_suffix('%') {
            Some(share) => max_memory
                .zip(positive(share))
                .map(|(all, share)| (all / 100).saturating_mul(share)),
            None => number("maxmemory-clients"),
        };
        let output = text("client-output-buffer-limit");
        let hard_and_soft = output.split(' ').skip_while(|word| *word != "normal").skip(1).take(2);
        let all_clients = all_clients.map(|bytes| bytes.max(LEAST_CLIENT_MEMORY));
        let client_memory = hard_and_soft.filter_map(positive).chain(all_clients).min();
        let node_timeout =
            number("cluster-node-timeout").map(|it| Duration::from_millis(it as u64));
        Self {
            greeting,
            limits,
            node_timeout,
            client_memory,
            max_memory,
            transaction_denial: None,
            databases: None,
        }
    }

    pub fn is_valkey(&self) -> bool {
        self.greeting.field("server").is_some_and(|server| server.text() == "valkey")
    }

    /// Orders servers by version, and then by their number of modules.
    pub fn rank(&self) -> (Vec<u32>, usize) {
        let field = |name| self.greeting.field(name);
        let version = field("version").map(|version| version.text()).unwrap_or_default();
        let modules = field("modules").map_or(0, |modules| modules.elements().count());
        (version.split('.').flat_map(str::parse).collect(), modules)
    }

    /// Keeps its own greeting, and takes whichever limits are safe on both servers.
    pub(super) fn tighten(self, other: Self) -> Self {
        let least = |ours: Option<usize>, theirs| ours.into_iter().chain(theirs).min();
        Self {
            greeting: self.greeting,
            limits: Limits {
                argument_bytes: self.limits.argument_bytes.min(other.limits.argument_bytes),
                request_bytes: self.limits.request_bytes.min(other.limits.request_bytes),
                ..self.limits
            },
            node_timeout: self.node_timeout.max(other.node_timeout),
            client_memory: least(self.client_memory, other.client_memory),
            max_memory: least(self.max_memory, other.max_memory),
            transaction_denial: self.transaction_denial.or(other.transaction_denial),
            databases: self.databases,
        }
    }
}

/// Zero stands for no limit.
fn positive(text: &str) -> Option<usize> {
    text.parse().ok().filter(|number| *number > 0)
}

pub struct Discovery {
    pub assurance: super::assurance::Assurance,
    dialer: ArcSwap<Dialer>,
    pub(super) view: watch::Sender<Arc<View>>,
    pub(super) demand: Demand,
    /// By address.
    pub(super) capacities: Registry<Capacity>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
    pub(super) counters: Counters,
}

/// What the workers ask of the refresher.
#[derive(Default)]
pub(super) struct Demand {
    pub soon: AtomicBool,
    pub urgent: AtomicBool,
    /// The ids of the nodes that may have changed. `None` stands for all.
    doubts: DashSet<Option<String>>,
    pub changed: Notify,
}

impl Demand {
    pub fn take_doubts(&self, mut each: impl FnMut(Option<&str>)) {
        self.doubts.retain(|id| {
            each(id.as_deref());
            false
        });
    }

    fn doubt(&self, id: Option<String>) {
        self.doubts.insert(id);
        self.changed.notify_one();
    }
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
                &[
                    "hold_expired",
                    "outcome_unknown",
                    "order",
                    "leases",
                    "user_revoked",
                    "ends_connection",
                    "too_slow",
                ],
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
        Self::with_dialer(dialer.into(), metrics)
    }

    fn with_dialer(dialer: Arc<Dialer>, metrics: Arc<Metrics>) -> Arc<Self> {
        let problem = Some("the cluster has not been reached yet".into());
        Arc::new(Self {
            assurance: Default::default(),
            view: watch::Sender::new(Arc::new(View {
                problem,
                is_standalone: dialer.settings.is_standalone,
                ..View::default()
            })),
            dialer: ArcSwap::new(dialer),
            demand: Demand::default(),
            capacities: Registry::default(),
            events: Events::default(),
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
        self.relearn_commands();
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// One that knows the same, and has metrics of its own.
    pub fn copy(&self) -> Arc<Self> {
        let copy = Self::with_dialer(self.dialer(), Arc::default());
        copy.view.send_replace(self.view());
        copy
    }

    /// Leads to the nodes of `other` from now on. No refresher may be running for this one.
    pub fn take_over(&self, other: &Self) {
        let mut view = View::clone(&other.view());
        // Commands keep their indexes, by which they are counted.
        let mut commands = CommandTable::clone(&self.view().commands);
        commands.replace_with(&view.commands);
        view.commands = Arc::new(commands);
        self.dialer.store(other.dialer());
        self.view.send_replace(Arc::new(view));
    }

    /// Whether the nodes have been asked at least once, with whatever result.
    pub fn has_refreshed(&self) -> bool {
        ["ok", "failed"].iter().any(|it| self.counters.refreshes.with_label_values(&[it]).get() > 0)
    }

    pub async fn until_ready(&self) {
        // The sender lives as long as this does.
        let _ = self.view.subscribe().wait_for(|view| view.is_ready).await;
    }

    /// The topology looks outdated, but nothing waits for it.
    pub fn refresh_soon(&self) {
        self.ask(&self.demand.soon);
    }

    /// Requests are waiting for the topology to change.
    pub fn refresh_urgently(&self) {
        self.ask(&self.demand.urgent);
    }

    /// The commands or limits of any node may have changed.
    pub fn relearn_commands(&self) {
        self.demand.doubt(None);
    }

    /// A node has hung up or restarted, so it may be another version when it answers again.
    pub fn relearn_from(&self, id: &str) {
        self.assurance.doubt();
        self.demand.doubt(Some(id.into()));
    }

    fn ask(&self, flag: &AtomicBool) {
        if !flag.swap(true, Relaxed) {
            self.demand.changed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(output: &str, maxmemory: &str, clients: &str) -> ServerFacts {
        let output = format!("normal {output} slave 268435456 67108864 60 pubsub 3 2 60");
        let names = ["client-output-buffer-limit", "maxmemory", "maxmemory-clients"];
        let pairs = names.into_iter().zip([&output, maxmemory, clients]);
        let config: Vec<_> = pairs.flat_map(<[_; 2]>::from).map(Reply::bulk).collect();
        ServerFacts::read(Reply::array(&[]), &Reply::array(&config))
    }

    #[test]
    fn the_least_limit_on_a_normal_client_counts() {
        assert_eq!(facts("0 0 0", "0", "0").client_memory, None);
        assert_eq!(facts("0 0 0", "0", "10%").client_memory, None);
        assert_eq!(facts("8000000 0 0", "0", "0").client_memory, Some(8_000_000));
        assert_eq!(facts("8000000 500 9", "0", "0").client_memory, Some(500));
        assert_eq!(facts("8000000 0 0", "10000000", "10%").client_memory, Some(1_000_000));
        assert_eq!(facts("0 0 0", "0", "1").client_memory, Some(128 << 10));
        assert_eq!(facts("0 0 0", "77", "0").max_memory, Some(77));
    }
}
