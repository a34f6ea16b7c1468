//! Nodes die, hang, move and lie, and clients ask for more than they take.

mod addresses;
mod bus;
mod failover;
mod fuzz;
mod outages;
#[cfg(target_os = "linux")]
mod overload;
mod repairs;
mod replica_reads;
mod topology;
mod whole_keyspace;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{panic, thread};

pub use bus::Bus;

use crate::support::*;

const PARTIAL_COVERAGE: [&str; 2] = ["--cluster-require-full-coverage", "no"];
/// Leaves the proxy no way to learn of a change but by running into it.
const NO_ROUTINE_REFRESH: &str = "cluster: {refresh: 1h, hold: 50s}";

/// Three masters that are soon declared failed.
fn impatient(server_args: &[&str]) -> ClusterPlan {
    let server_args = server_args.iter().map(|arg| arg.to_string()).collect();
    ClusterPlan { node_timeout: Duration::from_secs(2), server_args, ..ClusterPlan::default() }
}

/// Three masters that are soon replaced. Node `i + 3` is the replica of node `i`.
pub fn replicated(server_args: &[&str]) -> ClusterPlan {
    let args = [server_args, &["--cluster-replica-validity-factor", "0"]].concat();
    ClusterPlan { replicas_per_master: 1, ..impatient(&args) }
}

pub fn is_up(cluster: &Cluster, node: usize) -> bool {
    cluster.client(node).ok("CLUSTER INFO").field("cluster_state").as_deref() == Some("ok")
}

/// Waits until no node doubts another, all agree on the roles, and every replica is in sync.
#[track_caller]
pub fn wait_until_healthy(cluster: &Cluster) {
    for node in cluster.running_nodes() {
        eventually("the node sees a healthy cluster", || {
            let table = cluster.client(node).ok("CLUSTER NODES").text();
            let masters = table.matches("master - ").count();
            is_up(cluster, node) && !table.contains("fail") && masters == cluster.masters().len()
        });
    }
    for master in cluster.masters() {
        cluster.wait_until_known(master);
        cluster.wait_until_replicated(master);
    }
}

/// Kills a node, and waits until the proxy has seen it go, so that no request is in flight.
fn kill_unused(cluster: &Cluster, proxy: &Proxy, node: usize) {
    cluster.server(node).kill();
    let address = cluster.address(node).to_string();
    proxy.wait_for_metric("slotmux_node_connections", &[("node", &address)], 0);
}

fn ignore_topology_queries(relay: &Relay) {
    relay.stall_if(|traffic| traffic.contains("SLOTS"));
}

fn refreshes(proxy: &Proxy) -> f64 {
    proxy.metric("slotmux_topology_refreshes_total", &[])
}

#[track_caller]
fn wait_for_refreshes(proxy: &Proxy, count: u32) {
    let goal = refreshes(proxy) + f64::from(count);
    eventually("the topology has been refreshed", || refreshes(proxy) >= goal);
}

/// Runs `disturb` while a client pipelines increments on three masters, all of which must count.
fn assert_costs_no_error(proxy: &Proxy, disturb: impl FnOnce()) {
    let (is_over, mut client) = (AtomicBool::new(false), proxy.client());
    let mut count = 0;
    let mut increment = || {
        for replies in client.pipeline(["INCR a", "INCR b", "INCR c"].repeat(10)).chunks(3) {
            count += 1;
            assert_eq!(replies, [count; 3]);
        }
    };
    increment();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                increment();
                thread::sleep(Duration::from_millis(2));
            }
            increment();
        });
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(disturb));
        is_over.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
    });
}
