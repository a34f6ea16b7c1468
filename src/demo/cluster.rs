//! A real cluster on loopback.
//!
//! Each node starts from a `nodes.conf` that already lists the whole cluster, so nothing waits for
//! gossip. What remains is the two seconds for which a freshly started master refuses keys.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fs, io};

use super::control::wait_until;
use super::port::Port;
use super::server::{Launch, Server};
use crate::keyspace::SLOT_COUNT;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterPlan {
    pub masters: usize,
    pub replicas_per_master: usize,
    /// `cluster-node-timeout`, which decides how soon a dead master is replaced.
    pub node_timeout: Duration,
    /// Given to every node. With replicas, `--requirepass` needs `--masterauth` beside it.
    pub server_args: Vec<String>,
}

impl Default for ClusterPlan {
    fn default() -> Self {
        Self {
            masters: 3,
            replicas_per_master: 0,
            node_timeout: Duration::from_secs(15),
            server_args: Vec::new(),
        }
    }
}

impl ClusterPlan {
    fn prepare_node(&self) -> io::Result<Launch> {
        let timeout = self.node_timeout.as_millis().to_string();
        // Without the second, a master that gives away its last slot turns into a replica.
        let args = ["--cluster-node-timeout", &timeout, "--cluster-allow-replica-migration", "no"];
        let mut args = args.map(String::from).to_vec();
        args.extend_from_slice(&self.server_args);
        let mut launch = Launch::new(args)?;
        launch.bus_port = Some(Port::reserve()?);
        Ok(launch)
    }

    /// The `nodes.conf` of node `myself`.
    fn node_table(&self, launches: &[Launch], ids: &[String], myself: usize) -> String {
        let mut table = String::new();
        for (index, (launch, id)) in launches.iter().zip(ids).enumerate() {
            let address = launch.port.address();
            let bus_port = launch.bus_port.as_ref().map_or(0, Port::number);
            let own = if index == myself { "myself," } else { "" };
            let shard = index % self.masters;
            let epoch = shard + 1;
            let role = if index == shard {
                let first = shard * SLOT_COUNT / self.masters;
                let last = (shard + 1) * SLOT_COUNT / self.masters - 1;
                format!("master - 0 0 {epoch} connected {first}-{last}")
            } else {
                format!("slave {} 0 0 {epoch} connected", ids[shard])
            };
            // Without a shard id, Valkey fails an assertion on the first SPUBLISH.
            table += &format!("{id} {address}@{bus_port},,shard-id={} {own}{role}\n", ids[shard]);
        }
        table + &format!("vars currentEpoch {} lastVoteEpoch 0\n", self.masters)
    }
}

/// A running cluster. Dropping it kills the nodes and deletes their files.
#[derive(Debug)]
pub struct LocalCluster {
    plan: ClusterPlan,
    nodes: Vec<Server>,
    pub(super) first_master_id: String,
}

impl LocalCluster {
    /// Returns once every node serves, and lists every other in `CLUSTER SLOTS`.
    pub fn start(plan: ClusterPlan) -> io::Result<Self> {
        if !(1..=SLOT_COUNT).contains(&plan.masters) {
            let message = format!("a cluster has 1 to {SLOT_COUNT} masters, not {}", plan.masters);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let size = plan.masters * (1 + plan.replicas_per_master);
        let ids: Vec<String> = (0..size).map(|_| random_node_id()).collect();
        let launches = (0..size).map(|_| plan.prepare_node()).collect::<io::Result<Vec<_>>>()?;
        for (index, launch) in launches.iter().enumerate() {
            let table = plan.node_table(&launches, &ids, index);
            fs::write(launch.directory.path().join("nodes.conf"), table)?;
        }
        let nodes = launches.into_iter().map(Launch::spawn).collect::<io::Result<Vec<_>>>()?;
        nodes.iter().try_for_each(Server::wait_until_answering)?;

        let cluster = Self { plan, nodes, first_master_id: ids[0].clone() };
        cluster.announce_replicas()?;
        for node in &cluster.nodes {
            wait_until(&format!("{} serves and knows its peers", node.address()), || {
                if !node.query(&["CLUSTER", "INFO"])?.contains("cluster_state:ok") {
                    return Ok(false);
                }
                let slots = node.query(&["CLUSTER", "SLOTS"])?;
                Ok(ids.iter().all(|id| slots.contains(id)))
            })?;
        }
        Ok(cluster)
    }

    pub fn plan(&self) -> &ClusterPlan {
        &self.plan
    }

    /// The first masters in slot order, then their replicas, then any nodes added later. At the
    /// start, node `i` belongs to the shard of node `i % masters`.
    pub fn nodes(&self) -> &[Server] {
        &self.nodes
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.nodes.iter().map(Server::address).collect()
    }

    /// Joins a master without slots and returns its index.
    pub fn add_node(&mut self) -> io::Result<usize> {
        let newcomer = self.plan.prepare_node()?.spawn()?;
        newcomer.wait_until_answering()?;
        let id = newcomer.query(&["CLUSTER", "MYID"])?;
        let running = || self.nodes.iter().filter(|node| node.is_running());
        running().try_for_each(|node| meet(&newcomer, node))?;
        for node in running() {
            let peer_id = node.query(&["CLUSTER", "MYID"])?;
            wait_until(&format!("{} and the new node have met", node.address()), || {
                Ok(knows(node, &id)? && knows(&newcomer, &peer_id)?)
            })?;
        }
        self.nodes.push(newcomer);
        Ok(self.nodes.len() - 1)
    }

    /// Makes a node tell the others its role, slots and replication offset now, and not at the
    /// next round of gossip.
    pub fn announce(&self, index: usize) -> io::Result<()> {
        let node = &self.nodes[index];
        let is_peer = |it: &&Server| it.address() != node.address() && it.is_running();
        self.nodes.iter().filter(is_peer).try_for_each(|peer| meet(node, peer))
    }

    /// `CLUSTER SLOTS` hides a replica until it is known to have replicated something.
    fn announce_replicas(&self) -> io::Result<()> {
        for (index, replica) in self.nodes.iter().enumerate().skip(self.plan.masters) {
            let master = &self.nodes[index % self.plan.masters];
            wait_until(&format!("{} replicates", replica.address()), || {
                // The one write that needs no key, and so is accepted this early.
                master.query(&["FLUSHALL"])?;
                let info = replica.query(&["INFO", "replication"])?;
                Ok(info.contains("master_link_status:up") && !info.contains("slave_repl_offset:0"))
            })?;
            self.announce(index)?;
        }
        Ok(())
    }
}

fn meet(from: &Server, to: &Server) -> io::Result<()> {
    let port = to.address().port().to_string();
    let bus_port = to.launch.bus_port.as_ref().map_or(0, Port::number).to_string();
    from.query(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port]).map(drop)
}

fn knows(node: &Server, id: &str) -> io::Result<bool> {
    Ok(node.query(&["CLUSTER", "NODES"])?.lines().any(|line| line.starts_with(id)))
}

fn random_node_id() -> String {
    (0..40).map(|_| fastrand::digit(16)).collect()
}
