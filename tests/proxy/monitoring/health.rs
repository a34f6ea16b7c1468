//! The cluster's health, in the metrics and at `/topology`.

use std::collections::BTreeSet;
use std::{fs, thread};

use serde_json::json;

use super::json_at;
use crate::support::*;

const QUICK: &str = "cluster: {health_poll: 50ms, refresh: 200ms}";

/// The node's series of `slotmux_cluster_node_<name>`, if it has one.
fn gauge(proxy: &Proxy, cluster: &Cluster, name: &str, node: usize) -> Option<u64> {
    let series = format!("slotmux_cluster_node_{name}{{node=\"{}\"}} ", cluster.address(node));
    let page = proxy.http_get("/metrics").body;
    page.lines().find_map(|line| Some(line.strip_prefix(&series)?.parse().unwrap()))
}

#[test]
fn the_figures_are_those_of_the_nodes() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, QUICK);
    let gauge = |name, node| gauge(&proxy, &cluster, name, node);
    assert_eq!(proxy.metric("slotmux_cluster_up", &[]), 1.0);
    assert_eq!(proxy.metric("slotmux_ready", &[]), 1.0);
    assert_eq!(proxy.metric("slotmux_cluster_slots_assigned", &[]), 16384.0);
    assert_eq!(proxy.metric("slotmux_cluster_node_info", &[("role", "master")]), 3.0);
    assert_eq!(gauge("slots", 1), Some(cluster.slots_of(1).len() as u64));

    let mut clients: Vec<_> = (0..20).map(|_| cluster.client(2)).collect();
    clients[0].ok("SETRANGE a 20000000 x");
    clients[0].ok("SET {a}2 x");
    eventually("the node's figures are in", || {
        clients[0].pipeline(["PING"; 100]);
        gauge("keys", 2) == Some(2)
            && gauge("clients", 2) > Some(20)
            && gauge("memory_bytes", 2) > Some(20_000_000)
            && gauge("operations_per_second", 2) > Some(0)
    });
    assert_eq!(gauge("memory_limit_bytes", 2), None);
    assert_eq!(gauge("replication_link_up", 2), None);
}

#[test]
fn the_process_describes_itself() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let version = ("version", env!("CARGO_PKG_VERSION"));
    assert_eq!(proxy.metric("slotmux_build_info", &[version]), 1.0);
    if cfg!(target_os = "linux") {
        assert!(proxy.metric("process_resident_memory_bytes", &[]) > 1e6);
    }
}

#[test]
fn a_replica_shows_its_lag_and_then_its_promotion() {
    let plan = ClusterPlan { masters: 1, replicas_per_master: 1, ..ClusterPlan::default() };
    let cluster = Cluster::with_plan(plan);
    // Only the polls can tell it of the failover.
    let proxy = Proxy::with_config(&cluster, "cluster: {health_poll: 50ms, refresh: 1h}");
    let lag = || gauge(&proxy, &cluster, "replication_lag_bytes", 1);
    eventually("the replica is in sync", || lag() == Some(0));

    cluster.failover(1);
    let promoted = cluster.address(1).to_string();
    proxy.wait_for_metric(
        "slotmux_cluster_node_info",
        &[("node", &promoted), ("role", "master")],
        1,
    );
    assert_eq!(proxy.metric("slotmux_cluster_node_info", &[("node", &promoted)]), 1.0);
    eventually("it has no lag any more", || lag().is_none());
    let events = json_at(&proxy, "/topology")["events"].to_string();
    assert!(events.contains(&format!("{promoted} became a master")), "{events}");
}

#[test]
fn a_dead_node_is_down_and_one_that_left_has_no_series() {
    let mut cluster = Cluster::start();
    let extra = cluster.add_shard();
    let proxy = Proxy::with_config(&cluster, QUICK);
    eventually("the node is up", || gauge(&proxy, &cluster, "up", extra) == Some(1));

    let (id, address) = (cluster.node_id(extra), cluster.address(extra));
    cluster.server(extra).kill();
    eventually("the node is down", || gauge(&proxy, &cluster, "up", extra) == Some(0));
    assert_eq!(gauge(&proxy, &cluster, "memory_bytes", extra), None);

    eventually("its series are gone", || {
        for node in cluster.running_nodes() {
            cluster.client(node).call(["CLUSTER", "FORGET", &id]);
        }
        !proxy.http_get("/metrics").body.contains(&format!("\"{address}\""))
    });
}

fn cluster_that_logs_every_command() -> Cluster {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 100000");
    cluster
}

/// The connection of each health poll that the nodes have answered.
fn polls(cluster: &Cluster) -> Vec<String> {
    let logs = [0, 1, 2].map(|node| cluster.client(node).ok("SLOWLOG GET -1"));
    let entries = logs.iter().flat_map(Value::items).map(Value::items);
    let is_poll = |entry: &&[Value]| entry[3].texts().join(" ").starts_with("INFO clients memory");
    entries.filter(is_poll).map(|entry| entry[4].text()).collect()
}

#[test]
fn nodes_are_polled_only_for_those_who_ask() {
    let cluster = cluster_that_logs_every_command();
    let proxy = Proxy::with_config(&cluster, "cluster: {health_poll: 1ms, refresh: 100ms}");
    let refreshes = cluster.calls("cluster|nodes");
    eventually("some time has passed", || {
        for path in ["/healthz", "/readyz", "/hotkeys", "/"] {
            assert_eq!(proxy.http_get(path).status, 200);
        }
        cluster.calls("cluster|nodes") > refreshes + 3
    });
    assert_eq!(polls(&cluster).len(), 0);

    eventually("requests have had the nodes polled", || {
        proxy.http_get("/topology");
        polls(&cluster).len() > 12
    });
    assert!(BTreeSet::from_iter(polls(&cluster)).len() <= 3, "connections are kept");
}

#[test]
fn requests_share_a_poll_and_the_first_has_its_figures() {
    let cluster = cluster_that_logs_every_command();
    // On a busy machine a poll can outlast the wait for it.
    let proxy = wait_for("a first scrape has the figures", || {
        let proxy = Proxy::with_config(&cluster, "cluster: {health_poll: 1h}");
        cluster.on_every_node("SLOWLOG RESET");
        let scrape = || proxy.metric("slotmux_cluster_node_up", &[]) == 3.0;
        let all_have_them = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(scrape)).into_iter().all(|it| it.join().unwrap())
        });
        all_have_them.then_some(proxy)
    });
    assert_eq!(polls(&cluster).len(), 3);
    cluster.client(2).ok("SET a 1");
    assert_eq!(gauge(&proxy, &cluster, "keys", 2), Some(0), "the figures are new enough");
}

#[test]
fn a_hung_master_loses_its_slots_and_holds_up_no_other_node() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, QUICK);
    proxy.wait_for_metric("slotmux_cluster_node_up", &[], 3);
    let slots = cluster.slots_of(0).len() as u64;
    cluster.server(0).freeze().unwrap();
    cluster.client(2).ok("SET a 1");
    eventually("the others' figures follow", || gauge(&proxy, &cluster, "keys", 2) == Some(1));
    proxy.wait_for_metric("slotmux_cluster_slots_lost", &[], slots);
    assert_eq!(proxy.metric("slotmux_cluster_up", &[]), 0.0);

    cluster.server(0).thaw().unwrap();
    proxy.wait_for_metric("slotmux_cluster_up", &[], 1);
}

#[test]
fn polling_can_be_switched_off_and_on() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {health_poll: 0s}");
    assert_eq!(gauge(&proxy, &cluster, "up", 0), None);
    assert!(gauge(&proxy, &cluster, "slots", 0) > Some(0));

    for (period, up) in [("1h", Some(1)), ("0s", None)] {
        fs::write(proxy.config_path(), format!("cluster: {{health_poll: {period}}}")).unwrap();
        proxy.signal(libc::SIGHUP);
        eventually("the setting is followed", || gauge(&proxy, &cluster, "up", 0) == up);
    }
}

#[test]
fn topology_lists_each_nodes_slots() {
    let cluster = Cluster::start();
    cluster.move_slot(0, 2);
    let proxy = Proxy::with_config(&cluster, QUICK);
    let expected = json!([[0, 0], [cluster.slots_of(2)[1], 16383]]);
    let (topology, id) = (|| json_at(&proxy, "/topology"), cluster.node_id(2));
    let node = wait_for("the node is described", || {
        let node = topology()["nodes"].as_array()?.iter().find(|node| node["id"] == id)?.clone();
        (node["slots"] == expected && node["answers"] == true).then_some(node)
    });
    assert_eq!(node["address"], cluster.address(2).to_string());
    assert_eq!((&node["role"], &node["failed"]), (&json!("master"), &json!(false)));
    assert_eq!((&topology()["up"], &topology()["slots_assigned"]), (&json!(true), &json!(16384)));
}
