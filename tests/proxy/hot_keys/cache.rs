//! The cache: what reaches the cluster, and the budget.

use super::*;

#[test]
fn concurrent_misses_share_one_fetch_even_for_a_missing_key() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &eager("cache"));
    let mut clients: Vec<_> = (0..10).map(|_| proxy.client()).collect();
    clients[0].ok("SET a 1");
    // Opens the links, which may take longer than a fetch is allowed.
    spread(&cluster, &mut clients[0], "a", "STRLEN a");
    for (read, expected) in [("GET a", Value::Bulk("1".into())), ("GET {a}none", Value::NullBulk)] {
        let before = cluster.calls("get");
        clients.iter_mut().for_each(|client| assert_eq!(client.send_all([read; BATCH]), BATCH));
        for client in &mut clients {
            assert_eq!(client.replies(BATCH), vec![expected.clone(); BATCH]);
        }
        assert_eq!(cluster.calls("get"), before + 1, "{read}");
    }
    cluster.client_for("a").ok("SET {a}none 2");
    eventually("the new key is seen", || clients[0].call("GET {a}none") == "2");
}

#[test]
fn the_budget_holds_and_goes_to_the_hottest_keys() {
    let cluster = Cluster::start();
    let settings = "hot_keys: {mode: cache, always: ['*'], max_staleness: 1h, cache_size: 50kb}";
    let proxy = Proxy::with_config(&cluster, settings);
    let (mut client, value) = (proxy.client(), "v".repeat(4000));
    client.pipeline((0..40).map(|key| format!("SET {key} {value}")));
    for key in 0..40 {
        assert_eq!(client.call(format!("GET {key}")), value);
        assert!(report(&proxy)["cache_bytes"].as_u64().unwrap() <= 50 * 1024);
    }
    assert!(proxy.metric("slotmux_hot_key_fills_total", &[("outcome", "stored")]) >= 10.0);
    assert_eq!(spread(&cluster, &mut client, "39", "GET 39"), value);
    spread(&cluster, &mut client, "39", "GET 39");

    client.ok("FLUSHALL");
    proxy.wait_for_metric("slotmux_hot_key_cache_bytes", &[], 0);
}

#[test]
fn a_large_reply_is_not_kept_but_a_small_one_of_the_same_key_is() {
    let cluster = Cluster::start();
    let settings = "hot_keys: {mode: cache, always: [a], max_staleness: 1h, max_value: 1kb}";
    let proxy = Proxy::with_config(&cluster, settings);
    let mut client = proxy.client();
    client.ok("SETRANGE a 5000 x");
    wait_for_reason(&proxy, "a", "max_value", || drop(read_batch(&mut client, "GET a")));
    assert_eq!(spread(&cluster, &mut client, "a", "STRLEN a"), 5001);
    let before = cluster.calls("get");
    read_batch(&mut client, "GET a");
    assert_eq!(cluster.calls("get"), before + BATCH as u64);
}

#[test]
fn reads_that_depend_on_more_than_the_value_reach_the_owner() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &eager("cache"));
    let mut client = proxy.client();
    client.pipeline(["HSET a f 1", "SADD b x", "XADD c 1-1 f v"]);
    let mut reads = vec![
        ("pttl", "PTTL a"),
        ("hkeys", "HKEYS a"),
        ("hscan", "HSCAN a 0"),
        ("object|encoding", "OBJECT ENCODING a"),
        ("srandmember", "SRANDMEMBER b"),
        ("xinfo|groups", "XINFO GROUPS c"),
    ];
    if !client.call("HTTL a FIELDS 1 f").is_error() {
        reads.push(("httl", "HTTL a FIELDS 1 f"));
    }
    for (name, read) in reads {
        let before = cluster.calls(name);
        read_batch(&mut client, read);
        assert_eq!(cluster.calls(name), before + BATCH as u64, "{read}");
    }
}
