//! A client that leaves takes nothing with it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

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

#[test]
fn what_cannot_be_put_back_is_kept_aside() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut waiter = proxy.client();
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    relay.stall_if(|traffic| traffic.contains("precious"));
    cluster.client(2).pipeline(["RPUSH a precious", "SET a text"]);
    drop(waiter);
    eventually("the proxy cancels the wait", || cluster.calls_on(2, "client|unblock") > 0);
    relay.resume();
    eventually("the log names a key", || proxy.log().contains("stranded:"));
    let keys = (0..3).flat_map(|node| cluster.client(node).ok("KEYS *stranded*").texts());
    let [key] = &keys.collect::<Vec<_>>()[..] else { panic!("one stranded key") };
    assert_eq!(cluster.client_for(key).call(["LPOP", key]), "precious");
}

#[test]
fn without_client_unblock_a_wait_still_follows_its_slot_and_ends_with_its_client() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -client|unblock");
    let proxy = Proxy::start(&cluster);
    let (mut waiter, mut other) = (proxy.client(), proxy.client());
    let denials = || proxy.log().matches("refused CLIENT UNBLOCK").count();
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    let migration = cluster.begin_migration(slot_of("a"), 0);
    other.ok("RPUSH a x");
    eventually("the proxy tries to end the wait", || denials() == 1);
    migration.finish();
    assert_eq!(waiter.reply().texts(), ["a", "x"]);

    waiter.send("BLPOP b 0");
    wait_until_blocked(&cluster, 0, 1);
    drop(waiter);
    wait_until_blocked(&cluster, 0, 0);
}

#[test]
fn without_client_unblock_a_reply_on_its_way_is_still_put_back() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -client|unblock");
    let (listener, node) = (TcpListener::bind("127.0.0.1:0").unwrap(), cluster.address(2));
    let yaml =
        format!("cluster: {{address_map: {{'{node}': '{}'}}}}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for proxy in listener.incoming().flatten() {
            thread::spawn(move || relay_with_a_late_reply(&proxy, &TcpStream::connect(node)?));
        }
    });
    let proxy = Proxy::with_config(&cluster, &yaml);
    let mut waiter = proxy.client();
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    let mut node = cluster.client(2);
    node.ok("RPUSH a precious");
    drop(waiter);
    eventually("the element is back", || node.call("LLEN a") == 1);
}

/// A reply that contains `precious` arrives only when the proxy has stopped sending.
fn relay_with_a_late_reply(mut proxy: &TcpStream, mut node: &TcpStream) -> io::Result<()> {
    let (mut from, mut to) = (proxy.try_clone()?, node.try_clone()?);
    let mut requests = Some(thread::spawn(move || io::copy(&mut from, &mut to)));
    let mut buffer = [0; 65536];
    while let length @ 1.. = node.read(&mut buffer)? {
        if memchr::memmem::find(&buffer[..length], b"precious").is_some() {
            requests.take().map(thread::JoinHandle::join);
        }
        proxy.write_all(&buffer[..length])?;
    }
    Ok(())
}
