//! A waiter follows its slot.

use super::*;

#[test]
fn waiters_follow_a_slot_that_moves() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let [mut popper, mut reader, mut member, mut other] = [(); 4].map(|()| proxy.client());
    other.ok("XADD {a}s 1-1 f old");
    other.ok("XGROUP CREATE {a}g g $ MKSTREAM");
    popper.send("BLPOP a 0");
    reader.send("XREAD BLOCK 0 STREAMS {a}s $");
    member.send("XREADGROUP GROUP g me BLOCK 0 STREAMS {a}g >");
    wait_until_blocked(&cluster, 2, 3);

    // The entry is added before the reader can know where its stream has gone.
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}s", "{a}g"]);
    assert_eq!(cluster.client(0).pipeline(["ASKING", "XADD {a}s 2-1 f new"])[1], "2-1");
    migration.finish();
    other.ok("RPUSH a x");
    other.ok("XADD {a}g 3-1 f v");

    let only_id = |reply: Value| match reply.items()[0].items()[1].items() {
        [entry] => entry.items()[0].text(),
        entries => panic!("expected one entry: {entries:?}"),
    };
    assert_eq!(popper.reply().texts(), ["a", "x"]);
    assert_eq!(only_id(reader.reply()), "2-1");
    assert_eq!(only_id(member.reply()), "3-1");
}

#[test]
fn a_waiter_is_served_while_its_slot_is_still_migrating() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut waiter, mut other) = (proxy.client(), proxy.client());
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    let _migration = cluster.begin_migration(slot_of("a"), 0);
    other.ok("RPUSH a x");
    assert_eq!(waiter.reply().texts(), ["a", "x"]);

    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 0, 1);
    other.ok("RPUSH a y");
    assert_eq!(waiter.reply().texts(), ["a", "y"]);
}

#[test]
fn a_waiter_on_several_keys_sits_out_a_migration_on_few_connections() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut waiter, mut other) = (proxy.client(), proxy.client());
    let migration = cluster.begin_migration(slot_of("a"), 0);
    other.ok("RPUSH {a}2 x");
    let greetings = cluster.calls("hello");
    waiter.send("BRPOP {a}1 {a}2 0");
    eventually("it has been refused many times", || {
        proxy.metric("slotmux_redirects_total", &[("kind", "tryagain")]) >= 20.0
    });
    assert!(cluster.calls("hello") - greetings < 20);
    migration.finish();
    assert_eq!(waiter.reply().texts(), ["{a}2", "x"]);
}

#[test]
fn the_next_node_is_given_the_time_that_is_left() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut log = cluster.client(0);
    log.ok("MONITOR");
    let mut waiter = proxy.client();
    waiter.send("BLPOP a 1000");
    wait_until_blocked(&cluster, 2, 1);
    // The waiter is only redirected a moment later, so some of its time has passed for certain.
    cluster.move_slot(slot_of("a"), 0);
    let line = std::iter::repeat_with(|| log.reply().text()).find(|line| line.contains("BLPOP"));
    let seconds: f64 = line.unwrap().rsplit('"').nth(1).unwrap().parse().unwrap();
    assert!((900.0..1000.0).contains(&seconds), "{seconds}");
}

#[test]
fn a_waiter_survives_a_failover_and_a_crash() {
    let cluster = replicated_cluster(&[]);
    let proxy = Proxy::start(&cluster);
    let (mut waiter, mut other) = (proxy.client(), proxy.client());
    waiter.send("BLPOP a 0");
    wait_until_blocked(&cluster, 2, 1);
    cluster.failover(5);
    wait_until_blocked(&cluster, 5, 1);
    eventually("the old master is in sync", || {
        let mut master = cluster.client(5);
        master.pipeline(["INCR {a}n", "WAIT 1 100"])[1] == 1
    });
    cluster.server(5).kill();
    wait_until_blocked(&cluster, 2, 1);
    other.ok("RPUSH a x");
    assert_eq!(waiter.reply().texts(), ["a", "x"]);
}

#[test]
fn a_lost_reply_is_an_error_for_a_pop_and_nothing_for_a_read() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("RPUSH a x y");
    relay.drop_reply_to("LPOP");
    assert!(client.call("BLPOP a 0").error().contains("outcome is unknown"));
    assert_eq!(client.call("LRANGE a 0 -1").texts(), ["y"]);

    client.ok("XADD {a}s 1-1 f v");
    relay.drop_reply_to("XREAD");
    assert_eq!(client.call("XREAD BLOCK 0 STREAMS {a}s 0").items().len(), 1);
}

#[test]
fn a_wait_ends_although_its_node_was_silent_past_the_timeout() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut waiter = proxy.client();
    waiter.ok("DEL a");
    relay.stall_if(|traffic| traffic.contains("BLPOP"));
    waiter.send("BLPOP a 0.01");
    eventually("the proxy prompts the node", || cluster.calls_on(2, "client|unblock") > 0);
    relay.resume();
    assert!(waiter.reply().is_nil());
    assert_eq!(cluster.calls_on(2, "blpop"), 1);
}
