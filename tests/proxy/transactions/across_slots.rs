//! A transaction without WATCH is split by slot.

use std::time::Duration;

use super::*;

#[test]
fn fan_outs_and_emulated_commands_see_what_came_before() {
    compare(|pair| {
        check_transaction(pair, &["MSET a 1 b 2 c 3", "INCR a", "MGET c a b a", "EXPIRE b 100"]);
        check_transaction(pair, &["INCR a", "RENAME a b", "INCR b", "EXISTS a b c", "DEL b c"]);
        check_transaction(pair, &["SADD a x y", "SADD b y", "SINTERSTORE c a b", "SCARD c"]);
        check_transaction(pair, &["DBSIZE", "FLUSHDB", "SET a 1", "KEYS *", "SET b 1", "DBSIZE"]);
        check_transaction(pair, &["BLPOP x y 0", "RPUSH y 1", "BLPOP x y 0", "RENAME x y"]);
    });
}

#[test]
fn a_long_transaction_waits_for_no_slot_before_sending_to_the_next() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(0);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let keys: Vec<_> = (0..1000).map(|number| format!("key:{number}")).collect();
    let commands: Vec<_> = keys.iter().map(|key| format!("APPEND {key} {key}")).collect();
    let elsewhere = keys.iter().filter(|key| slot_of(key) > 5460).count() as u64;
    relay.stall();
    let count = client.send_all(wrapped(&commands.iter().map(String::as_str).collect::<Vec<_>>()));
    eventually("the other nodes have run their parts", || cluster.calls("append") == elsewhere);
    relay.resume();
    let lengths: Vec<_> = keys.iter().map(|key| key.len() as i64).collect();
    assert_eq!(client.replies(count).pop().unwrap().items(), lengths);
    proxy.wait_for_metric("slotmux_cross_slot_emulations_total", &[("command", "exec")], 1);
}

#[test]
fn pushes_and_messages_wait_for_the_other_slots() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(0);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    relay.stall();
    client.send_all(wrapped(&["PUBLISH a go", "RPUSH a job", "SET b details", "SET c seen"]));
    eventually("the first parts are sent", || cluster.calls("set") == 1);
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(cluster.calls("rpush") + cluster.calls("publish"), 0);
    relay.resume();
    assert_eq!(client.replies(6)[5].items()[1], 1);
    assert_eq!(cluster.calls("publish"), 1);
}

#[test]
fn the_reply_says_which_commands_ran() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(0);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let commands = ["INCR a", "INCR b", "MSET {a}2 x {b}2 x", "RPUSH c job", "PING"];

    relay.drop_reply_to("EXEC");
    let reply = transact(&mut client, &commands);
    assert_eq!(reply.items()[0], 1);
    for (index, words) in [(1, "unknown"), (2, "unknown"), (3, "did not run"), (4, "did not run")] {
        assert!(reply.items()[index].error().contains(words), "{reply:?}");
    }
    assert_eq!(client.call("MGET a b").texts(), ["1", "1"]);

    cluster.client(0).ok("CONFIG SET maxmemory 1");
    let reply = transact(&mut client, &commands);
    assert_eq!(reply.items()[0], 2);
    for (index, words) in [(1, "did not run"), (2, "only some of its keys"), (3, "did not run")] {
        assert!(reply.items()[index].error().contains(words), "{reply:?}");
    }
    for (before, commands) in [("PING", &["INCR b", "RPUSH c job"][..]), ("WATCH b", &["INCR b"])] {
        client.ok(before);
        let reply = transact(&mut client, commands);
        assert!(reply.error().starts_with("EXECABORT Transaction discarded because of: OOM"));
    }
    assert_eq!(client.call("MGET a b").texts(), ["2", "1"]);
    assert_eq!(client.call("EXISTS c"), 0);
}

#[test]
fn splitting_can_be_refused() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {cross_slot: refuse}");
    let mut client = proxy.client();
    for commands in [&["SET a 1", "SET b 1"][..], &["MSET a 1 b 1"]] {
        assert!(transact(&mut client, commands).error().starts_with("CROSSSLOT"));
    }
    assert!(transact(&mut client, &["SET a 1", "RENAME a b"]).error().starts_with("EXECABORT"));
    assert!(transact(&mut client, &["FLUSHDB", "SET a 1"]).error().contains("'flushdb'"));
    assert_eq!(transact(&mut client, &["DBSIZE"]).items(), [0]);
    assert_eq!(transact(&mut client, &["INCR a", "PUBLISH b x", "INCR {a}2"]).items(), [1, 0, 1]);
}
