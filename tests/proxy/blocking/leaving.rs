//! A client that leaves takes nothing with it.

use super::*;

#[test]
fn the_wait_of_a_client_that_left_is_cancelled() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut waiter = proxy.client();
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    drop(waiter);
    wait_until_blocked(&cluster, 2, 0);
    let replies = proxy.client().pipeline(["RPUSH a x", "LRANGE a 0 -1"]);
    assert_eq!(replies[1].texts(), ["x"]);
    proxy.wait_for_metric("slotmux_leased_connections", &[], 0);
}

#[test]
fn what_was_popped_for_a_client_that_left_is_put_back() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut node = cluster.client(2);
    let list = ("RPUSH a x y z", "LRANGE a 0 -1", vec!["x", "y", "z"]);
    let sorted = ("ZADD a -inf x 0.1 y 3 z", "ZRANGEBYSCORE a (-1 0.1", vec!["y"]);
    for (wait, (fill, read, expected)) in [
        ("BLPOP a 0", &list),
        ("BRPOP {a}other a 0", &list),
        ("BLMPOP 0 1 a LEFT COUNT 2", &list),
        ("BLMPOP 0 2 {a}other a right COUNT 5", &list),
        ("BLMOVE a {a}other LEFT RIGHT 0", &list),
        ("BRPOPLPUSH a {a}other 0", &list),
        ("BZPOPMIN a 0", &sorted),
        ("BZPOPMAX a 0", &sorted),
        ("BZMPOP 0 1 a MIN COUNT 2", &sorted),
    ] {
        for protocol in Protocol::BOTH {
            let mut waiter = proxy.client().speaking(protocol);
            waiter.send(wait);
            wait_until_blocked(&cluster, 2, 1);
            // The reply is held up until the proxy has seen the client leave.
            relay.stall_if(|traffic| traffic.contains("\nx\r") || traffic.contains("\nz\r"));
            node.ok(*fill);
            // A full node would refuse a plain push.
            node.ok("CONFIG SET maxmemory 1");
            let cancellations = || cluster.calls_on(2, "client|unblock");
            let earlier = cancellations();
            drop(waiter);
            eventually("the proxy cancels the wait", || cancellations() > earlier);
            relay.resume();
            let count = if fill.starts_with('Z') { "ZCARD a" } else { "LLEN a" };
            eventually(&format!("{wait} is undone"), || node.call(count) == 3);
            assert_eq!(node.call(*read).texts(), *expected, "{wait}");
            assert_eq!(node.call("DEL a {a}other"), 1, "{wait}");
            node.ok("CONFIG SET maxmemory 0");
        }
    }
}

#[test]
fn a_blocked_client_that_sends_more_than_the_query_limit_is_dropped_and_pops_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {query_limit: 1mb}");
    let mut client = proxy.client();
    let filler = Command::new("APPEND c").arg([b'x'; 1000]).encode();
    let blocked = |wait: &str| {
        let mut waiter = proxy.client();
        waiter.send(wait);
        eventually("the client is blocked", || blocked_on(proxy.client()) == 1);
        waiter
    };
    for (wait, dropped) in [("BLPOP a 0", 1), ("BLPOP a b 0", 2)] {
        let mut modest = blocked(wait);
        modest.send_raw(&filler.repeat(900));
        client.ok("RPUSH a x");
        assert_eq!(modest.reply().texts(), ["a", "x"], "{wait}");
        assert_eq!(modest.replies(900)[899], 900_000, "{wait}");
        client.ok("DEL c");

        eventually("no client is blocked", || blocked_on(proxy.client()) == 0);
        let mut flooder = blocked(wait);
        // The connection may be closed before all is written.
        let _ = flooder.try_send_raw(&filler.repeat(1100));
        assert_eq!(flooder.replies_until_closed(), [""; 0], "{wait}");
        let reason = [("reason", "query_limit")];
        proxy.wait_for_metric("slotmux_clients_dropped_total", &reason, dropped);
        proxy.wait_for_metric("slotmux_leased_connections", &[], 0);
        wait_until_blocked(&cluster, 2, 0);

        // Waiters are served in order of arrival, so one that was left over would come first.
        let mut successor = blocked(wait);
        client.ok("RPUSH a y z");
        assert_eq!(successor.reply().texts(), ["a", "y"], "{wait}");
        assert_eq!(client.call("LPOP a 5").texts(), ["z"], "{wait}");
        assert_eq!(client.call("EXISTS c"), 0, "what it sent behind {wait} has run");
    }
}
