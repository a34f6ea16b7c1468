//! The metrics of the process and of the cluster's health.

use std::collections::HashSet;

use prometheus::{IntGauge, IntGaugeVec};

use super::topology::{ClusterStatus, NodeStatus};
use crate::metrics::Metrics;

/// `None` leaves the node's series out.
type Reading = fn(&NodeStatus) -> Option<i64>;

const NODE_GAUGES: [(&str, &str, Reading); 11] = [
    ("slots", "Slots that a node owns.", |node| Some(node.slot_count() as i64)),
    ("replicas", "Working replicas of a master that owns slots.", |node| {
        (!node.slots.is_empty()).then_some(node.working_replicas as i64)
    }),
    ("failed", "Whether the cluster has declared a node failed.", |node| Some(node.failed.into())),
    ("up", "Whether a node answered the latest health poll.", |node| node.answers.map(i64::from)),
    ("clients", "Clients connected to a node, proxies included.", |node| {
        Some(node.health?.clients)
    }),
    ("keys", "Keys stored on a node, in all databases.", |node| Some(node.health?.keys)),
    ("memory_bytes", "Memory that a node uses.", |node| Some(node.health?.memory_bytes)),
    ("memory_limit_bytes", "A node's maxmemory, if it has one.", |node| {
        node.health?.memory_limit_bytes
    }),
    ("operations_per_second", "Commands that a node runs each second, for all clients.", |node| {
        Some(node.health?.operations_per_second)
    }),
    ("replication_link_up", "Whether a replica is connected to its master.", |node| {
        node.health?.replication_link_up.map(i64::from)
    }),
    ("replication_lag_bytes", "How far a connected replica is behind its master.", |node| {
        node.health?.replication_lag_bytes
    }),
];

pub struct Gauges {
    ready: IntGauge,
    client_limit: IntGauge,
    up: IntGauge,
    slots_assigned: IntGauge,
    slots_lost: IntGauge,
    roles: IntGaugeVec,
    by_node: [(IntGaugeVec, Reading); NODE_GAUGES.len()],
}

impl Gauges {
    pub fn register(metrics: &Metrics) -> Self {
        #[cfg(target_os = "linux")]
        metrics.add(prometheus::process_collector::ProcessCollector::for_self());
        let build = metrics.gauges("build_info", "The version of slotmux; always 1.", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        Self {
            ready: metrics.gauge("ready", "Whether the proxy passes its readiness probe."),
            client_limit: metrics.gauge("client_limit", "The setting clients.max."),
            up: metrics
                .gauge("cluster_up", "Whether the cluster is in reach and serves all slots."),
            slots_assigned: metrics
                .gauge("cluster_slots_assigned", "Slots that have an owner, out of 16384."),
            slots_lost: metrics
                .gauge("cluster_slots_lost", "Slots that have no owner, or whose owner is down."),
            roles: metrics.gauges(
                "cluster_node_info",
                "A node and its role, master or replica; always 1.",
                &["node", "role"],
            ),
            by_node: NODE_GAUGES.map(|(name, help, reading)| {
                (metrics.gauges(&format!("cluster_node_{name}"), help, &["node"]), reading)
            }),
        }
    }

    /// Replaces every series, so that those of nodes that have left disappear.
    pub fn show(&self, cluster: &ClusterStatus, is_ready: bool, client_limit: usize) {
        self.client_limit.set(client_limit as i64);
        self.ready.set(is_ready.into());
        self.up.set(cluster.up.into());
        self.slots_assigned.set(cluster.slots_assigned as i64);
        self.slots_lost.set(cluster.slots_lost as i64);

        // A failed node stays listed until it is forgotten, even if another has its address.
        let mut nodes: Vec<_> = cluster.nodes.iter().collect();
        nodes.sort_by_key(|node| node.failed);
        let mut addresses = HashSet::new();
        nodes.retain(|node| addresses.insert(&node.address));

        self.roles.reset();
        for node in &nodes {
            self.roles.with_label_values(&[&node.address, node.role]).set(1);
        }
        for (gauges, reading) in &self.by_node {
            gauges.reset();
            for node in &nodes {
                if let Some(value) = reading(node) {
                    gauges.with_label_values(&[&node.address]).set(value);
                }
            }
        }
    }
}
