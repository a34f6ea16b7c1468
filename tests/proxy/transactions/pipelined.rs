//! Transactions of one slot that travel like plain commands.

use crate::support::*;

fn transactions(count: i64) -> impl Iterator<Item = String> {
    (1..=count).flat_map(|n| {
        [
            "MULTI".into(),
            format!("RPUSH {{a}}list {n}"),
            "INCR a".into(),
            "EXEC".into(),
            format!("RPUSH {{a}}list -{n}"),
        ]
    })
}

#[test]
fn they_reach_the_node_together() {
    let cluster = Cluster::start();
    assert_sent_together(&cluster, &Proxy::start(&cluster));
}

#[test]
fn they_do_so_too_if_other_keys_are_atomic() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {atomic: [{prefixes: ['account:']}]}");
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    assert_sent_together(&cluster, &proxy);
}

#[track_caller]
fn assert_sent_together(cluster: &Cluster, proxy: &Proxy) {
    let (mut client, mut node) = (proxy.client(), cluster.client_for("a"));
    let mut reads =
        || node.ok("INFO stats").field("total_reads_processed").unwrap().parse::<u64>().unwrap();
    client.ok("SET a 0");
    let before = reads();
    let replies =
        client.pipeline((0..500).flat_map(|_| ["MULTI", "INCR a", "EXPIRE a 60", "EXEC"]));
    assert_eq!(replies[1999].items()[0], 500);
    let count = reads() - before;
    assert!(count < 250, "{count} reads");
}

#[test]
fn they_run_once_and_in_order_while_their_slot_moves() {
    let cluster = Cluster::start();
    let (proxy, count) = (Proxy::start(&cluster), 3000);
    let mut client = proxy.client();
    client.ok("SELECT 1");
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| client.pipeline(transactions(count)));
        for to in
            cluster.masters().into_iter().cycle().take_while(|_| !writer.is_finished()).take(12)
        {
            if cluster.owner_of_key("a") != to {
                cluster.move_slot(slot_of("a"), to);
            }
        }
        assert_eq!(writer.join().unwrap().iter().find(|it| it.is_error()), None);
    });
    let expected = Vec::from_iter((1..=count).flat_map(|n| [n.to_string(), (-n).to_string()]));
    assert_eq!(client.ok("LRANGE {a}list 0 -1").texts(), expected);
}

#[test]
fn they_get_their_own_replies_after_waiting_for_room_on_the_link() {
    // With so little memory, a link starts with one request in flight.
    let both = Differential::with_config("clients: {memory_limit: 32mb}");
    let commands = ["MULTI", "INCR a", "PTTL a", "EXEC", "GET a"].repeat(50);
    both.compare(|pair| drop(pair.check_pipeline(commands.iter().copied())));
}

#[test]
fn those_that_return_values_wait_for_their_client_to_read() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 32mb}");
    let mut node = cluster.client_for("a");
    node.ok("SETRANGE a 4000000 x");
    let (mut client, mut other) = (proxy.client(), proxy.client());
    let count = client.send_all(["MULTI", "INCR {a}runs", "GET a", "EXEC"].repeat(20));
    eventually("one has run", || !node.call("GET {a}runs").is_nil());
    // Each of these stands in line behind what the first client has in flight.
    (0..20).for_each(|_| drop(other.ok("INCR {a}other")));
    assert!(node.call("GET {a}runs").text().parse::<u32>().unwrap() < 15);
    assert_eq!(client.replies(count)[count - 1].items()[0], 20);
}

#[test]
fn a_lost_reply_is_an_error_and_nothing_runs_twice() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET a 0");
    relay.drop_reply_to("EXEC");
    let replies = client.pipeline(["MULTI", "INCR a", "INCR a", "EXEC"]);
    assert!(replies[3].error().contains("outcome is unknown"), "{replies:?}");
    assert_eq!(client.pipeline(["MULTI", "INCR a", "EXEC"])[2].items(), [3]);
}

#[test]
fn one_that_a_node_refuses_to_queue_leaves_the_others_alone() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for (setting, refused, cause) in [
        ("ACL SETUSER default -append", "APPEND a 0", "NOPERM"),
        ("CONFIG SET maxmemory 1", "INCR a", "OOM"),
    ] {
        client.ok("SET a 1");
        cluster.client_for("a").ok(setting);
        let commands = format!("MULTI|DEL a|{refused}|EXEC|GET a|MULTI|INCR b|EXEC|DEL b");
        let replies = client.pipeline(commands.split('|'));
        let error = replies[3].error();
        assert!(error.starts_with("EXECABORT") && error.contains(cause), "{error}");
        assert!(replies[4] == "1" && replies[7].items() == [1], "{replies:?}");
    }
}

#[test]
fn they_are_counted_logged_and_reported_to_those_who_track() {
    let both = Differential::with_config("clients: {slowlog_threshold: 1us}");
    let (mut writer, mut reader) = (both.connect(Protocol::Resp2), both.connect(Protocol::Resp3));
    reader.check_script("SELECT 1\nCLIENT TRACKING ON\nGET a");
    writer.check_script("SELECT 1\nMULTI\nINCR a\nSADD a x\nEXEC\nINFO errorstats");
    reader.check_push();
    let log = writer.proxied.ok("SLOWLOG GET 100");
    let is_exec = |entry: &&Value| entry.items()[3].texts() == ["EXEC"];
    assert_eq!(log.items().iter().filter(is_exec).count(), 1, "{log:?}");
}

#[test]
fn their_errors_name_the_clients_own_keys() {
    compare_script(
        "SELECT 1
        MULTI
        XADD s 1-1 a b
        XGROUP SETID s missing 0
        INCR s
        EXEC",
    );
}
