//! Commands that wait in one slot: pops, moves, stream reads, WAIT and WAITAOF.

mod cluster_events;
mod crowds;
mod deadlines;
mod full_node;
mod leaving;
mod ready;
mod replies;
mod wait;

use std::time::Duration;

use crate::support::*;

fn blocked_on(mut server: Client) -> usize {
    server.ok("INFO clients").field("blocked_clients").unwrap().parse().unwrap()
}

#[track_caller]
fn wait_until_blocked(cluster: &Cluster, node: usize, count: usize) {
    let goal = format!("{count} clients are blocked on node {node}");
    eventually(&goal, || blocked_on(cluster.client(node)) == count);
}

/// Each master has one replica: node 5 follows node 2, which owns key `a`.
fn replicated_cluster(server_args: &[&str]) -> Cluster {
    let cluster = Cluster::with_plan(ClusterPlan {
        replicas_per_master: 1,
        node_timeout: Duration::from_secs(3),
        server_args: server_args.iter().map(|arg| arg.to_string()).collect(),
        ..ClusterPlan::default()
    });
    for key in ["a", "b", "c"] {
        let mut master = cluster.client_for(key);
        master.pipeline([["SET", key, "1"].as_slice().to_vec(), vec!["DEL", key]]);
        eventually("the replica is in sync", || master.call("WAIT 1 100") == 1);
    }
    cluster
}
