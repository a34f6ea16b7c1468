//! Replies that are too large or too slow for a connection that clients share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::*;

fn limit_output(cluster: &Cluster) {
    cluster.on_every_node(["CONFIG", "SET", "client-output-buffer-limit", "normal 8mb 0 0"]);
    // Only Valkey 9 has this, and may not count a value that it sends without a copy.
    for node in cluster.running_nodes() {
        cluster.client(node).call("CONFIG SET min-string-size-avoid-copy-reply 0");
    }
}

/// Has 200 clients read a value of `size` five times, all at the same moment.
fn read_together(cluster: &Cluster, proxy: &Proxy, size: usize) {
    let (key, mut clients) = (store(cluster, 1, size).remove(0), clients(proxy, 200));
    for round in 0..5 {
        let request = |number: usize| match (round + number) % 3 {
            0 => vec!["MULTI".into(), format!("GET {key}"), "EXEC".into()],
            _ => vec![format!("GET {key}")],
        };
        at_once(proxy, || {
            clients
                .iter_mut()
                .enumerate()
                .for_each(|(number, it)| _ = it.send_all(request(number)));
        });
        for (number, client) in clients.iter_mut().enumerate() {
            let reply = client.replies(request(number).len()).pop().unwrap();
            let value = if request(number).len() > 1 { &reply.items()[0] } else { &reply };
            assert_eq!(value.bytes().len(), size);
        }
    }
}

#[test]
fn a_limit_on_each_client_is_not_applied_to_all_together() {
    for setting in [["client-output-buffer-limit", "normal 8mb 0 0"], ["maxmemory-clients", "8mb"]]
    {
        let cluster = Cluster::start();
        cluster.on_every_node(Command::new("CONFIG SET").args(setting));
        let proxy = Proxy::launcher(&cluster).workers(2).start();
        read_together(&cluster, &proxy, 200_000);
        assert_eq!(cluster.calls("get"), 1000, "no read was lost");
        assert_eq!(statistic(&cluster, "evicted_clients"), 0);
    }
}

#[test]
fn a_limit_that_the_nodes_do_not_report_costs_no_error() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    cluster.on_every_node("ACL SETUSER proxy on >secret ~* &* +@all -config");
    let proxy = Proxy::with_config(&cluster, "cluster: {username: proxy, password: secret}");
    read_together(&cluster, &proxy, 200_000);
    assert!(cluster.calls("get") < 1400, "the limit is learned");
}

#[test]
fn replies_evict_no_keys() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET maxmemory 60mb maxmemory-policy allkeys-lru");
    read_together(&cluster, &Proxy::start(&cluster), MIB / 2);
    assert_eq!(statistic(&cluster, "evicted_keys"), 0);
}

#[test]
fn a_read_that_ends_its_connection_goes_alone_and_costs_no_write() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    store(&cluster, 1, 10 * MIB);
    let (proxy, is_over) = (Proxy::start(&cluster), AtomicBool::new(false));
    let (mut reader, mut bystander) = (proxy.client(), proxy.client());
    thread::scope(|scope| {
        scope.spawn(|| {
            for count in (1..).take_while(|_| !is_over.load(Relaxed)) {
                assert_eq!(bystander.call("INCR {a}count"), count);
                assert_eq!(bystander.call("GET {a}count").text(), count.to_string());
            }
        });
        let reads = ["GETRANGE {a}0 0 -1", "MGET b {a}0 {a}1", "MULTI|GETRANGE {a}0 0 -1|EXEC"];
        let errors = reads.map(|read| reader.pipeline(read.split('|')).pop().unwrap());
        is_over.store(true, Relaxed);
        for error in errors {
            assert!(error.error().contains("client-output-buffer-limit"), "{error:?}");
        }
    });
    assert_eq!(cluster.calls_on(2, "getrange"), 6);
    assert_eq!(cluster.calls_on(2, "mget"), 3);
    assert_eq!(proxy.metric("slotmux_request_failures_total", &[]), 3.0);
}

#[test]
fn a_write_that_ends_its_connection_costs_no_other_write() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    store(&cluster, 1, 10 * MIB);
    let proxy = Proxy::start(&cluster);
    let script = |key| Command::from(["EVAL", "return redis.call('getex', KEYS[1])", "1", key]);
    let exec = |key| ["MULTI", "INCR {a}other", key, "EXEC"].map(Command::from).to_vec();
    let [mut culprit, mut counter, mut author, mut sender] =
        clients(&proxy, 4).try_into().ok().unwrap();
    counter.ok("SET {a}small 1");
    let loads = [vec![script("{a}0")], exec("GET {a}0"), vec!["GETEX {a}0".into()]];
    for (count, load) in (1..).zip(loads) {
        at_once(&proxy, || {
            culprit.send_all(load.clone());
            counter.send("INCR {a}count");
            author.send(script("{a}small"));
            sender.send_all(exec("GET {a}small"));
        });
        assert!(culprit.replies(load.len()).pop().unwrap().error().contains("outcome is unknown"));
        assert_eq!(counter.reply(), count);
        assert_eq!(author.reply(), "1");
        assert_eq!(sender.replies(4)[3].items()[1], "1");
    }
}

#[test]
fn reads_and_writes_in_turn_are_still_pipelined() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    let proxy = Proxy::start(&cluster);
    let before = statistic(&cluster, "total_reads_processed");
    let replies = proxy.client().pipeline(["INCR a", "GET a"].repeat(2000));
    assert_eq!(replies[3999], "2000");
    let reads = statistic(&cluster, "total_reads_processed") - before;
    assert!(reads < 1000, "{reads} round trips");
}

#[test]
fn a_read_behind_a_write_does_not_cost_it_its_reply() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    store(&cluster, 1, 10 * MIB);
    let proxy = Proxy::start(&cluster);
    for (count, read) in (1..).zip(["GET {a}0", "MGET b {a}0", "SORT_RO {a}none"]) {
        assert_eq!(proxy.client().pipeline(["INCR {a}count", read])[0], count);
    }
}

#[test]
fn a_read_that_never_ends_is_not_said_not_to_have_run() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    cluster.on_every_node("CONFIG SET busy-reply-threshold 60000");
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 500ms, hold: 1s}");
    let reply = proxy.client().call(["EVAL_RO", "while true do end", "1", "a"]);
    assert!(reply.error().contains("this read was sent"), "{reply:?}");
}

#[test]
fn a_slow_read_is_sent_three_times_and_says_so() {
    // Newer servers stop TIME during a script, and have `os.clock` instead.
    const SLOW: &str = "local has_os, now = pcall(function() return os.clock end) \
        if not has_os then now = function() local t = redis.call('time') return t[1] + t[2] / 1e6 end end \
        redis.call('strlen', KEYS[1]) local start = now() while now() < start + 0.9 do end";
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET busy-reply-threshold 60000");
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 500ms, hold: 1m}");
    let reply = proxy.client().call(["EVAL_RO", SLOW, "1", "a"]);
    assert!(reply.error().contains("ran but was not answered within cluster.timeout"), "{reply:?}");
    assert_eq!(cluster.calls("strlen"), 3);
}

#[test]
fn order_holds_where_reads_have_a_link_of_their_own() {
    let cluster = Cluster::start();
    limit_output(&cluster);
    let both = Differential::new(Proxy::start(&cluster), cluster);
    let mut random = fastrand::Rng::with_seed(1);
    let commands = (0..5000).map(|_| {
        let [name, key] = [&["GET", "INCR", "MGET c", "STRLEN"][..], &["a", "b", "{a}2"]];
        format!("{} {}", random.choice(name).unwrap(), random.choice(key).unwrap())
    });
    both.connect(Protocol::Resp2).check_pipeline(commands);
}

#[test]
fn a_split_write_that_fails_in_one_slot_says_that_the_others_ran() {
    let cluster = Cluster::start();
    cluster.client_for("a").ok("CONFIG SET maxmemory 1");
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let reply = client.call("MSET a 1 b 2");
    assert!(reply.error().starts_with("OOM") && reply.error().contains("only some of its keys"));
    assert!(!client.call("MSET a 1 {a}2 2").error().contains("only some"));
}
