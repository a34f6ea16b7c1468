//! Slots move and connections break under the proxy. Clients see order, and no write runs twice.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crate::support::*;

const REDIRECTS: &str = "slotmux_redirects_total";

/// Runs `work` while the slot of `a` moves back and forth. `work` gets a function that waits for
/// the next move to finish.
fn while_the_slot_moves(cluster: &Cluster, proxy: &Proxy, work: impl FnOnce(&dyn Fn()) + Send) {
    let mut bystander = proxy.client();
    let moves = AtomicUsize::new(0);
    let next_move = || {
        let seen = moves.load(Ordering::Relaxed);
        eventually("the slot has moved again", || moves.load(Ordering::Relaxed) > seen);
    };
    thread::scope(|scope| {
        let worker = scope.spawn(|| work(&next_move));
        for target in [0, 2].into_iter().cycle().take_while(|_| !worker.is_finished()) {
            cluster.move_slot(slot_of("a"), target);
            // If the slot came back before the proxy had seen it leave, a node could refuse one
            // write of a pipeline and run the next. The first would then rightly fail.
            bystander.ok("EXISTS a");
            moves.fetch_add(1, Ordering::Relaxed);
        }
    });
}

#[test]
fn moved_is_followed_and_remembered() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET a 1");
    cluster.move_slot(slot_of("a"), 0);
    assert_eq!(client.call("INCR a"), 2);

    cluster.client(2).ok("CONFIG RESETSTAT");
    assert_eq!(client.call("INCR a"), 3);
    assert_eq!(cluster.client(2).ok("INFO errorstats").field("errorstat_MOVED"), None);
}

#[test]
fn ask_is_followed_for_each_request_and_not_remembered() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    proxy.client().ok("SET {a}old 1");
    let _migration = cluster.begin_migration(slot_of("a"), 0);
    for protocol in Protocol::BOTH {
        let mut client = proxy.client().speaking(protocol);
        let replies =
            client.pipeline(["SADD {a}new x", "SCARD {a}new", "STRLEN {a}old", "DEL {a}new"]);
        assert_eq!(replies, [1, 1, 1, 1]);
    }
    eventually("ASK is counted", || proxy.metric(REDIRECTS, &[("kind", "ask")]) > 0.0);
}

#[test]
fn a_command_on_two_keys_waits_for_a_half_migrated_slot() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["RPUSH {a}from x y", "RPUSH {a}to z"]);
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}to"]);

    client.send("LMOVE {a}from {a}to LEFT RIGHT");
    assert!(client.is_silent_for(Duration::from_millis(200)));
    assert_eq!(proxy.client().call("INCR {a}other"), 1, "other clients are not held up");
    migration.finish();
    assert_eq!(client.reply(), "x");
    assert_eq!(client.call("LRANGE {a}to 0 -1").texts(), ["z", "x"]);
}

#[test]
fn a_request_that_outwaits_hold_gets_an_error_and_does_not_run() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 300ms}");
    let mut client = proxy.client();
    client.pipeline(["RPUSH {a}from x y", "RPUSH {a}to z"]);
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}to"]);

    let reply = client.call("LMOVE {a}from {a}to LEFT RIGHT");
    assert!(!reply.error().starts_with("ASK") && !reply.error().starts_with("MOVED"), "{reply:?}");
    migration.finish();
    assert_eq!(client.call("LRANGE {a}to 0 -1").texts(), ["z"]);
}

#[test]
fn a_stream_of_pushes_keeps_its_order_while_the_slot_moves() {
    const PUSHES: i64 = 100_000;
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    while_the_slot_moves(&cluster, &proxy, |next_move| {
        for first in (1..=PUSHES).step_by(2500) {
            client.send_all((first..first + 2500).map(|n| format!("RPUSH a {n}")));
            if first % 5000 == 1 {
                next_move();
            }
        }
        for length in 1..=PUSHES {
            assert_eq!(client.reply(), length);
        }
    });
    let list = client.call("LRANGE a 0 -1");
    assert_eq!(list.items().len() as i64, PUSHES);
    for (element, n) in list.items().iter().zip(1..) {
        assert_eq!(*element, n.to_string());
    }
    eventually("MOVED is counted", || proxy.metric(REDIRECTS, &[("kind", "moved")]) > 0.0);
}

#[test]
fn pipelined_fan_outs_keep_their_order_while_the_slot_moves() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp3);
    while_the_slot_moves(&both.cluster, &both.proxy, |next_move| {
        for _ in 0..10 {
            pair.check_pipeline((0..200).flat_map(|n| {
                [
                    format!("MSET a {n} {{a}}2 {n} b {n}"),
                    "INCR a".to_owned(),
                    "MGET a b {a}2 {a}missing".to_owned(),
                    "DEL {a}2 b".to_owned(),
                    "APPEND {a}2 x".to_owned(),
                ]
            }));
            next_move();
        }
    });
    pair.check_data();
}

#[test]
fn a_slot_is_followed_to_a_new_master() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2");
    let newcomer = cluster.add_shard();
    cluster.move_slot(slot_of("a"), newcomer);
    assert_eq!(client.call("MGET a b").texts(), ["1", "2"]);
    eventually("the new master is counted", || client.call("DBSIZE") == 2);
}

#[test]
fn the_topology_is_refreshed_without_any_traffic() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let queries =
        || ["slots", "shards", "nodes"].map(|kind| cluster.calls(&format!("cluster|{kind}")));
    proxy.client().ok("GET a");
    let at_start = queries();
    eventually("the proxy asks again", || queries() != at_start);
}

#[test]
fn a_manual_failover_costs_no_error() {
    let cluster =
        Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() });
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert_eq!(client.call("INCR a"), 1);
    cluster.failover(cluster.replicas_of(2)[0]);
    assert_eq!(client.call("INCR a"), 2);
}

#[test]
fn a_write_whose_reply_is_lost_is_not_sent_again() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET a 10");
    relay.drop_reply_to("INCR");
    let reply = client.call("INCR a");
    assert!(reply.error().contains("outcome is unknown"), "{reply:?}");
    assert_eq!(client.call("GET a"), "11");
}

#[test]
fn a_read_whose_reply_is_lost_is_sent_again() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET a four");
    relay.drop_reply_to("STRLEN");
    assert_eq!(client.call("STRLEN a"), 4);
    assert_eq!(cluster.calls("strlen"), 2);
}

#[test]
fn a_read_is_not_sent_again_behind_a_later_write() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET a four");
    relay.drop_reply_to("STRLEN");
    let replies = client.pipeline(["STRLEN a", "APPEND a teen"]);
    assert!(replies[0] == 4 || replies[0].is_error(), "the read saw the later write: {replies:?}");
}

#[test]
fn a_silent_node_times_out_and_its_late_reply_reaches_nobody() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 2s}");
    let mut client = proxy.client();
    client.ok("SET {a}2 mine");
    relay.stall();
    client.send("INCR a");
    assert_eq!(proxy.client().call("INCR b"), 1, "other shards are still served");
    assert!(client.reply().error().contains("outcome is unknown"));
    relay.resume();
    assert_eq!(client.call("GET {a}2"), "mine");
}
