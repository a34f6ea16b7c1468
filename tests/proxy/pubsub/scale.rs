//! Many subscribers, many channels, and subscribers that do not keep up.

use super::*;

#[test]
fn subscribers_share_one_connection_to_each_node() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut listeners: Vec<_> = (0..300).map(|_| proxy.client()).collect();
    for (index, listener) in listeners.iter_mut().enumerate() {
        listener.send_all([format!("SUBSCRIBE all own{index}"), format!("PSUBSCRIBE p{index}.*")]);
    }
    listeners.iter_mut().for_each(|listener| drop(next_lines(listener, 3)));
    assert!((0..3).all(|node| subscribers_on(&cluster, node) == 1));
    assert_eq!(proxy.metric("slotmux_subscriptions", &[("kind", "channel")]), 600.0);

    assert_eq!(proxy.client().ok("PUBLISH all x"), 300);
    listeners.iter_mut().for_each(|listener| assert_eq!(next_line(listener), "message all x"));

    drop(listeners);
    eventually("the nodes are rid of them", || (0..3).all(|it| subscribers_on(&cluster, it) == 0));
    proxy.wait_for_metric("slotmux_subscriptions", &[], 0);
}

#[test]
fn one_command_can_name_thousands_of_channels() {
    const CHANNELS: usize = 5000;
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let names = || (0..CHANNELS).map(|number| format!("channel{number}"));
    let mut listener =
        subscriber(&proxy, &format!("SSUBSCRIBE {}", Vec::from_iter(names()).join(" ")));
    let counts = proxy.client().pipeline(names().map(|name| format!("SPUBLISH {name} x")));
    assert!(counts.iter().all(|count| *count == 1));
    let mut expected: Vec<_> = names().map(|name| format!("smessage {name} x")).collect();
    expected.sort();
    assert!(next_lines(&mut listener, CHANNELS) == expected);
    assert_drained(&mut listener, "SUNSUBSCRIBE");
}

#[test]
fn commands_with_many_names_take_effect_in_the_order_of_their_pipeline() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let names = Vec::from_iter((0..1000).map(|number| format!("channel{number}")));
    let mut listener = proxy.client();
    let commands = ["SUBSCRIBE", "UNSUBSCRIBE", "SUBSCRIBE"];
    listener.send_all(commands.map(|it| Command::new(it).args(&names)));
    for command in commands.map(str::to_lowercase) {
        for (done, name) in (1..).zip(&names) {
            let count = if command == "subscribe" { done } else { names.len() - done };
            assert_eq!(next_line(&mut listener), format!("{command} {name} {count}"));
        }
    }
}

#[test]
fn one_message_reaches_hundreds_of_subscribers_in_order_with_the_next() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut listeners = Vec::from_iter((0..300).map(|_| subscriber(&proxy, "SUBSCRIBE a")));
    subscribe(&mut listeners[0], "SUBSCRIBE {a}few");
    let channel = |number| if number % 2 == 0 { "a" } else { "{a}few" };
    proxy.client().pipeline((0..20).map(|it| format!("PUBLISH {} {it}", channel(it))));
    for (index, listener) in listeners.iter_mut().enumerate() {
        for number in (0..20).step_by(if index == 0 { 1 } else { 2 }) {
            assert_eq!(next_line(listener), format!("message {} {number}", channel(number)));
        }
    }
}

#[test]
fn a_subscriber_that_stops_reading_is_dropped_and_others_miss_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {buffer_limit: 1mb}");
    let (_stalled, mut reader) =
        (subscriber(&proxy, "SUBSCRIBE a"), subscriber(&proxy, "SUBSCRIBE a"));
    let (mut publisher, filler) = (proxy.client(), "x".repeat(100_000));
    let is_dropped = (0..1000).any(|number| {
        let payload = format!("{number}{filler}");
        let receivers = publisher.ok(["PUBLISH", "a", &payload]);
        assert!(reader.push().items()[2] == payload);
        receivers == 1
    });
    assert!(is_dropped);
    assert!(proxy.log().contains("clients.buffer_limit"));
}

#[test]
fn a_flood_of_events_is_cut_off_and_later_ones_arrive() {
    let cluster = Cluster::start();
    cluster.on_every_node(["CONFIG", "SET", "notify-keyspace-events", "E$"]);
    cluster.on_every_node(["CONFIG", "SET", "client-output-buffer-limit", "pubsub 0 0 0"]);
    let proxy = Proxy::start(&cluster);
    // The events of database 0 come from the same channel of the nodes.
    let mut listener = subscriber(&proxy, "SUBSCRIBE __keyevent@1__:set");
    let mut concerned = subscriber(&proxy, "SUBSCRIBE __keyevent@0__:set");
    let flood =
        "local key = '{a}' .. ('x'):rep(2^20) for i = 1, 140 do redis.call('SET', key, i) end";
    cluster.client_for("a").ok(["EVAL", flood, "1", "a"]);
    eventually("the queue has overflowed", || proxy.log().contains("some were dropped"));
    assert!(proxy.metric("slotmux_pubsub_dropped_events_total", &[]) > 0.0);
    assert!(concerned.replies_until_closed().len() < 140);
    assert_eq!(told_of_gaps(&proxy), 1.0);
    proxy.client().pipeline(["SELECT 1", "SET b 1"]);
    assert_eq!(next_line(&mut listener), "message __keyevent@1__:set b");
}

#[test]
fn others_are_served_while_many_subscriptions_end() {
    const CHANNELS: usize = 20_000;
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(1).start();
    let names = Vec::from_iter((0..CHANNELS).map(|number| format!("channel{number}")));
    let mut listener = subscriber(&proxy, &format!("SUBSCRIBE {}", names.join(" ")));
    let mut bystander = proxy.client();
    listener.send("RESET");
    let mut counts = std::collections::BTreeSet::new();
    while !counts.contains(&0) {
        let numbers = bystander.ok(Command::new("PUBSUB").arg("NUMSUB").args(&names[..50]));
        counts.insert(numbers.items().iter().filter(|count| **count == 1).count());
    }
    assert!(counts.iter().any(|count| (1..50).contains(count)), "{counts:?}");
    assert_eq!(next_line(&mut listener), "RESET");
}

#[test]
fn subscriptions_count_against_the_memory_limit() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 4mb}");
    let request = |count| {
        let names = Vec::from_iter((0..count).map(|number| format!("channel{number}")));
        format!("SUBSCRIBE {}", names.join(" "))
    };
    let mut listener = proxy.client();
    listener.send(request(5000).as_str());
    assert!(next_line(&mut listener).starts_with("OOM slotmux: there is no room"));
    proxy.wait_for_metric("slotmux_subscriptions", &[], 0);
    subscribe(&mut listener, &request(1000));
    assert!(proxy.metric("slotmux_client_buffer_bytes", &[]) > 1e6);
    drop(listener);
    proxy.wait_for_metric("slotmux_client_buffer_bytes", &[], 0);
}
