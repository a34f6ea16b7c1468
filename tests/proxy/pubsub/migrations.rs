//! Moving a slot gives no keyspace event, and hides none.

use std::collections::HashSet;

use super::*;

const EVENTS: &str = "__keyevent@0__:*";

fn with_keys(count: usize) -> (Cluster, Proxy) {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut client = proxy.client();
    client.pipeline((0..count).map(|number| format!("SET {{a}}idle{number} x EX 1000")));
    client.pipeline(["RPUSH {a}list x", "HSET {a}hash f x", "XADD {a}stream * f x"]);
    client.ok("CONFIG SET notify-keyspace-events EAn");
    (cluster, proxy)
}

#[track_caller]
fn assert_event(listener: &mut Client, action: &str, key: &str) {
    assert_eq!(next_line(listener), format!("pmessage {EVENTS} __keyevent@0__:{action} {key}"));
}

/// Returns when the worker has passed on all that the nodes have reported so far.
#[track_caller]
fn catch_up(listener: &mut Client) {
    subscribe(listener, "SUBSCRIBE __keyevent@0__:none");
    subscribe(listener, "UNSUBSCRIBE __keyevent@0__:none");
}

fn idle_keys_move_silently(keys: usize, move_slot: fn(&Cluster, u16, usize)) {
    let (cluster, proxy) = with_keys(keys);
    let mut listener = subscriber(&proxy, &format!("PSUBSCRIBE {EVENTS}"));
    let mut creations = subscriber(&proxy, "SUBSCRIBE __keyevent@0__:new");
    for node in [0, 1, 2] {
        move_slot(&cluster, slot_of("a"), node);
        [&mut listener, &mut creations].into_iter().for_each(catch_up);
        let key = format!("{{a}}{node}");
        proxy.client().ok(["SET", &key, "x"]);
        assert_event(&mut listener, "new", &key);
        assert_event(&mut listener, "set", &key);
        assert_eq!(next_line(&mut creations), format!("message __keyevent@0__:new {key}"));
    }
    assert_drained(&mut listener, "PUNSUBSCRIBE");
    assert_drained(&mut creations, "UNSUBSCRIBE");
}

/// Returns false if the subscriber was disconnected, and had not heard anything twice by then.
fn are_writes_reported_once(
    proxy: &Proxy,
    writer: &mut Client,
    round: usize,
    moves: impl FnOnce(),
) -> bool {
    let mut listener = subscriber(proxy, &format!("PSUBSCRIBE {EVENTS}"));
    let count = under_load(|number| drop(writer.ok(format!("SET {{a}}{round}.{number} x"))), moves);
    let events = |number| {
        ["new", "set"]
            .map(|it| format!("pmessage {EVENTS} __keyevent@0__:{it} {{a}}{round}.{number}"))
    };
    let mut expected: HashSet<_> = (0..count).flat_map(events).collect();
    let _ = listener.try_send_raw(&Command::new("PUNSUBSCRIBE").encode());
    while let Ok(frame) = listener.try_push() {
        if frame.items()[0] != "pmessage" {
            // What was owed before the confirmation may be followed by a disconnection.
            assert!(expected.is_empty() || listener.try_call("PING").is_err(), "{expected:?}");
            return expected.is_empty();
        }
        assert!(expected.remove(&line(&frame)), "{frame:?} is one too many");
    }
    assert!(told_of_gaps(proxy) > 0.0);
    false
}

/// A proxy that is short of CPU cannot always tell where the importer's own events begin.
fn writes_amid_an_atomic_migration_are_reported_once(is_writer_elsewhere: bool) {
    let (cluster, other) = with_keys(500);
    let proxy = Proxy::start(&cluster);
    let mut writer = if is_writer_elsewhere { other.client() } else { proxy.client() };
    let is_whole = |round: &usize| {
        let moves = || cluster.move_slot_atomically(slot_of("a"), round % 3);
        are_writes_reported_once(&proxy, &mut writer, *round, moves)
    };
    assert_eq!((0..15).filter(is_whole).take(3).count(), 3);
}

#[test]
fn keys_that_move_one_by_one_have_no_events() {
    idle_keys_move_silently(200, Cluster::move_slot);
}

#[test]
fn writes_amid_keys_that_move_one_by_one_are_reported_once() {
    let (cluster, other) = with_keys(500);
    let moves = || [0, 1, 2].into_iter().for_each(|node| cluster.move_slot(slot_of("a"), node));
    assert!(are_writes_reported_once(&Proxy::start(&cluster), &mut other.client(), 0, moves));
}

#[test]
#[ignore = "needs atomic slot migration"]
fn keys_that_move_atomically_have_no_events_on_newer_servers() {
    idle_keys_move_silently(2000, Cluster::move_slot_atomically);
    idle_keys_move_silently(1, Cluster::move_slot_atomically);
}

#[test]
#[ignore = "needs atomic slot migration"]
fn writes_amid_an_atomic_migration_are_reported_once_on_newer_servers() {
    writes_amid_an_atomic_migration_are_reported_once(false);
}

#[test]
#[ignore = "needs atomic slot migration"]
fn another_proxys_writes_amid_an_atomic_migration_are_reported_once_on_newer_servers() {
    writes_amid_an_atomic_migration_are_reported_once(true);
}

#[test]
#[ignore = "needs atomic slot migration"]
fn a_cache_ends_up_current_after_atomic_migrations_on_newer_servers() {
    let (cluster, proxy) = with_keys(10);
    let mut reader = proxy.client().speaking(Protocol::Resp3);
    reader.ok("CLIENT TRACKING ON");
    for (node, key) in [(0, "{a}idle0"), (1, "{a}missing")] {
        reader.ok(["GET", key]);
        reader.take_pushes();
        cluster.move_slot_atomically(slot_of("a"), node);
        cluster.client(node).ok(["SET", key, "changed"]);
        assert_eq!(next_line(&mut reader), format!("invalidate {key}"));
    }
}

#[test]
fn a_clients_restore_and_del_in_a_migrating_slot_are_shown() {
    let (cluster, proxy) = with_keys(2);
    let mut client = proxy.client();
    let dump = client.ok("DUMP {a}idle0");
    let mut listener = subscriber(&proxy, &format!("PSUBSCRIBE {EVENTS}"));
    let _migration = cluster.begin_migration(slot_of("a"), 0);
    client.ok([b"RESTORE", &b"{a}restored"[..], b"0", dump.bytes()]);
    assert_event(&mut listener, "new", "{a}restored");
    assert_event(&mut listener, "restore", "{a}restored");

    cluster.client(0).pipeline(["ASKING", "SET {a}idle1 again"]);
    next_lines(&mut listener, 2);
    client.ok("DEL {a}idle1");
    assert_event(&mut listener, "del", "{a}idle1");
}
