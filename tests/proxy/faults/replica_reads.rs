//! `cluster.read_from`. The cluster has one master, node 0, and its replica, node 1.

use super::*;

fn start(read_from: &str, server_args: &[&str]) -> (Proxy, Cluster) {
    let node_timeout = Duration::from_secs(600);
    let cluster =
        Cluster::with_plan(ClusterPlan { masters: 1, node_timeout, ..replicated(server_args) });
    let settings = format!("cluster: {{read_from: {read_from}, timeout: 1h}}");
    let proxy = Proxy::with_config(&cluster, &settings);
    proxy.client().ok("SET a 1");
    cluster.wait_until_replicated(0);
    wait_until_read_from(&cluster, &proxy, 1);
    (proxy, cluster)
}

#[track_caller]
fn wait_until_read_from(cluster: &Cluster, proxy: &Proxy, node: usize) {
    let (mut client, before) = (proxy.client(), cluster.calls_on(node, "strlen"));
    eventually("the node serves reads", || {
        assert_eq!(client.call("STRLEN a"), 1);
        cluster.calls_on(node, "strlen") > before
    });
}

#[test]
fn only_plain_reads_go_to_the_replica() {
    let (proxy, cluster) = start("replica", &[]);
    let mut client = proxy.client();
    eventually("MGET is read from the replica", || {
        client.ok("MGET a b c");
        cluster.calls_on(1, "mget") > 0
    });

    assert_eq!(client.call(["EVAL", "return redis.call('INCR', KEYS[1])", "1", "b"]), 1);
    assert_eq!(client.pipeline(["MULTI", "GETRANGE a 0 0", "EXEC"])[2].texts(), ["1"]);
    assert_eq!(client.pipeline(["WATCH a", "GETRANGE a 0 0", "UNWATCH"])[1], "1");
    let mut tracker = proxy.client().speaking(Protocol::Resp3);
    assert_eq!(tracker.pipeline(["CLIENT TRACKING ON", "GETRANGE a 0 0"]), ["OK", "1"]);
    assert_eq!((cluster.calls_on(0, "getrange"), cluster.calls_on(1, "getrange")), (3, 0));
}

#[test]
fn any_shares_reads_between_master_and_replica() {
    let (proxy, cluster) = start("any", &[]);
    eventually("both serve one pipeline", || {
        cluster.on_every_node("CONFIG RESETSTAT");
        assert_eq!(proxy.client().pipeline(["GET a"; 100]), ["1"; 100]);
        cluster.calls_on(0, "get") > 0 && cluster.calls_on(1, "get") > 0
    });
}

#[test]
fn hot_keys_are_filled_from_the_master() {
    let (_, cluster) = start("replica", &[]);
    let settings = "{cluster: {read_from: replica}, hot_keys: {mode: cache, always: [hot]}}";
    let proxy = Proxy::with_config(&cluster, settings);
    wait_until_read_from(&cluster, &proxy, 1);
    cluster.client(1).ok("CLIENT PAUSE 600000 WRITE");
    let mut client = proxy.client();
    client.ok("SET hot new");
    eventually("the cache answers", || {
        let reply = client.call("GET hot");
        let cached = proxy.metric("slotmux_hot_key_reads_total", &[("source", "cache")]) > 0.0;
        cached && reply == "new"
    });
}

#[test]
fn a_replica_that_is_dead_loading_or_frozen_is_skipped() {
    let slow_load = ["--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024"];
    let (proxy, cluster) = start("replica", &slow_load);
    let mut client = proxy.client();
    client.pipeline((0..1500).map(|n| format!("SET key{n} {n}")));
    cluster.server(1).restart().unwrap();
    wait_until_read_from(&cluster, &proxy, 1);
    cluster.server(1).freeze().unwrap();
    assert_eq!(client.pipeline(["GET a"; 10]), ["1"; 10]);
    cluster.server(1).thaw().unwrap();
    wait_until_read_from(&cluster, &proxy, 1);
}

#[test]
fn a_replica_that_has_lost_its_master_is_skipped() {
    let (proxy, cluster) = start("replica", &[]);
    cluster.client(1).ok("CONFIG SET masterauth wrong");
    cluster.client(0).ok("CLIENT KILL TYPE replica");
    let mut client = proxy.client();
    client.ok("SET a 2");
    eventually("the master serves reads", || client.call("GET a") == "2");
    assert_eq!(cluster.client(1).pipeline(["READONLY", "GET a"]), ["OK", "1"]);
}

#[test]
fn reads_and_writes_follow_a_failover() {
    let (proxy, cluster) = start("replica", &[]);
    cluster.failover(1);
    assert_eq!(proxy.client().call("INCR a"), 2);
    wait_until_read_from(&cluster, &proxy, 0);
}

#[test]
fn a_master_that_migrates_keys_serves_its_own_reads() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: replica}");
    let mut client = proxy.client();
    client.ok("SET a 1");
    cluster.wait_until_replicated(2);
    wait_until_read_from(&cluster, &proxy, 5);
    cluster.begin_migration(slot_of("a"), 0).migrate_keys(["a"]);
    cluster.wait_until_replicated(2);
    eventually("the key is found on the importing master", || client.call("GET a") == "1");
}
