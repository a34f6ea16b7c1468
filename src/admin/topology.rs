//! The cluster as the proxy sees it at one moment: the body of `/topology`.

use serde::Serialize;

use super::health::{HealthPoller, NodeHealth, Reading};
use crate::cluster::Discovery;
use crate::keyspace::{SLOT_COUNT, Slot};

#[derive(Serialize)]
pub struct ClusterStatus {
    /// The last refresh succeeded and found the cluster up, and no slot is lost.
    pub up: bool,
    pub problem: Option<String>,
    pub epoch: u64,
    pub slots_assigned: usize,
    /// Those with no owner, or whose owner is down.
    pub slots_lost: usize,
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
    /// How many of its replicas are neither down nor cut off from it.
    pub working_replicas: usize,
    /// The cluster has agreed that it is down.
    pub failed: bool,
    /// It has failed, or is out of reach though the cluster has not agreed on that.
    pub down: bool,
    /// Whether it answered the latest health poll; `None` if there was none.
    pub answers: Option<bool>,
    /// Why it did not answer.
    pub problem: Option<String>,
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
            let (answers, is_out_of_reach, problem, health) = match health.of(node) {
                Reading::Unknown => (None, node.suspected, None, None),
                Reading::Answered(health) => (Some(true), false, None, Some(health)),
                Reading::Refused(why) => (Some(false), false, Some(why), None),
                Reading::Silent(why) => (Some(false), true, Some(why), None),
            };
            NodeStatus {
                id: node.id.clone(),
                address: node.address.to_string(),
                role: if node.master_id.is_some() { "replica" } else { "master" },
                master_id: node.master_id.clone(),
                slots: Vec::new(),
                working_replicas: 0,
                failed: node.failed,
                down: node.failed || is_out_of_reach,
                answers,
                problem,
                health,
            }
        });
        let mut nodes: Vec<_> = nodes.collect();
        for range in &topology.ranges {
            nodes[range.owner].slots.push((*range.slots.start(), *range.slots.end()));
        }
        let working = nodes.iter().filter(|node| node.is_working());
        let masters: Vec<_> = working.filter_map(|node| node.master_id.clone()).collect();
        for node in &mut nodes {
            node.working_replicas = masters.iter().filter(|id| **id == node.id).count();
        }
        let events = discovery.events.list().into_iter().map(|event| Event {
            time: humantime::format_rfc3339_seconds(event.time).to_string(),
            text: event.text,
        });
        let served: usize =
            nodes.iter().filter(|node| !node.down).map(NodeStatus::slot_count).sum();
        let slots_lost = SLOT_COUNT.saturating_sub(served);
        let loss = (slots_lost > 0).then(|| format!("{slots_lost} slots have no working master"));
        let problem = view.problem.clone().or(loss);
        Self {
            up: problem.is_none(),
            problem,
            slots_lost,
            epoch: topology.epoch,
            slots_assigned: topology.assigned_slots(),
            nodes,
            events: events.collect(),
        }
    }
}

impl NodeStatus {
    fn is_working(&self) -> bool {
        !self.down && self.health.is_none_or(|health| health.replication_link_up != Some(false))
    }

    pub fn slot_count(&self) -> usize {
        self.slots.iter().map(|(first, last)| usize::from(last - first) + 1).sum()
    }
}
