//! Masters are replaced, by plan and by force.

use super::*;

#[test]
fn writes_wait_for_the_successor_of_the_only_seed() {
    let cluster = Cluster::with_plan(replicated(&[]));
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    let mut client = proxy.client();
    assert_eq!(client.call("INCR b"), 1);
    cluster.wait_until_replicated(0);
    kill_unused(&cluster, &proxy, 0);
    assert_eq!(client.pipeline(["INCR b", "INCR a", "INCR b", "STRLEN b"]), [2, 1, 3, 1]);
    assert_eq!(cluster.owner_of_key("b"), 3);
}

#[test]
fn fan_outs_alone_lead_to_the_successor() {
    let cluster = Cluster::with_plan(replicated(&[]));
    let launch = || Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    let (reader, deleter) = (launch(), launch());
    reader.client().ok("MSET a 1 b 2 {a}old 3 {b}old 4");
    cluster.wait_until_replicated(2);
    kill_unused(&cluster, &deleter, 2);
    let mut deletion = deleter.client();
    deletion.send("DEL {a}old {b}old");
    assert_eq!(reader.client().call("MGET a b").texts(), ["1", "2"]);
    assert_eq!(deletion.reply(), 2);
}

#[test]
fn a_frozen_master_costs_only_the_writes_that_it_was_sent() {
    let cluster = Cluster::with_plan(replicated(&PARTIAL_COVERAGE));
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1h, timeout: 1h, hold: 50s}");
    let (mut writer, mut reader) = (proxy.client(), proxy.client());
    writer.ok("MSET {a}writer w {a}reader r");
    cluster.wait_until_replicated(2);
    cluster.server(2).freeze().unwrap();
    writer.send("INCR a");
    reader.send("GET {a}reader");
    assert!(writer.reply().error().contains("outcome is unknown"));
    assert_eq!(reader.reply(), "r");

    cluster.server(2).thaw().unwrap();
    wait_until_healthy(&cluster);
    assert_eq!(writer.call("GET {a}writer"), "w");
    assert_eq!(reader.call("INCR a"), 1);
}

#[test]
fn routing_leaves_a_master_that_is_cut_off_from_its_peers_and_stays_away() {
    let (cluster, mut bus) = (Cluster::with_plan(replicated(&[])), Bus::default());
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 20ms, hold: 50s}");
    let mut client = proxy.client();
    assert_eq!(client.call("INCR b"), 1);
    cluster.wait_until_replicated(0);
    bus.intercept(&cluster);
    bus.cut_off(&cluster, 0);
    eventually("the master knows that it is cut off", || !is_up(&cluster, 0));
    assert_eq!(client.call("INCR b"), 2);

    cluster.client(0).ok("CONFIG RESETSTAT");
    for count in 3..=30 {
        wait_for_refreshes(&proxy, 1);
        assert_eq!(client.call("INCR b"), count);
    }
    assert_eq!(cluster.client(0).ok("INFO errorstats").field("errorstat_CLUSTERDOWN"), None);
    assert_eq!(cluster.client(3).call("GET b"), "30");
}

#[test]
fn a_node_that_the_proxy_last_knew_as_failed_can_take_over() {
    let cluster = Cluster::with_plan(replicated(&[]));
    let relays = [0, 1, 2, 3, 4].map(|node| cluster.put_behind_relay(node));
    let successor = cluster.put_behind_relay(5);
    cluster.server(5).freeze().unwrap();
    for node in 0..5 {
        eventually("the replica has failed", || {
            cluster.client(node).ok("CLUSTER NODES").text().contains("slave,fail ")
        });
    }
    let proxy = Launcher::new().seed(relays[0].address()).config(NO_ROUTINE_REFRESH).start();
    relays.iter().chain([&successor]).for_each(ignore_topology_queries);
    cluster.server(5).thaw().unwrap();
    eventually("the proxy reaches it", || proxy.log().contains("is reachable again"));
    wait_until_healthy(&cluster);
    cluster.failover(5);
    cluster.client(5).ok("CLIENT PAUSE 1000 WRITE");
    assert_eq!(proxy.client().call("INCR a"), 1);
}

#[test]
fn a_rolling_restart_costs_no_error() {
    let cluster =
        Cluster::with_plan(ClusterPlan { node_timeout: Duration::from_secs(5), ..replicated(&[]) });
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    assert_costs_no_error(&proxy, || {
        for (master, replica) in [(0, 3), (1, 4), (2, 5)] {
            cluster.server(replica).restart().unwrap();
            cluster.failover(replica);
            let successor = cluster.calls_on(replica, "incr");
            let refusals = || cluster.client(master).ok("INFO errorstats").field("errorstat_MOVED");
            eventually("the proxy has moved on", || {
                refusals().is_some() && cluster.calls_on(replica, "incr") > successor + 20
            });
            cluster.server(master).restart().unwrap();
        }
    });
}

#[test]
fn adding_and_removing_a_shard_costs_no_error() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    assert_costs_no_error(&proxy, || {
        let newcomer = cluster.add_shard();
        for heir in [newcomer, 0] {
            cluster.move_slots([slot_of("a")], heir);
            cluster.move_slots([slot_of("b")], heir);
        }
        let count = || cluster.client(0).pipeline(["GET a", "GET b"]);
        let before = count();
        eventually("the proxy has moved on", || count().iter().zip(&before).all(|(a, b)| a != b));
        cluster.remove_shard(newcomer, 0);
    });
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn a_long_transaction_outlasts_a_pause_on_newer_servers() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 5s}");
    let (mut client, set) = (proxy.client(), format!("SET a {}", "x".repeat(20_000)));
    for _ in 0..3 {
        cluster.client_for("a").ok("CLIENT PAUSE 200 WRITE");
        let replies = client.pipeline([&["MULTI"], &[&set[..]; 8][..], &["EXEC"]].concat());
        assert_eq!(replies[9].items().len(), 8);
    }
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn atomic_slot_migration_costs_no_error_on_newer_servers() {
    let cluster = Cluster::start();
    assert!(cluster.migrates_atomically(), "this server migrates slots key by key only");
    let proxy = Proxy::with_config(&cluster, NO_ROUTINE_REFRESH);
    assert_costs_no_error(&proxy, || {
        for target in [0, 1, 2, 0, 2] {
            cluster.move_slot_atomically(slot_of("a"), target);
        }
    });
    assert!(proxy.metric("slotmux_redirects_total", &[("kind", "moved")]) > 0.0);
}
