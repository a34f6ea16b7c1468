//! The cluster operations and the relay, checked without a proxy: a fault in them would otherwise
//! look like the proxy's.

use std::time::Duration;

use super::*;

#[test]
fn keys_a_b_and_c_live_on_three_masters() {
    let cluster = Cluster::start();
    assert_eq!(["b", "c", "a"].map(|key| cluster.owner_of_key(key)), [0, 1, 2]);
    for key in ["", "a", "{a}b", "{}a", "x{a}{b}", "{{a}}", "}{a", "{a"] {
        let slot = cluster.client(0).call(["CLUSTER", "KEYSLOT", key]);
        assert_eq!(slot, i64::from(slot_of(key)), "{key}");
    }
}

#[test]
fn data_follows_migration_failover_and_changes_of_shards() {
    let plan = ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() };
    let mut cluster = Cluster::with_plan(plan);
    cluster.client(2).ok("MSET a 1 {a}2 2");

    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["a"]);
    assert!(cluster.client(2).call("GET a").error().starts_with("ASK"));
    migration.finish();
    assert_eq!(cluster.client(0).call("MGET a {a}2").texts(), ["1", "2"]);

    assert_eq!(cluster.replicas_of(0), [3]);
    cluster.failover(3);
    assert_eq!(cluster.owner_of_key("a"), 3);

    let newcomer = cluster.add_shard();
    let its_replica = cluster.add_replica(newcomer);
    assert_eq!(cluster.replicas_of(newcomer), [its_replica]);
    cluster.move_slot(slot_of("a"), newcomer);
    assert_eq!(cluster.client(newcomer).call("GET a"), "1");

    cluster.remove_shard(newcomer, 1);
    assert_eq!(cluster.client(1).call("GET a"), "1");
    assert_eq!(cluster.masters(), [1, 2, 3]);
}

#[test]
fn a_server_can_be_frozen_and_restarted() {
    let server = Server::start(&["--requirepass", "secret"]).unwrap();
    let mut client = Client::of_server(&server);
    server.freeze().unwrap();
    client.send("INCR a");
    assert!(client.is_silent_for(Duration::from_millis(100)));
    server.thaw().unwrap();
    assert_eq!(client.reply(), 1);

    server.restart().unwrap();
    assert!(client.replies_until_closed().is_empty());
    assert!(Client::of_server(&server).call("GET a").is_nil());
}

#[test]
fn a_relay_stalls_and_drops_replies() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let redirect = cluster.client(0).call("GET a");
    assert!(redirect.error().ends_with(&relay.address().to_string()));

    let mut client = Client::connect(relay.address());
    relay.stall();
    client.send("INCR a");
    assert!(client.is_silent_for(Duration::from_millis(100)));
    relay.resume();
    assert_eq!(client.reply(), 1);

    relay.drop_reply_to("INCR");
    assert!(client.try_call("INCR a").is_err());
    assert_eq!(Client::connect(relay.address()).call("GET a"), "2");
}
