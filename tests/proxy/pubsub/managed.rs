//! Nodes that lack commands, as those of managed services do.

use super::*;

fn denying(rules: &str) -> (Cluster, Proxy) {
    let cluster = Cluster::start();
    cluster.on_every_node(format!("ACL SETUSER proxy on >secret ~* &* +@all {rules}"));
    let proxy = Proxy::with_config(&cluster, "cluster: {username: proxy, password: secret}");
    (cluster, proxy)
}

#[test]
fn subscriptions_follow_a_slot_without_memory_and_most_of_cluster() {
    let (cluster, proxy) =
        denying("-memory -cluster +cluster|info +cluster|nodes +cluster|slots +cluster|myid");
    let mut client = proxy.client();
    client.ok("MSET {a}moved 1 {a}deleted 1");
    client.ok("CONFIG SET notify-keyspace-events KA");
    let (mut events, mut shard) =
        (subscriber(&proxy, "PSUBSCRIBE __keyspace@0__:*"), subscriber(&proxy, "SSUBSCRIBE a"));
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}moved"]);
    client.ok("DEL {a}deleted");
    assert_eq!(next_line(&mut events), "pmessage __keyspace@0__:* __keyspace@0__:{a}deleted del");
    migration.finish();
    eventually("the shard channel has followed", || {
        cluster.client(0).ok("PUBSUB SHARDCHANNELS").texts() == ["a"]
    });
    client.ok("SPUBLISH a x");
    assert_eq!(next_line(&mut shard), "smessage a x");
    assert_drained(&mut events, "PUNSUBSCRIBE");
}

#[test]
fn a_command_that_the_nodes_deny_is_named_in_the_error() {
    let (_cluster, proxy) = denying("-psubscribe -pubsub -client|tracking");
    for protocol in Protocol::BOTH {
        let mut client = proxy.client().speaking(protocol);
        for (command, name) in [
            ("PSUBSCRIBE a*", "psubscribe"),
            ("PSUBSCRIBE __keyspace@0__:*", "psubscribe"),
            ("PUBSUB NUMPAT", "pubsub"),
            ("CLIENT TRACKING ON", "tracking"),
            ("CLIENT TRACKING ON BCAST", "tracking"),
        ] {
            let error = client.call(command).error().to_lowercase();
            assert!(error.contains(name), "{command}: {error}");
        }
        subscribe(&mut client, "SUBSCRIBE a");
    }
}
