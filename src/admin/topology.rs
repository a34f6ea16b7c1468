//! The cluster as the proxy sees it at one moment: the body of `/topology`.

use serde::Serialize;

use super::health::{HealthPoller, NodeHealth};
use crate::cluster::Discovery;
use crate::keyspace::Slot;

#[derive(Serialize)]
pub struct ClusterStatus {
    /// The last refresh succeeded, and found the cluster up with all slots assigned.
    pub up: bool,
    pub problem: Option<String>,
    pub epoch: u64,
    pub slots_assigned: usize,
    pub nodes: Vec<NodeStatus>,
    /// Oldest first.
    pub events: Vec<Event>,
}

#[derive(Serialize)]
pub struct NodeStatus {
    pub id: String,
    pub address: String,
    pub role: &'static str,
    pub master_id: Option<String>,
    /// The first and last slot of each range.
    pub slots: Vec<(Slot, Slot)>,
    /// The cluster has agreed that it is down.
    pub failed: bool,
    /// Whether it answered the latest health poll; `None` if there was none.
    pub answers: Option<bool>,
    pub health: Option<NodeHealth>,
}

#[derive(Serialize)]
pub struct Event {
    time: String,
    text: String,
}

impl ClusterStatus {
    pub fn new(discovery: &Discovery, health: &HealthPoller) -> Self {
        let view = discovery.view();
        let topology = &view.topology;
        let nodes = topology.nodes.iter().map(|node| {
            let reading = health.of(node);
            NodeStatus {
                id: node.id.clone(),
                address: node.address.to_string(),
                role: if node.master_id.is_some() { "replica" } else { "master" },
                master_id: node.master_id.clone(),
                slots: Vec::new(),
                failed: node.failed,
                answers: reading.map(|health| health.is_some()),
                health: reading.flatten(),
            }
        });
        let mut nodes: Vec<_> = nodes.collect();
        for range in &topology.ranges {
            nodes[range.owner].slots.push((*range.slots.start(), *range.slots.end()));
        }
        let events = discovery.events().into_iter().map(|(time, text)| Event {
            time: humantime::format_rfc3339_seconds(time).to_string(),
            text,
        });
        Self {
            up: view.problem.is_none(),
            problem: view.problem.clone(),
            epoch: topology.epoch,
            slots_assigned: topology.assigned_slots(),
            nodes,
            events: events.collect(),
        }
    }
}

impl NodeStatus {
    pub fn slot_count(&self) -> i64 {
        self.slots.iter().map(|(first, last)| i64::from(last - first) + 1).sum()
    }
}
