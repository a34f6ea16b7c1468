//! A subscriber gets every message, or is disconnected.

use super::*;

#[test]
fn a_message_that_bursts_a_nodes_limit_leaves_no_gap_for_others() {
    let cluster = Cluster::start();
    cluster.on_every_node(["CONFIG", "SET", "client-output-buffer-limit", "pubsub 1mb 0 0"]);
    let proxy = Proxy::start(&cluster);
    let (mut small, mut large) =
        (subscriber(&proxy, "SUBSCRIBE {a}small"), subscriber(&proxy, "SUBSCRIBE {a}large"));
    let publish = |number| match number {
        50 => format!("PUBLISH {{a}}large {}", "x".repeat(2 << 20)),
        _ => format!("PUBLISH {{a}}small {number}"),
    };
    proxy.client().pipeline((0..100).map(publish));
    let mut heard = 0;
    for (number, message) in
        (0..100).filter(|it| *it != 50).map_while(|it| Some((it, small.try_push().ok()?)))
    {
        assert_eq!(line(&message), format!("message {{a}}small {number}"));
        heard += 1;
    }
    // Valkey 9 does not count a large message against the limit, as it sends it without a copy.
    if heard == 99 {
        assert_eq!(large.push().items()[2].bytes().len(), 2 << 20);
    } else {
        assert!(large.replies_until_closed().is_empty());
    }
    assert_eq!(told_of_gaps(&proxy), if heard == 99 { 0.0 } else { 2.0 });
}

#[test]
fn a_heavy_channel_costs_the_subscribers_of_others_only_once() {
    let cluster = Cluster::start();
    cluster.on_every_node(["CONFIG", "SET", "client-output-buffer-limit", "pubsub 1mb 0 0"]);
    // Only Valkey 9 has this, and would not count a message that it sends without a copy.
    cluster.client(2).call("CONFIG SET min-io-threads-avoid-copy-reply 0");
    cluster.client(2).call("CONFIG SET min-string-size-avoid-copy-reply 0");
    let proxy = Proxy::start(&cluster);
    let burst = || {
        let mut large = subscriber(&proxy, "SUBSCRIBE {a}large");
        proxy.client().ok(["PUBLISH", "{a}large", &"x".repeat(2 << 20)]);
        assert!(large.replies_until_closed().is_empty());
    };
    let mut small = subscriber(&proxy, "SUBSCRIBE {a}small");
    burst();
    assert!(small.replies_until_closed().is_empty());
    proxy.wait_for_metric("slotmux_subscriptions", &[], 0);

    let mut small = subscriber(&proxy, "SUBSCRIBE {a}small");
    for number in 0..3 {
        burst();
        proxy.client().ok(format!("PUBLISH {{a}}small {number}"));
        assert_eq!(next_line(&mut small), format!("message {{a}}small {number}"));
    }
    assert_eq!(told_of_gaps(&proxy), 5.0);
}

#[test]
fn a_node_that_is_silent_only_for_the_proxy_costs_its_subscribers() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 1s}");
    let mut listener = subscriber(&proxy, "SUBSCRIBE a");
    relay.stall();
    cluster.client(2).ok("PUBLISH a lost");
    proxy.wait_for_metric("slotmux_pubsub_resubscriptions_total", &[], 1);
    relay.resume();
    assert!(listener.replies_until_closed().is_empty());
}

#[test]
fn what_other_nodes_take_before_a_silence_is_noticed_is_not_lost_quietly() {
    let cluster = replicated_cluster();
    let proxy = Proxy::start(&cluster);
    let mut listener = subscriber(&proxy, "PSUBSCRIBE a");
    let mut channel = subscriber(&proxy, "SUBSCRIBE a");
    eventually("every node is watched", || {
        proxy.metric("slotmux_pubsub_node_connections", &[]) == 6.0
    });
    thread::sleep(Duration::from_millis(500));
    cluster.server(2).freeze().unwrap();
    cluster.client(0).ok("PUBLISH a lost");
    assert!(channel.replies_until_closed().is_empty());
    assert!(listener.replies_until_closed().is_empty());
}

#[test]
fn a_busy_channel_leaves_a_node_that_is_to_be_removed_without_a_gap() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut publisher) = (subscriber(&proxy, "SUBSCRIBE a"), cluster.client(1));
    let publish = |number| drop(publisher.ok(format!("PUBLISH a {number}")));
    let count = under_load(publish, || {
        cluster.move_slot(slot_of("a"), 0);
        eventually("the subscription has left", || subscribers_on(&cluster, 2) == 0);
        cluster.remove_shard(2, 0);
    });
    (0..count).for_each(|it| assert_eq!(next_line(&mut listener), format!("message a {it}")));
    assert_drained(&mut listener, "UNSUBSCRIBE");
}

#[test]
fn a_busy_shard_channel_follows_its_slot_without_a_gap() {
    let cluster = Cluster::start();
    let (here, there) = (Proxy::start(&cluster), Proxy::start(&cluster));
    let (mut listener, mut publisher) = (subscriber(&here, "SSUBSCRIBE a"), there.client());
    let publish = |number| drop(publisher.ok(format!("SPUBLISH a {number}")));
    let count = under_load(publish, || cluster.move_slot(slot_of("a"), 0));
    (0..count).for_each(|it| assert_eq!(next_line(&mut listener), format!("smessage a {it}")));
    assert_drained(&mut listener, "SUNSUBSCRIBE");
}

#[test]
fn a_shard_channel_that_is_published_on_directly_is_whole_or_ended() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut listener = subscriber(&proxy, "SSUBSCRIBE a");
    let slot = slot_of("a");
    let hand_over = format!("CLUSTER SETSLOT {slot} NODE {}", cluster.node_id(0));
    cluster.begin_migration(slot, 0);
    cluster.client(0).pipeline([hand_over.as_str(), "SPUBLISH a 1"]);
    cluster.client(2).call(hand_over);
    assert!(listener.replies_until_closed().is_empty());
    assert_eq!(told_of_gaps(&proxy), 1.0);
}

#[test]
fn events_of_a_master_that_was_not_listened_to_are_not_lost_quietly() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET notify-keyspace-events KA");
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    relay.stall();
    let mut listener = subscriber(&proxy, "PSUBSCRIBE __keyspace@0__:*");
    cluster.client(2).ok("SET a 1");
    relay.resume();
    assert!(listener.replies_until_closed().is_empty());
}

#[test]
fn a_node_that_refuses_to_unsubscribe_for_a_while_costs_nobody_else() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut staying, mut leaving) =
        (subscriber(&proxy, "SUBSCRIBE a"), subscriber(&proxy, "SUBSCRIBE {a}other"));
    cluster.client(2).ok("ACL SETUSER default -unsubscribe");
    assert_drained(&mut leaving, "UNSUBSCRIBE");
    cluster.client(2).ok("ACL SETUSER default +@all");
    eventually("the node is rid of it", || {
        cluster.client(2).ok("PUBSUB CHANNELS").texts() == ["a"]
    });
    proxy.client().ok("PUBLISH a x");
    assert_eq!(next_line(&mut staying), "message a x");
}

#[test]
fn counts_do_not_leave_out_a_node_that_lives() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 500ms, timeout: 1s}");
    let mut direct = cluster.client(2);
    subscribe(&mut direct, "SUBSCRIBE a");
    drop(relay);
    assert!(proxy.client().call("PUBSUB NUMSUB a").error().contains("cannot be asked"));
}
