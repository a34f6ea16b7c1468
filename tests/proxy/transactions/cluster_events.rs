//! A transaction runs once and whole or not at all, and a watch in doubt aborts.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::watch::increment_optimistically;
use super::*;

#[test]
fn a_transaction_follows_a_migration_once_and_whole() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let both_keys = ["INCR {a}1", "INCR {a}2"];
    client.ok("MSET {a}1 0 {a}2 0");
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    assert_eq!(transact(&mut client, &both_keys).items(), [1, 1]);
    assert_eq!(transact(&mut client, &["INCR {a}new", "INCR {a}new"]).items(), [1, 2]);

    migration.migrate_keys(["{a}1"]);
    client.send_all(wrapped(&both_keys));
    eventually("the transaction is held", || {
        proxy.metric("slotmux_redirects_total", &[("kind", "tryagain")]) > 0.0
    });
    migration.migrate_keys(["{a}2"]);
    assert_eq!(client.replies(4)[3].items(), [2, 2]);
    migration.finish();
    assert_eq!(transact(&mut client, &both_keys).items(), [3, 3]);
}

#[test]
fn a_watch_aborts_when_its_slot_has_moved() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for (commands, to) in [(&["INCR a"][..], 0), (&["PING"], 1)] {
        client.ok("WATCH {a}missing");
        cluster.move_slot(slot_of("a"), to);
        assert_eq!(transact(&mut client, commands), Value::NullArray);
        client.ok("WATCH {a}missing");
        assert!(!transact(&mut client, commands).is_nil());
    }
    assert_eq!(client.call("GET a"), "1");
}

#[test]
fn a_watched_key_that_is_created_on_the_importer_aborts() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut client, mut other) = (proxy.client(), proxy.client());
    client.ok("SET a 0");
    client.ok("WATCH {a}lock");
    let _migration = cluster.begin_migration(slot_of("a"), 0);
    other.ok("SET {a}lock taken");
    assert!(transact(&mut client, &["INCR a"]).is_nil());
    assert_eq!(client.call("GET a"), "0");

    // The connection of the refused EXEC is used again, and watches nothing any more.
    client.ok("WATCH a");
    assert_eq!(transact(&mut client, &["INCR a"]).items(), [1]);

    // A key that is on the importer already can be watched there.
    for (change, aborts) in [("SET {a}lock again", true), ("PING", false)] {
        client.ok("WATCH {a}lock");
        other.ok(change);
        assert_eq!(transact(&mut client, &["DEL {a}lock"]).is_nil(), aborts);
    }
}

#[test]
fn a_watch_aborts_after_a_failover() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("WATCH a");
    cluster.failover(5);
    assert!(transact(&mut client, &["INCR a"]).is_nil());
    client.ok("WATCH a");
    assert_eq!(transact(&mut client, &["INCR a"]).items(), [1]);
}

#[test]
fn a_lost_connection_never_runs_a_transaction_twice_or_unguarded() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for before in ["PING", "WATCH a"] {
        client.ok(before);
        relay.drop_reply_to("EXEC");
        assert!(transact(&mut client, &["INCR a"]).error().contains("outcome is unknown"));
    }
    relay.drop_reply_to("EXEC");
    assert_eq!(transact(&mut client, &["GET a"]).items(), ["2"]);

    client.ok("WATCH a");
    relay.cut_connections();
    client.ok("WATCH {a}2");
    assert!(transact(&mut client, &["INCR a"]).is_nil());
    assert_eq!(client.call("GET a"), "2");
}

#[test]
fn no_update_is_lost_or_repeated_while_the_slot_moves_back_and_forth() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let is_moving = AtomicBool::new(true);
    let count = |step: fn(&mut Client)| {
        let mut client = proxy.client();
        std::iter::repeat_with(|| step(&mut client))
            .take_while(|()| is_moving.load(Relaxed))
            .count()
            + 1
    };
    let increment_both = |client: &mut Client| {
        let reply = transact(client, &["INCR {a}1", "INCR {a}2"]);
        assert_eq!(reply.items()[0], reply.items()[1]);
    };
    let counts = thread::scope(|scope| {
        let steps = [increment_optimistically, increment_optimistically, increment_both];
        let threads = steps.map(|step| scope.spawn(move || count(step)));
        (0..6).for_each(|round| cluster.move_slot(slot_of("a"), round % 3));
        is_moving.store(false, Relaxed);
        threads.map(|thread| thread.join().unwrap())
    });
    let expected = [counts[0] + counts[1], counts[2]].map(|count| count.to_string());
    assert_eq!(proxy.client().call("MGET a {a}2").texts(), expected);
}
