//! A real cluster that one test has to itself. Nodes are named by their index.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use slotmux::demo::LocalCluster;

use super::pool::{self, Fingerprint};
use super::{Client, ClusterPlan, Command, Relay, Server, eventually};

pub struct Cluster {
    /// `None` only while being dropped.
    local: Option<LocalCluster>,
    /// Set if the cluster came from the pool.
    original: Option<Fingerprint>,
    disturbed: AtomicBool,
}

impl Cluster {
    /// Three empty masters without replicas, with fresh statistics. This is nearly free, as a
    /// cluster is reused unless its test disturbed or reconfigured it.
    pub fn start() -> Self {
        let (local, original) = pool::take();
        Self { local: Some(local), original: Some(original), disturbed: AtomicBool::new(false) }
    }

    /// A new cluster of any shape. Node `i` starts in the shard of master `i % plan.masters`.
    pub fn with_plan(plan: ClusterPlan) -> Self {
        let local = LocalCluster::start(plan).expect("a cluster");
        Self { local: Some(local), original: None, disturbed: AtomicBool::new(false) }
    }

    pub fn address(&self, node: usize) -> SocketAddr {
        self.local().nodes()[node].address()
    }

    /// A connection straight to a node.
    #[track_caller]
    pub fn client(&self, node: usize) -> Client {
        Client::of_server(&self.local().nodes()[node])
    }

    /// A connection straight to the master that owns `key`.
    #[track_caller]
    pub fn client_for(&self, key: impl AsRef<[u8]>) -> Client {
        self.client(self.owner_of_key(key))
    }

    /// The process behind a node, to kill, restart, freeze or thaw.
    pub fn server(&self, node: usize) -> &Server {
        self.mark_disturbed();
        &self.local().nodes()[node]
    }

    /// The nodes that are neither dead nor frozen.
    pub fn running_nodes(&self) -> Vec<usize> {
        let nodes = self.local().nodes();
        (0..nodes.len()).filter(|&node| nodes[node].is_running()).collect()
    }

    /// Runs a command that must succeed on every running node.
    #[track_caller]
    pub fn on_every_node(&self, command: impl Into<Command>) {
        let command = command.into();
        for node in self.running_nodes() {
            self.client(node).ok(&command);
        }
    }

    /// How often a node has run a command such as `"mget"` or `"cluster|slots"`.
    pub fn calls_on(&self, node: usize, command: &str) -> u64 {
        let statistics = self.client(node).ok("INFO commandstats");
        statistics.field(&format!("cmdstat_{command}")).map_or(0, |counters| {
            let calls = counters.split(',').find_map(|counter| counter.strip_prefix("calls="));
            calls.unwrap().parse().unwrap()
        })
    }

    /// [`Cluster::calls_on`], summed over the running nodes.
    pub fn calls(&self, command: &str) -> u64 {
        self.running_nodes().into_iter().map(|node| self.calls_on(node, command)).sum()
    }

    /// The major and minor version. Valkey counts as Redis 7.2, as it says itself.
    pub fn redis_version(&self) -> (u32, u32) {
        let info = self.client(self.running_nodes()[0]).ok("INFO server");
        let version = info.field("redis_version").unwrap();
        let mut numbers = version.split('.').map(|number| number.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }

    pub fn is_valkey(&self) -> bool {
        let info = self.client(self.running_nodes()[0]).ok("INFO server");
        info.field("valkey_version").is_some()
    }

    /// Makes a node announce a relay's port as its own, so that a proxy started afterwards
    /// reaches it through the relay. [`Cluster::client`] still connects directly.
    pub fn put_behind_relay(&self, node: usize) -> Relay {
        self.mark_disturbed();
        let relay = Relay::to(self.address(node));
        let port = relay.address().port();
        self.client(node).ok(format!("CONFIG SET cluster-announce-port {port}"));
        for observer in self.running_nodes() {
            eventually("every node knows the relay's port", || {
                let table = self.client(observer).ok("CLUSTER NODES").text();
                table.contains(&format!(":{port}@"))
            });
        }
        relay
    }

    pub(super) fn mark_disturbed(&self) {
        self.disturbed.store(true, Ordering::Relaxed);
    }

    pub(super) fn local(&self) -> &LocalCluster {
        self.local.as_ref().unwrap()
    }

    pub(super) fn local_mut(&mut self) -> &mut LocalCluster {
        self.mark_disturbed();
        self.local.as_mut().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let (Some(local), Some(original)) = (self.local.take(), self.original.take())
            && !*self.disturbed.get_mut()
            && !thread::panicking()
        {
            pool::give_back(local, original);
        }
    }
}
