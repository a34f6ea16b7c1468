//! Partitions of the cluster bus, which leave the way from a proxy to every node open.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;

use crate::support::*;

/// Where a bus message has its sender's id.
const SENDER: Range<usize> = 40..80;

/// Relays in front of the nodes' bus ports. The cluster needs them for as long as it lives.
#[derive(Default)]
pub struct Bus {
    relays: HashMap<usize, Relay>,
}

impl Bus {
    /// Has the running nodes reach one another through relays. A restart undoes it for that node.
    pub fn intercept(&mut self, cluster: &Cluster) {
        let nodes = cluster.running_nodes();
        let mut announcements = Vec::new();
        for &node in &nodes {
            let mut client = cluster.client(node);
            let port = client.ok("CONFIG GET cluster-port").get("cluster-port").text();
            let bus = SocketAddr::new(cluster.address(node).ip(), port.parse().unwrap());
            let relayed =
                self.relays.entry(node).or_insert_with(|| Relay::to(bus)).address().port();
            client.ok(format!("CONFIG SET cluster-announce-bus-port {relayed}"));
            announcements.push(format!("@{relayed}"));
        }
        for node in nodes {
            eventually("every node knows the relays", || {
                let table = cluster.client(node).ok("CLUSTER NODES").text();
                announcements.iter().all(|port| table.contains(port))
            });
        }
    }

    /// Holds back all gossip to and from a node. Call [`Self::intercept`] first.
    pub fn cut_off(&self, cluster: &Cluster, victim: usize) {
        let id = cluster.node_id(victim);
        for (&node, relay) in &self.relays {
            let id = id.clone();
            relay.stall_if(move |it| {
                node == victim || it.opening.get(SENDER) == Some(id.as_bytes())
            });
        }
    }

    pub fn heal(&self) {
        self.relays.values().for_each(Relay::resume);
    }
}
