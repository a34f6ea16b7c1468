//! Nodes that lack commands or memory.

use super::*;

#[test]
fn keys_are_spread_and_measured_without_the_memory_command() {
    let options = ["--rename-command", "MEMORY", ""].map(String::from).into();
    let cluster = Cluster::with_plan(ClusterPlan { server_args: options, ..Default::default() });
    for mode in SPREADING_MODES {
        let settings = format!("hot_keys: {{mode: {mode}, always: ['*'], max_value: 1kb}}");
        let proxy = Proxy::with_config(&cluster, &settings);
        let mut client = proxy.client();
        for (write, read) in [
            ("SET a 1", "STRLEN a"),
            ("HSET a f 1", "HLEN a"),
            ("RPUSH a x", "LLEN a"),
            ("SADD a x", "SCARD a"),
            ("ZADD a 1 x", "ZCARD a"),
            ("XADD a * f v", "XLEN a"),
        ] {
            client.pipeline(["DEL a", write]);
            assert_eq!(spread(&cluster, &mut client, "a", read), 1, "{mode}: {read}");
            client.pipeline([read; 300]);
        }
        client.ok("SETRANGE b 5000 x");
        let dumps = cluster.calls_on(0, "dump");
        wait_for_reason(&proxy, "b", "max_value", || drop(read_batch(&mut client, "GET b")));
        assert_eq!(cluster.calls_on(0, "dump"), dumps);
    }
}

#[test]
fn reads_stay_right_while_the_other_masters_are_full() {
    let cluster = Cluster::start();
    let on_others = |command: &str| [0, 1].map(|node| cluster.client(node).ok(command));
    for mode in SPREADING_MODES {
        let proxy = Proxy::with_config(&cluster, &eager(mode));
        let mut client = proxy.client();
        for policy in ["allkeys-lru", "volatile-ttl", "noeviction"] {
            client.pipeline(["DEL a", "SADD a x"]);
            spread(&cluster, &mut client, "a", "SCARD a");
            on_others(&format!("CONFIG SET maxmemory-policy {policy} maxmemory 1"));
            for (read, expected) in [("SISMEMBER a x", 1), ("SISMEMBER a y", 0), ("SCARD a", 1)] {
                assert_eq!(read_batch(&mut client, read), expected, "{mode}, {policy}: {read}");
            }
            client.ok("SADD a y");
            (0..5).for_each(|_| assert_eq!(read_batch(&mut client, "SISMEMBER a y"), 1));
            on_others("CONFIG SET maxmemory 0");
        }
    }
}

#[test]
fn copies_evict_nothing_from_masters_that_have_little_room() {
    let cluster = Cluster::start();
    let keys = Vec::from_iter((0..12).map(|number| format!("{{a}}{number}")));
    keys.iter()
        .for_each(|key| drop(cluster.client_for(key).ok(format!("SETRANGE {key} 499999 x"))));
    let number = |node, name| -> usize {
        cluster.client(node).ok("INFO").field(name).unwrap().parse().unwrap()
    };
    for node in [0, 1] {
        let limit = number(node, "used_memory") + (4 << 20);
        cluster
            .client(node)
            .ok(format!("CONFIG SET maxmemory-policy allkeys-lru maxmemory {limit}"));
    }
    let proxy = Proxy::with_config(&cluster, "hot_keys: {mode: copies, always: ['*']}");
    let mut client = proxy.client();
    for key in &keys {
        let dumps = cluster.calls("dump");
        eventually("the key is dumped", || {
            assert_eq!(read_batch(&mut client, format!("STRLEN {key}").as_str()), 500_000);
            cluster.calls("dump") > dumps
        });
    }
    assert!(cluster.calls("restore") > 0);
    assert_eq!([0, 1].map(|node| number(node, "evicted_keys")), [0, 0]);
}

#[test]
fn a_dump_counts_against_the_memory_limit_until_its_copies_are_made() {
    let cluster = Cluster::start();
    let value = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(500_000));
    cluster.client_for("a").ok(["SET", "a", &value]);
    let proxy = Proxy::with_config(&cluster, "hot_keys: {mode: copies, always: ['*']}");
    let (mut client, used) = (proxy.client(), || proxy.metric("slotmux_client_buffer_bytes", &[]));
    cluster.client(0).ok("CLIENT PAUSE 20000 WRITE");
    eventually("the dump is counted", || client.call("STRLEN a") == 500_000 && used() >= 500_000.0);
    cluster.client(0).ok("CLIENT UNPAUSE");
    eventually("the dump is let go", || used() == 0.0);
    assert!(cluster.calls_on(0, "restore") > 0);
}
