//! `hot_keys.combine`: increments of a hot key, and equal reads of it, go as one command.

use std::thread;

use super::*;

const COMBINED: &str = "slotmux_hot_key_combined_requests_total";
const SETTINGS: &str = "hot_keys: {combine: true, always: ['*']}";

/// Has each client send its requests before any reply is read.
fn at_once(clients: &mut [Client], requests: &[&str]) -> Vec<Value> {
    clients.iter_mut().for_each(|client| _ = client.send_all(requests.iter().copied()));
    clients.iter_mut().flat_map(|client| client.replies(requests.len())).collect()
}

fn clients(proxy: &Proxy, count: usize) -> Vec<Client> {
    (0..count).map(|_| proxy.client()).collect()
}

#[test]
fn each_client_of_a_hot_counter_gets_its_own_number_from_few_commands() {
    let cluster = Cluster::start();
    // On a slow way the requests of a round meet, however the test's own thread is scheduled.
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    relay.slow_down(std::time::Duration::from_millis(10));
    let proxy = Proxy::with_config(&cluster, "hot_keys: {combine: true, threshold: 50}");
    let (mut clients, mut numbers) = (clients(&proxy, 50), Vec::new());
    eventually("at most a fifth of the commands reach the node", || {
        let before = cluster.calls("incr") + cluster.calls("incrby");
        numbers
            .extend((0..4).flat_map(|_| at_once(&mut clients, &["INCR a"])).map(|it| it.integer()));
        cluster.calls("incr") + cluster.calls("incrby") - before <= 40
    });
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(1..=numbers.len() as i64));

    let before = cluster.calls("get");
    let total = numbers.len().to_string();
    assert_eq!(at_once(&mut clients, &["GET a"; 20]), [total.as_str(); 1000]);
    assert!(cluster.calls("get") - before <= 200);
}

#[test]
fn pipelines_are_answered_as_on_one_server_also_at_the_limits() {
    let both = Differential::with_config(SETTINGS);
    let requests = [
        "INCR a",
        "INCR a",
        "INCRBY a 7",
        "DECR a",
        "DECRBY a 3",
        "DECRBY a -2",
        "GET a",
        "GET a",
        "HINCRBY b f 2",
        "HINCRBY b f -1",
        "HINCRBY b g 1",
        "HGET b f",
        "INCR b",
        "INCRBY a x",
        "INCRBY a 01",
        "INCRBY a 9223372036854775807",
        "DECRBY a -9223372036854775808",
        "SET a 9223372036854775800",
        "SET a -9223372036854775800",
        "SET a text",
        "DEL a",
        "DEL a b",
        "MGET a b",
        "APPEND a 1",
        "HSET b f 9223372036854775800",
        "RENAME a {a}2",
        "INCR {a}2",
    ];
    for (seed, protocol, db) in [(1, Protocol::Resp2, 0), (2, Protocol::Resp3, 1)] {
        let (mut pair, mut random) = (both.connect(protocol), fastrand::Rng::with_seed(seed));
        pair.check(format!("SELECT {db}"));
        for _ in 0..150 {
            let run = |_| vec![requests[random.usize(..requests.len())]; random.usize(1..12)];
            pair.check_pipeline((0..6).flat_map(run).collect::<Vec<_>>());
        }
    }
    assert!(both.proxy.metric(COMBINED, &[]) > 100.0);
}

#[test]
fn only_the_increments_that_overflow_fail() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, SETTINGS);
    let mut clients = clients(&proxy, 20);
    eventually("increments are combined", || {
        at_once(&mut clients, &["INCR a"; 5]);
        proxy.metric(COMBINED, &[]) > 0.0
    });
    cluster.client_for("a").ok(format!("SET a {}", i64::MAX - 30));
    let (errors, numbers): (Vec<_>, Vec<_>) =
        at_once(&mut clients, &["INCR a"; 5]).into_iter().partition(Value::is_error);
    let numbers = std::collections::BTreeSet::from_iter(numbers.iter().map(Value::integer));
    assert_eq!((numbers, errors.len()), ((i64::MAX - 29..=i64::MAX).collect(), 70));
    assert!(errors.iter().all(|it| it.error().contains("would overflow")), "{errors:?}");
}

#[test]
fn a_denied_command_is_not_smuggled_in_and_an_allowed_one_does_not_fail() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxy = Proxy::with_config(&cluster, SETTINGS);
    let mut clients = clients(&proxy, 10);
    cluster.on_every_node("ACL SETUSER default -incr");
    for _ in 0..3 {
        assert!(at_once(&mut clients, &["INCRBY a 1"; 5]).iter().all(|it| !it.is_error()));
        assert!(
            at_once(&mut clients, &["INCR a"; 5]).iter().all(|it| it.error().starts_with("NOPERM"))
        );
    }
    cluster.on_every_node("ACL SETUSER default +incr -incrby");
    (0..3).for_each(|_| {
        assert!(at_once(&mut clients, &["INCR a"; 5]).iter().all(|it| !it.is_error()))
    });
    assert_eq!(clients[0].call("GET a"), "300");
}

#[test]
fn a_sum_whose_reply_is_lost_is_not_sent_again() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    let proxy = Proxy::with_config(&cluster, SETTINGS);
    let (mut client, mut sent) = (proxy.client(), 0);
    relay.drop_reply_to("INCRBY");
    let replies = wait_for("a sum is lost", || {
        sent += 10;
        Some(client.pipeline(["INCR a"; 10])).filter(|it| it.iter().any(Value::is_error))
    });
    assert!(
        replies
            .iter()
            .filter(|it| it.is_error())
            .all(|it| it.error().contains("outcome is unknown"))
    );
    assert_eq!(client.call("GET a"), sent.to_string().as_str());
}

#[test]
fn counts_and_order_hold_while_the_slot_moves() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(SETTINGS).workers(2).start();
    let is_over = std::sync::atomic::AtomicBool::new(false);
    let count = |mut client: Client| {
        let mut numbers = Vec::new();
        while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
            let replies = client.pipeline(["INCR a", "INCRBY a 1", "INCR a"]);
            numbers.extend(replies.iter().map(Value::integer));
            let read: i64 = client.ok("GET a").text().parse().unwrap();
            assert!(numbers.is_sorted() && read >= numbers[numbers.len() - 1]);
        }
        numbers
    };
    let mut numbers: Vec<_> = thread::scope(|scope| {
        let counters =
            Vec::from_iter(clients(&proxy, 6).into_iter().map(|it| scope.spawn(|| count(it))));
        let moves = scope.spawn(|| {
            for node in [0, 1] {
                let before = proxy.metric(COMBINED, &[]);
                eventually("requests are combined", || proxy.metric(COMBINED, &[]) > before + 50.0);
                cluster.move_slot(slot_of("a"), node);
            }
        });
        let moved = moves.join();
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        moved.unwrap();
        counters.into_iter().flat_map(|it| it.join().unwrap()).collect()
    });
    numbers.sort();
    assert!(numbers.iter().copied().eq(1..=numbers.len() as i64));
}
