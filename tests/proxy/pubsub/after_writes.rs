//! A message waits for its client's earlier writes, and the requests behind it do not wait for it.

use super::{next_line, subscriber};
use crate::support::*;

#[test]
fn only_the_message_waits_for_a_slow_write() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut client) = (subscriber(&proxy, "SUBSCRIBE b"), proxy.client());
    client.ok("MGET a b c");
    let published = cluster.calls("publish");

    relay.stall_if(|traffic| traffic.contains("slow"));
    let script = ["EVAL", "return redis.call('publish', 'b', 'three')", "1", "b"];
    client.send_all(["SET a slow", "PUBLISH b one", "SET b 1", "PUBLISH b two", "SET c 1"]);
    client.send(script);
    for key in ["b", "c"] {
        eventually("a later write runs", || cluster.client_for(key).call(["GET", key]) == "1");
    }
    assert_eq!(cluster.calls("publish"), published);

    relay.resume();
    assert!(client.replies(6).iter().all(|reply| !reply.is_error()));
    for text in ["one", "two", "three"] {
        assert_eq!(next_line(&mut listener), format!("message b {text}"));
    }
}

#[test]
fn a_script_on_atomic_keys_does_not_pass_a_message_that_waits() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    let proxy = Proxy::with_config(&cluster, "keyspace: {atomic: [{prefixes: ['{b}']}]}");
    let (mut listener, mut client) = (subscriber(&proxy, "SUBSCRIBE b"), proxy.client());
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    let script = "return redis.call('publish', 'b', ARGV[1])";
    client.ok("MGET a {b}1");
    // A script is pipelined once the proxy knows it.
    client.ok(["SCRIPT", "LOAD", script]);

    relay.stall_if(|traffic| traffic.contains("slow"));
    client.send_all(["SET a slow", "PUBLISH b one"]);
    client.send(["EVAL", script, "1", "{b}1", "two"]);
    assert!(listener.is_silent_for(std::time::Duration::from_millis(200)));
    relay.resume();
    for text in ["one", "two"] {
        assert_eq!(next_line(&mut listener), format!("message b {text}"));
    }
}

#[test]
fn messages_stay_in_order_and_behind_writes_that_are_redirected() {
    const PAIRS: usize = 200;
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut client) = (subscriber(&proxy, "SUBSCRIBE b"), proxy.client());
    let (mut reader, slot) = (proxy.client(), slot_of("a"));
    client.ok("MGET a b c");
    // The keys that are new go to the importer, which only a redirect tells the proxy.
    let migration = cluster.begin_migration(slot, (cluster.owner(slot) + 1) % 3);

    let key = |number: usize| format!("{{{}}}{number}", ["c", "c", "a"][number % 3]);
    // The last is a write to a key of the channel's name.
    let commands = (0..PAIRS)
        .flat_map(|it| [format!("SET {} 1", key(it)), format!("PUBLISH b {it}"), "INCR b".into()]);
    let count = client.send_all(commands);
    for number in 0..PAIRS {
        assert_eq!(next_line(&mut listener), format!("message b {number}"));
        assert_eq!(reader.call(format!("GET {}", key(number))), "1");
    }
    for (replies, number) in client.replies(count).chunks(3).zip(1..) {
        assert_eq!((replies[1].integer(), replies[2].integer()), (1, number));
    }
    migration.finish();
}

#[test]
fn a_message_is_sent_though_its_client_has_left() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut client) = (subscriber(&proxy, "SUBSCRIBE b"), proxy.client());
    client.send_all(["SET a 1", "PUBLISH b last"]);
    drop(client);
    assert_eq!(next_line(&mut listener), "message b last");
}
