//! Brings a thread's nodes and routing table in line with a new view.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::node::Trouble;
use super::routes::{NO_OWNER, Routes};
use super::{Node, NodeInfo, Topology, View};
use crate::keyspace::SLOT_COUNT;

/// How long some reports may go on calling a master failed after others have stopped.
const VERDICT_ECHO: Duration = Duration::from_secs(60);

impl Routes {
    pub(super) fn adopt(&self, view: Arc<View>) {
        let topology = view.topology.clone();
        let is_news = view.problem.is_none() || !Arc::ptr_eq(&topology, &self.view().topology);
        self.view.replace(view);
        // A failed refresh must not undo what redirects have taught since the last good one.
        if is_news || self.nodes.borrow().is_empty() {
            self.apply(&topology);
        }
        self.announce_change();
    }

    fn apply(&self, topology: &Topology) {
        let nodes: Vec<_> = topology.nodes.iter().map(|info| self.find_or_add(info)).collect();
        let mut owners = vec![NO_OWNER; SLOT_COUNT];
        for range in &topology.ranges {
            let slots = usize::from(*range.slots.start())..=usize::from(*range.slots.end());
            owners[slots].fill(nodes[range.owner].index as u16);
        }
        (0..).zip(owners).for_each(|(slot, owner)| self.set_owner(slot, owner));
        for (node, info) in nodes.iter().zip(&topology.nodes) {
            let had_failed = node.info.replace(info.clone()).failed;
            node.set_master(info.master_id.is_none());
            let is_void = |since: &Instant| {
                !self.owns_slots(node) || !info.failed && since.elapsed() > VERDICT_ECHO
            };
            node.reprieved.set(node.reprieved.get().filter(|since| !is_void(since)));
            if node.is_written_off() && !had_failed {
                self.mark_down(node, &Trouble::Failed);
            }
        }
        let has_left = |node: &mut Rc<Node>| !nodes.iter().any(|other| Rc::ptr_eq(node, other));
        for place in self.nodes.borrow_mut().iter_mut() {
            if let Some(node) = place.take_if(has_left) {
                self.retire(&node, topology);
            }
        }
    }

    fn find_or_add(&self, info: &NodeInfo) -> Rc<Node> {
        let mut nodes = self.nodes.borrow_mut();
        let is_it = |node: &&Rc<Node>| node.id == info.id && node.address == info.address;
        if let Some(node) = nodes.iter().flatten().find(is_it) {
            return node.clone();
        }
        let index = nodes.iter().position(Option::is_none).unwrap_or_else(|| {
            nodes.push(None);
            nodes.len() - 1
        });
        let node = Node::new(info, index, &self.discovery, self.last_term.clone());
        // A failure that predates the node's discovery is news to this thread all the same.
        node.info.borrow_mut().failed = false;
        nodes[index].insert(Rc::new(node)).clone()
    }

    fn retire(&self, node: &Node, topology: &Topology) {
        node.has_left.set(true);
        node.set_master(false);
        node.readers.take();
        if topology.nodes.iter().all(|other| other.address != node.address) {
            let connections = &self.discovery.counters.connections;
            // Another worker may have removed the label first.
            let _ = connections.remove_label_values(&[node.address.to_string()]);
        }
    }
}
