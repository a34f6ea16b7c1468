//! On a quiet cluster, waiting is as on a standalone server.

use super::*;

/// A command that waits, and one that ends its wait.
const WAKINGS: [(&str, &str); 11] = [
    ("BLPOP a 0", "RPUSH a x y"),
    ("BRPOP {a}1 {a}2 100.5", "RPUSH {a}2 x y"),
    ("BLMPOP 0 2 {a}3 {a}4 RIGHT COUNT 2", "RPUSH {a}4 x y z"),
    ("BLMOVE {a}5 {a}6 LEFT RIGHT 0", "RPUSH {a}5 x y"),
    ("BRPOPLPUSH {a}7 {a}8 100", "RPUSH {a}7 x y"),
    ("BZPOPMIN {a}9 0", "ZADD {a}9 1.5 x 2 y"),
    ("BZPOPMAX {a}10 {a}11 0", "ZADD {a}11 1.5 x inf y"),
    ("BZMPOP 0 1 {a}12 MIN COUNT 5", "ZADD {a}12 1 x 2 y"),
    ("XREAD BLOCK 0 STREAMS {a}s {a}new $ $", "XADD {a}s 7-1 f v"),
    ("XREAD COUNT 1 BLOCK 100000 STREAMS {a}new $", "XADD {a}new 0-1 f v"),
    ("XREADGROUP GROUP g me BLOCK 0 STREAMS {a}g >", "XADD {a}g 1-1 f v"),
];

#[test]
fn every_kind_of_waiter_is_woken_in_any_database() {
    let both = Differential::with_config("keyspace: {pins: [{name: a, database: 2}]}");
    for (protocol, db) in Protocol::BOTH.into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
        let [mut waiter, mut other] = [(); 2].map(|()| both.connect(protocol));
        waiter.check(format!("SELECT {db}"));
        other.check_script(&format!(
            "SELECT {db} \n XADD {{a}}s 5-1 f v \n XGROUP CREATE {{a}}g g $ MKSTREAM"
        ));
        for (wait, wake) in WAKINGS {
            waiter.send(wait);
            wait_until_blocked(&both.cluster, 2, 1);
            eventually("the twin waits", || blocked_on(Client::of_server(&both.oracle)) == 1);
            other.check(wake);
            assert!(!waiter.check_reply_to(wait).is_nil());
        }
        other.check_data();
        other.check("FLUSHALL");
    }
}

#[test]
fn ready_data_timeouts_and_errors_match() {
    compare_script(
        "RPUSH a 1 2 3
         BLPOP a 0
         BRPOP {a}none a 1
         BLPOP b 0.01
         BLMOVE b {b}2 LEFT LEFT 0.01
         BRPOPLPUSH b {b}2 0.001
         BZPOPMIN b 0.01
         BLMPOP 0.01 1 b LEFT
         XREAD BLOCK 10 STREAMS b $
         BLPOP a -1
         BLPOP a soon
         BLPOP a 1e300
         BLMPOP soon 1 a MIDDLE
         BLMPOP 0 0 a LEFT
         BZPOPMIN a 0
         XREAD BLOCK 1.5 STREAMS b $
         XREAD BLOCK 0 STREAMS a $
         XREAD BLOCK 0 STREAMS b c $
         XREAD BLOCK 0 STREAMS b bad-id
         XREADGROUP GROUP g me BLOCK 0 STREAMS b >
         XADD c 1-1 f v
         XADD c 2-1 f v
         XREAD BLOCK 10 STREAMS c +
         XREAD BLOCK 10 STREAMS c $
         XREAD BLOCK 0 STREAMS c 1-1",
    );
}

#[test]
fn waiters_are_served_in_order_and_stall_nobody() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut waiters: Vec<_> = (0..5).map(|_| proxy.client()).collect();
    for (earlier, waiter) in waiters.iter_mut().enumerate() {
        waiter.send_all(["BLPOP a 0", "INCR b"]);
        wait_until_blocked(&cluster, 2, earlier + 1);
    }
    let mut other = proxy.client();
    assert!(other.call("GET b").is_nil(), "a command behind a blocked one must wait");
    assert_eq!(other.call("RPUSH a 0 1 2 3 4"), 5);
    for (number, waiter) in waiters.iter_mut().enumerate() {
        assert_eq!(waiter.reply().texts(), ["a", &number.to_string()]);
        assert!(waiter.reply().integer() > 0);
    }
}

#[test]
fn a_wait_outlasts_the_cluster_timeout() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 2s}");
    assert_eq!(proxy.client().call("BLPOP a 3"), Value::NullArray);
    assert_eq!(cluster.calls("blpop"), 1);
}

#[test]
fn leases_are_capped_and_reused() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {max_leases: 2, hold: 1s}");
    let [mut first, mut second, mut third] = [(); 3].map(|()| proxy.client());
    first.ok("WATCH a");
    second.ok("WATCH a");
    assert!(third.call("WATCH a").error().contains("cluster.max_leases"));
    assert!(third.call("BLPOP a 0.01").is_nil());
    first.ok("UNWATCH");
    second.ok("UNWATCH");
    proxy.wait_for_metric("slotmux_leased_connections", &[], 0);

    let greetings = cluster.calls_on(2, "hello");
    for _ in 0..100 {
        assert_eq!(third.pipeline(["RPUSH a x", "BLPOP a 0"])[1].texts(), ["a", "x"]);
    }
    assert!(cluster.calls_on(2, "hello") - greetings < 10);
}

#[test]
fn client_unblock_ends_a_wait() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut waiter, mut other) = (proxy.client(), proxy.client());
    let id = waiter.call("CLIENT ID").integer();
    let unblocked = Value::Error("UNBLOCKED client unblocked via CLIENT UNBLOCK".into());
    for (how, expected) in [("TIMEOUT", Value::NullArray), ("ERROR", unblocked)] {
        waiter.send("BLPOP a 0");
        wait_until_blocked(&cluster, 2, 1);
        assert_eq!(other.call(format!("CLIENT UNBLOCK {id} {how}")), 1);
        assert_eq!(waiter.reply(), expected);
        assert_eq!(blocked_on(cluster.client(2)), 0);
    }
}

#[test]
fn a_tracking_client_hears_of_changes_to_a_stream_that_it_read() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut writer) = (proxy.client().speaking(Protocol::Resp3), proxy.client());
    writer.ok("XADD a 1-1 f v");
    reader.ok("CLIENT TRACKING ON");
    assert!(!reader.ok("XREAD BLOCK 0 STREAMS a 0").is_nil());
    writer.ok("XADD a 2-1 f v");
    assert_eq!(reader.push().items()[1].texts(), ["a"]);
}
