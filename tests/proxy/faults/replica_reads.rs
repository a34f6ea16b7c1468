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

/// Waits until a whole pipeline of reads goes to one node.
#[track_caller]
fn wait_until_all_reads_go_to(cluster: &Cluster, proxy: &Proxy, node: usize) {
    eventually("the node serves all reads", || {
        let before = cluster.calls_on(node, "get");
        assert_eq!(proxy.client().pipeline(["GET a"; 40]), ["1"; 40]);
        cluster.calls_on(node, "get") == before + 40
    });
}

#[test]
fn nearest_reads_from_the_node_with_the_shortest_round_trip() {
    let (_, cluster) = start("replica", &[]);
    let relays = [0, 1].map(|node| cluster.put_behind_relay(node));
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: nearest, zone: nowhere}");
    for near in [1, 0] {
        relays[near].slow_down(Duration::ZERO);
        relays[1 - near].slow_down(Duration::from_millis(50));
        wait_until_all_reads_go_to(&cluster, &proxy, near);
    }
}

#[test]
#[ignore = "needs availability-zone"]
fn nearest_prefers_the_own_zone_on_valkey_9() {
    let (_, cluster) = start("replica", &[]);
    let relay = cluster.put_behind_relay(1);
    relay.slow_down(Duration::from_millis(20));
    cluster.client(1).ok("CONFIG SET availability-zone east");
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: nearest, zone: east}");
    wait_until_all_reads_go_to(&cluster, &proxy, 1);
    cluster.client(1).ok("CONFIG SET availability-zone west");
    wait_until_all_reads_go_to(&cluster, &proxy, 0);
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
fn a_key_that_has_migrated_is_never_reported_missing() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: replica}");
    let mut client = proxy.client();
    client.pipeline(["SET a 1", "SET {a}stays 2", "HSET {a}hash f v", "SADD {a}set m"]);
    cluster.wait_until_replicated(2);
    wait_until_read_from(&cluster, &proxy, 5);
    let reads = [
        "GET a",
        "MGET {a}stays a",
        "EXISTS {a}stays a",
        "TTL a",
        "TYPE a",
        "GETRANGE a 0 5",
        "HGETALL {a}hash",
        "HMGET {a}hash f",
        "SISMEMBER {a}set m",
        "GET {a}never",
    ];
    let expected = client.pipeline(reads);
    // Each proxy learns of the migration from its first read, so each read gets a proxy.
    let proxies = reads.map(|_| Proxy::with_config(&cluster, "cluster: {read_from: replica}"));
    proxies.iter().for_each(|proxy| wait_until_read_from(&cluster, proxy, 5));
    cluster.begin_migration(slot_of("a"), 0).migrate_keys(["a", "{a}hash", "{a}set"]);
    cluster.wait_until_replicated(2);
    let found: Vec<_> =
        proxies.iter().zip(reads).map(|(it, read)| it.client().call(read)).collect();
    assert_eq!(found, expected);
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn no_key_is_missing_during_an_atomic_migration_on_newer_servers() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: replica}");
    let mut client = proxy.client();
    client.ok("SET a 1");
    cluster.wait_until_replicated(2);
    wait_until_read_from(&cluster, &proxy, 5);
    thread::scope(|scope| {
        let mover = scope.spawn(|| [0, 1].map(|to| cluster.move_slot_atomically(slot_of("a"), to)));
        while !mover.is_finished() {
            assert_eq!(client.pipeline(["GET a"; 10]), ["1"; 10]);
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_replica_is_used_where_info_is_denied() {
    let (_, cluster) = start("replica", &[]);
    cluster.on_every_node("ACL SETUSER proxy on >secret ~* &* +@all -info");
    let settings = "cluster: {read_from: replica, username: proxy, password: secret}";
    wait_until_read_from(&cluster, &Proxy::with_config(&cluster, settings), 1);
}
