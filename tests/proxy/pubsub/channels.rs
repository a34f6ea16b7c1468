//! Channels, patterns and shard channels on a calm cluster.

use super::*;

fn with_workers(workers: usize) -> Differential {
    let cluster = Cluster::start();
    Differential::new(Proxy::launcher(&cluster).workers(workers).start(), cluster)
}

#[test]
fn confirmations_and_their_counts_are_the_servers() {
    compare(|pair| {
        for (command, frames) in [
            ("UNSUBSCRIBE", 1),
            ("PUNSUBSCRIBE", 1),
            ("SUNSUBSCRIBE", 1),
            ("UNSUBSCRIBE never", 1),
            ("SUBSCRIBE a b a", 3),
            ("PSUBSCRIBE a* a*", 2),
            ("SSUBSCRIBE a b c", 3),
            ("SUBSCRIBE b", 1),
            ("SUNSUBSCRIBE a never c", 3),
            ("UNSUBSCRIBE never a a", 3),
            ("PUNSUBSCRIBE", 1),
            ("UNSUBSCRIBE", 1),
            ("SUNSUBSCRIBE", 1),
        ] {
            check_frames(pair, command, frames);
        }
        pair.check_script("SUBSCRIBE \n SSUBSCRIBE \n SET a 1");
    });
}

#[test]
fn a_subscriber_is_confined_in_resp2_only_and_reset_frees_it() {
    let both = Differential::start();
    for protocol in Protocol::BOTH {
        let (mut pair, mut other) = (both.connect(protocol), both.connect(protocol));
        check_frames(&mut pair, "SUBSCRIBE a", 1);
        check_frames(&mut pair, "SSUBSCRIBE a", 1);
        pair.check_script("PING \n PING text \n GET a \n PUBSUB NUMPAT \n RESET \n GET a");
        other.check_script("PUBSUB CHANNELS \n PUBSUB SHARDCHANNELS");
    }
}

#[test]
fn messages_and_counts_are_the_servers_with_any_number_of_workers() {
    for (workers, protocol) in [(1, Protocol::Resp2), (3, Protocol::Resp3)] {
        let both = with_workers(workers);
        let mut publisher = both.connect(protocol);
        let mut listeners =
            Protocol::BOTH.repeat(2).into_iter().map(|it| both.connect(it)).collect::<Vec<_>>();
        for listener in &mut listeners {
            check_frames(listener, "SUBSCRIBE a b", 2);
            check_frames(listener, "SSUBSCRIBE a c", 2);
        }
        for listener in &mut listeners[1..] {
            check_frames(listener, "PSUBSCRIBE [bc] news.*", 2);
        }
        publisher.check_script(
            "PUBSUB CHANNELS \n PUBSUB CHANNELS [a] \n PUBSUB NUMSUB \n PUBSUB NUMSUB a c b a
             PUBSUB NUMPAT \n PUBSUB SHARDCHANNELS \n PUBSUB SHARDCHANNELS c*
             PUBSUB SHARDNUMSUB a b c \n PUBSUB CHANNELS a b \n PUBLISH nobody x \n SPUBLISH b x",
        );
        for (command, first_gets, others_get) in [
            ("PUBLISH a 1", 1, 1),
            ("PUBLISH b 2", 1, 2),
            ("PUBLISH news.c 3", 0, 1),
            ("SPUBLISH a 4", 1, 1),
            ("SPUBLISH c 5", 1, 1),
        ] {
            publisher.check(command);
            check_unordered(&mut listeners[0], first_gets);
            listeners[1..].iter_mut().for_each(|listener| check_unordered(listener, others_get));
        }
        for listener in &mut listeners {
            check_frames(listener, "UNSUBSCRIBE b a", 2);
            check_frames(listener, "PUNSUBSCRIBE news.*", 1);
            publisher.check_script("PUBSUB NUMSUB a \n PUBSUB CHANNELS \n PUBSUB NUMPAT");
        }
        publisher.check_script("PUBLISH a x \n PUBLISH news.c x");
    }
}

#[test]
fn odd_names_and_large_messages_pass_unchanged() {
    let both = Differential::start();
    let large = b"\r\n\0\xff".repeat(500_000);
    for protocol in Protocol::BOTH {
        let (mut listener, mut publisher) = (both.connect(protocol), both.connect(protocol));
        for name in [&b""[..], b"\r\n\xff", b"__slotmux:x", b"__keyspace@x__:a", b"*"] {
            check_frames(&mut listener, [b"SUBSCRIBE", name], 1);
            for payload in [&b""[..], &large] {
                publisher.check([b"PUBLISH", name, payload]);
                listener.check_push();
            }
            check_frames(&mut listener, "UNSUBSCRIBE", 1);
        }
    }
}

#[test]
fn a_subscription_hears_exactly_what_is_published_while_it_lasts() {
    let cluster = Cluster::start();
    let (here, there) = (Proxy::start(&cluster), Proxy::start(&cluster));
    let (mut listener, mut publisher) = (here.client(), there.client());
    for round in 0..40 {
        let channel = format!("channel{}", round % 5);
        publisher.ok(["PUBLISH", &channel, "before"]);
        subscribe(&mut listener, &format!("SUBSCRIBE {channel}"));
        assert_eq!(publisher.ok(["PUBLISH", &channel, "during"]), 1);
        listener.send("UNSUBSCRIBE");
        assert_eq!(next_line(&mut listener), format!("message {channel} during"));
        assert_eq!(next_line(&mut listener), format!("unsubscribe {channel} 0"));
        publisher.ok(["PUBLISH", &channel, "after"]);
    }
    assert_eq!(listener.call("PING"), "PONG");
}

#[test]
fn no_message_strays_outside_the_confirmations_in_a_flood() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut publisher) = (proxy.client(), proxy.client());
    publisher.send_all((0..5000).map(|_| "PUBLISH a x"));
    listener.send_all(["SUBSCRIBE a", "UNSUBSCRIBE a", "ECHO free"].repeat(30));
    for _ in 0..30 {
        assert_eq!(next_line(&mut listener), "subscribe a 1");
        let mut lines = std::iter::repeat_with(|| next_line(&mut listener));
        assert_eq!(lines.find(|line| line != "message a x").unwrap(), "unsubscribe a 0");
        assert_eq!(next_line(&mut listener), "free");
    }
}

#[test]
fn a_subscription_takes_effect_while_earlier_ones_await_their_nodes() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut listener, mut publisher) = (proxy.client(), proxy.client());
    cluster.server(2).freeze().unwrap();
    let churn =
        (0..500).flat_map(|it| [format!("SUBSCRIBE {{b}}{it}"), format!("UNSUBSCRIBE {{b}}{it}")]);
    listener
        .send_all(["SSUBSCRIBE a".into()].into_iter().chain(churn).chain(["SUBSCRIBE b".into()]));
    eventually("the last one is on its node", || {
        cluster.client(0).ok("PUBSUB NUMSUB b").items()[1] == 1
    });
    publisher.ok("PUBLISH b early");
    cluster.server(2).thaw().unwrap();

    assert_eq!(next_line(&mut listener), "ssubscribe a 1");
    for number in 0..500 {
        assert_eq!(next_line(&mut listener), format!("subscribe {{b}}{number} 1"));
        assert_eq!(next_line(&mut listener), format!("unsubscribe {{b}}{number} 0"));
    }
    assert_eq!(next_line(&mut listener), "subscribe b 1");
    assert_eq!(next_line(&mut listener), "message b early");
}

#[test]
fn other_commands_in_a_pipeline_keep_their_order_with_subscriptions() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp3);
    let commands =
        ["PUBLISH a 1", "SUBSCRIBE a", "PING", "PUBLISH a 2", "UNSUBSCRIBE", "PUBLISH a 3"];
    pair.proxied.send_all(commands);
    pair.oracle.send_all(commands);
    assert_eq!(pair.proxied.replies(4), pair.oracle.replies(4));
    assert_eq!(pair.proxied.take_pushes(), pair.oracle.take_pushes());

    pair.check_script("MULTI \n SUBSCRIBE b \n EXEC");
    pair.check("PUBLISH b 4");
    pair.check_push();
}

#[test]
fn pubsub_adds_other_proxies_and_direct_subscribers() {
    let cluster = Cluster::start();
    let (here, there) = (Proxy::start(&cluster), Proxy::start(&cluster));
    let mut direct = cluster.client(0);
    subscribe(&mut direct, "SUBSCRIBE a direct");
    let own = [subscriber(&here, "SUBSCRIBE a"), subscriber(&here, "SUBSCRIBE a")];
    let mut other = subscriber(&there, "SUBSCRIBE a b");
    subscribe(&mut other, "PSUBSCRIBE x*");
    subscribe(&mut other, "SSUBSCRIBE c");

    let mut client = here.client();
    assert_eq!(line(&client.ok("PUBSUB CHANNELS")), "a b direct");
    assert_eq!(line(&client.ok("PUBSUB NUMSUB a b")), "a 4 b 1");
    assert_eq!(line(&client.ok("PUBSUB SHARDNUMSUB c")), "c 1");
    assert_eq!(client.ok("PUBSUB NUMPAT"), 1);
    client.ok("PUBLISH a hello");
    for mut listener in own.into_iter().chain([other, direct]) {
        assert_eq!(next_line(&mut listener), "message a hello");
    }
    eventually("the departed are not counted", || client.ok("PUBSUB CHANNELS").items().is_empty());
}

#[test]
fn a_transaction_and_a_script_can_publish() {
    let both = Differential::start();
    let (mut listener, mut publisher) =
        (both.connect(Protocol::Resp3), both.connect(Protocol::Resp2));
    let mut second = both.connect(Protocol::Resp2);
    check_frames(&mut listener, "SUBSCRIBE a", 1);
    check_frames(&mut second, "SUBSCRIBE a", 1);
    publisher.check_script("MULTI \n SET b 1 \n PUBLISH a 1 \n EXEC");
    listener.check_push();
    publisher.check(["EVAL", "redis.call('PUBLISH', 'a', 2)", "1", "b"]);
    listener.check_push();
    listener.check("PUBLISH a own");
    listener.check_push();
}
