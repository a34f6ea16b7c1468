//! A node is away and nothing replaces it.

use std::time::Instant;

use super::*;

#[test]
fn a_dead_shard_fails_at_once_after_hold_and_spares_the_others() {
    let cluster = Cluster::with_plan(impatient(&PARTIAL_COVERAGE));
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 2s}");
    let mut client = proxy.client();
    client.ok("SET a 1");
    kill_unused(&cluster, &proxy, 2);
    let start = Instant::now();
    for count in 1..=100 {
        let reply = client.call("INCR a");
        for part in ["ERR slotmux: the command did not run", "cluster.hold (2s)"] {
            assert!(reply.error().contains(part), "{reply:?}");
        }
        assert!(reply.error().contains(&cluster.address(2).to_string()), "{reply:?}");
        assert_eq!(client.call("INCR b"), count);
        assert!(start.elapsed() < PATIENCE, "each request waits out cluster.hold anew");
    }
    cluster.server(2).restart().unwrap();
    assert_eq!(
        wait_for("the shard serves", || Some(client.call("INCR a")).filter(|it| !it.is_error())),
        1
    );
}

#[test]
fn a_silent_node_holds_up_nobody_else() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 1h}");
    let mut waiters: Vec<_> = (0..200).map(|_| proxy.client()).collect();
    proxy.client().ok("GET a");
    relay.stall();
    for (n, waiter) in waiters.iter_mut().enumerate() {
        waiter.send_all(vec![format!("INCRBY {{a}}{n} {n}"); 100]);
    }
    let mut bystander = proxy.client();
    (1..=200).for_each(|count| assert_eq!(bystander.pipeline(["INCR b", "INCR c"]), [count; 2]));
    relay.resume();
    for (waiter, n) in waiters.iter_mut().zip(0..) {
        assert_eq!(waiter.replies(100), (1..=100).map(|times| times * n).collect::<Vec<i64>>());
    }
}

#[test]
fn a_script_that_outlives_the_timeout_mixes_up_no_replies() {
    const SLOW: &str = "local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end \
                        local start = now() while now() - start < 3e6 do end \
                        return redis.call('INCR', KEYS[1])";
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 1s, hold: 50s}");
    let mut readers: Vec<_> = (0..50).map(|_| proxy.client()).collect();
    (0..50).for_each(|n| drop(cluster.client(2).ok(format!("SET {{a}}{n} {n}"))));
    let mut runner = proxy.client();
    runner.ok("GET a");
    runner.send(["EVAL", SLOW, "1", "a"]);
    for _ in 0..3 {
        readers.iter_mut().enumerate().for_each(|(n, it)| it.send(format!("GET {{a}}{n}")));
        readers.iter_mut().enumerate().for_each(|(n, it)| assert_eq!(it.reply(), n.to_string()));
    }
    assert!(runner.reply().error().contains("outcome is unknown"));
    assert_eq!(runner.call("GET a"), "1");
}

#[test]
fn a_write_that_was_given_up_cannot_overtake_a_later_one() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 2s}");
    let mut client = proxy.client();
    client.ok("SET a first");
    let mut node = cluster.client(2);
    let writers = |node: &mut Client| node.ok("CLIENT LIST").text().matches(" cmd=set ").count();
    relay.stall_if(|traffic| traffic.contains("delayed"));
    assert!(client.call("SET a delayed").error().contains("outcome is unknown"));
    client.ok("GETSET a last");
    relay.resume();
    eventually("the old connection is gone", || writers(&mut node) == 0);
    assert_eq!(client.call("GET a"), "last");
}

#[test]
fn a_master_that_returns_serves_while_its_peers_still_call_it_failed() {
    let plan = ClusterPlan { node_timeout: Duration::from_secs(3), ..impatient(&PARTIAL_COVERAGE) };
    let cluster = Cluster::with_plan(plan);
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 50ms}");
    let mut client = proxy.client();
    assert_eq!(client.call("INCR a"), 1);
    cluster.server(2).freeze().unwrap();
    eventually("the proxy hears of the failure", || proxy.log().contains("declared it failed"));
    client.send("INCR a");
    cluster.server(2).thaw().unwrap();
    assert_eq!(client.reply(), 2, "the write was held, not sent into the frozen connection");

    cluster.client(2).ok("CLIENT PAUSE 700 WRITE");
    assert_eq!(client.call("INCR a"), 3);
}

#[test]
fn served_slots_keep_working_when_others_have_no_owner() {
    let cluster = Cluster::with_plan(impatient(&PARTIAL_COVERAGE));
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 300ms}");
    let mut client = proxy.client();
    eventually("no node lists the slot", || {
        let forget = |node| cluster.client(node).call(format!("CLUSTER DELSLOTS {}", slot_of("a")));
        [2, 1, 0].map(forget).iter().all(Value::is_error)
    });
    assert!(client.call("INCR a").error().contains("did not run"));
    wait_for_refreshes(&proxy, 2);
    assert_eq!(client.pipeline(["INCR b", "INCR c", "INCR d"]), [1; 3]);
    cluster.client(2).ok(format!("CLUSTER ADDSLOTS {}", slot_of("a")));
    eventually("the slot is served", || client.call("INCR a") == 1);
}

#[test]
fn requests_wait_for_a_master_that_is_loading_its_data() {
    let slow_load = ["--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024"];
    let cluster = Cluster::with_plan(ClusterPlan {
        server_args: slow_load.map(String::from).into(),
        ..ClusterPlan::default()
    });
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline((0..1000).map(|n| format!("SET {{a}}{n} {n}")));
    cluster.client(2).ok("SAVE");
    kill_unused(&cluster, &proxy, 2);
    client.send("INCR {a}999");
    cluster.server(2).restart().unwrap();
    assert_eq!(client.reply(), 1000);
}
