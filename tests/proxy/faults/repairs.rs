//! Changes that an operator makes by hand, after which the right view can have the lower epochs.

use std::fs;

use super::*;

/// Those of node 2, which has the highest epoch and the key `a`.
const LAST_SLOTS: &str = "10922 16383";

fn start(plan: ClusterPlan) -> (Cluster, Proxy) {
    let cluster = Cluster::with_plan(plan);
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    proxy.client().ok("MSET a 1 b 2 c 3");
    (cluster, proxy)
}

/// Has nodes 0 and 1 forget node 2, and gives its slots to node 0.
fn write_off(cluster: &Cluster, id: &str) {
    // Newer servers gossip a FORGET, and then refuse ours as naming an unknown node.
    (0..2).for_each(|node| drop(cluster.client(node).call(format!("CLUSTER FORGET {id}"))));
    cluster.client(0).ok(format!("CLUSTER ADDSLOTSRANGE {LAST_SLOTS}"));
}

/// The proxy must not wait for `cluster.hold` to pass, which is far longer than the client waits.
#[track_caller]
fn assert_served_by(cluster: &Cluster, proxy: &Proxy, node: usize) {
    eventually("the masters serve", || [0, 1, node].iter().all(|it| is_up(cluster, *it)));
    let mut client = proxy.client();
    client.set_read_timeout(Duration::from_secs(10));
    assert!(client.call("GET {a}new").is_nil());
    assert_eq!(client.call("INCR {a}new"), 1);
    assert_eq!(cluster.client(node).call("GET {a}new"), "1");
}

#[test]
fn the_slots_of_a_forgotten_master_are_served_by_their_new_owner() {
    let (cluster, proxy) = start(ClusterPlan::default());
    let id = cluster.node_id(2);
    kill_unused(&cluster, &proxy, 2);
    write_off(&cluster, &id);
    assert_served_by(&cluster, &proxy, 0);
}

#[test]
fn a_master_that_was_reset_is_replaced_too() {
    for kind in ["SOFT", "HARD"] {
        let (cluster, proxy) = start(ClusterPlan::default());
        let id = cluster.node_id(2);
        cluster.client(2).pipeline(["FLUSHALL", &format!("CLUSTER RESET {kind}")]);
        write_off(&cluster, &id);
        assert_served_by(&cluster, &proxy, 0);
    }
}

#[test]
fn slots_that_are_given_away_by_hand_are_followed() {
    let (cluster, proxy) = start(ClusterPlan::default());
    kill_unused(&cluster, &proxy, 2);
    let heir = cluster.node_id(0);
    cluster.on_every_node(format!("CLUSTER SETSLOT {} NODE {heir}", slot_of("a")));
    assert_served_by(&cluster, &proxy, 0);
}

#[test]
fn a_cluster_that_is_restored_from_before_a_takeover_is_followed() {
    let (cluster, proxy) = start(ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() });
    cluster.on_every_node("CLUSTER SAVECONFIG");
    let files: Vec<_> =
        (0..6).map(|it| cluster.server(it).directory().join("nodes.conf")).collect();
    let backups: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    cluster.client(5).ok("CLUSTER FAILOVER TAKEOVER");
    cluster.wait_until_known(5);
    eventually("the proxy hears of it", || {
        proxy.client().call("INCR a");
        proxy.log().contains("became a master")
    });
    (0..6).for_each(|node| cluster.server(node).kill());
    files.iter().zip(backups).for_each(|(file, backup)| fs::write(file, backup).unwrap());
    (0..6).for_each(|node| cluster.server(node).restart().unwrap());
    assert_served_by(&cluster, &proxy, 2);
    let replica = cluster.address(5);
    eventually("the old roles are adopted", || {
        proxy.client().call("INCR a");
        proxy.log().contains(&format!("{replica} became a replica"))
    });
    assert!(!proxy.log().contains("outdated"), "{}", proxy.log());
}

#[test]
fn a_cluster_that_is_created_anew_on_its_nodes_is_followed() {
    let (cluster, proxy) = start(ClusterPlan { masters: 2, ..ClusterPlan::default() });
    for (node, slots) in ["8192 16383", "0 8191"].into_iter().enumerate() {
        let own = format!("CLUSTER SET-CONFIG-EPOCH {}", node + 1);
        let slots = format!("CLUSTER ADDSLOTSRANGE {slots}");
        let steps = ["FLUSHALL", "CLUSTER RESET HARD", &own, &slots];
        assert_eq!(cluster.client(node).pipeline(steps), ["OK"; 4]);
        cluster.client(node).ok("CLIENT KILL TYPE normal");
    }
    let bus = cluster.client(1).ok("CONFIG GET cluster-port").get("cluster-port").text();
    cluster.client(0).ok(format!("CLUSTER MEET 127.0.0.1 {} {bus}", cluster.address(1).port()));
    assert_served_by(&cluster, &proxy, 0);
}

#[test]
fn a_node_that_was_reset_and_put_to_other_use_is_not_followed() {
    let (cluster, mut bus) = (Cluster::with_plan(replicated(&[])), Bus::default());
    bus.intercept(&cluster);
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 10ms}");
    // Its old peers would believe its claims.
    bus.cut_off(&cluster, 5);
    let steps = ["CLUSTER RESET SOFT", "CLUSTER ADDSLOTSRANGE 0 16383", "CLUSTER BUMPEPOCH"];
    assert!(!cluster.client(5).pipeline(steps).iter().any(Value::is_error));
    let asked = cluster.calls_on(5, "cluster|slots");
    eventually("it has been asked", || cluster.calls_on(5, "cluster|slots") > asked);
    wait_for_refreshes(&proxy, 2);
    assert!(!proxy.log().contains("slots moved"), "{}", proxy.log());
    assert_eq!(proxy.client().call("INCR b"), 1);
    assert_eq!(cluster.client(0).call("GET b"), "1");
}

#[test]
fn a_replica_that_still_lists_the_forgotten_master_does_not_bring_it_back() {
    let mut cluster = Cluster::start();
    let straggler = cluster.add_replica(0);
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 50s, refresh: 10ms}");
    let id = cluster.node_id(2);
    cluster.server(2).kill();
    write_off(&cluster, &id);
    assert_served_by(&cluster, &proxy, 0);
    let asked = cluster.calls_on(straggler, "cluster|slots");
    eventually("it has been asked", || cluster.calls_on(straggler, "cluster|slots") > asked);
    wait_for_refreshes(&proxy, 2);
    assert!(!proxy.log().contains("joined"), "{}", proxy.log());
}
