//! Copies: where they go, what they answer, and that no client sees them.

use super::*;

fn start() -> (Cluster, Proxy, Client) {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &eager("copies"));
    let client = proxy.client();
    (cluster, proxy, client)
}

fn copy_counts(cluster: &Cluster) -> Vec<usize> {
    cluster.running_nodes().into_iter().map(|node| copies_on(cluster, node).len()).collect()
}

#[test]
fn each_master_serves_a_third_whatever_braces_the_key_has() {
    let (cluster, _proxy, mut client) = start();
    for key in ["a", "{user}:1", "x{", "}x", "{}x", "x{}{y}", ""] {
        client.ok(["SET", key, "value"]);
        let calls = || [0, 1, 2].map(|node| cluster.calls_on(node, "get"));
        eventually(&format!("the reads of {key:?} are shared evenly"), || {
            let before = calls();
            assert_eq!(read_batch(&mut client, ["GET", key]), "value");
            calls() == before.map(|calls| calls + BATCH as u64 / 3)
        });
    }
}

#[test]
fn every_type_is_answered_as_by_a_standalone_server() {
    let setup = "
        SET string hello
        HSET hash f 1 g 2
        RPUSH list x y z
        SADD set 1 2 3
        ZADD zset 1 x 2.5 y
        XADD stream 1-1 f v
        GEOADD places 13.36 38.11 x 15.08 37.5 y";
    let reads = "GET string; STRLEN string; GETRANGE string 9 9; BITCOUNT string; BITPOS string 1; \
        BITFIELD_RO string GET u8 0; TYPE string; EXISTS string; HGET string f; MGET string; \
        HGET hash f; HGET hash none; HMGET hash none g; HGETALL hash; HLEN hash; MGET hash; \
        LRANGE list 0 -1; LINDEX list 7; LPOS list x; LLEN list; \
        SMEMBERS set; SISMEMBER set 9; SMISMEMBER set 1 9; SCARD set; \
        ZRANGE zset 0 -1 WITHSCORES; ZSCORE zset y; ZRANK zset x; ZCOUNT zset 5 9; ZRANGE zset a b; \
        XRANGE stream - +; XLEN stream; GEODIST places x y; GEOPOS places none; GET missing";
    for mode in SPREADING_MODES {
        let sides = Differential::with_config(&eager(mode));
        sides.connect(Protocol::Resp2).check_script(setup);
        for protocol in Protocol::BOTH {
            let mut pair = sides.connect(protocol);
            for read in reads.split("; ") {
                let (expected, key) = (pair.oracle.call(read), read.split(' ').nth(1).unwrap());
                if !expected.is_error() && (mode, key) != ("copies", "missing") {
                    spread(&sides.cluster, &mut pair.proxied, key, read);
                }
                assert_eq!(read_batch(&mut pair.proxied, read), expected, "{mode}: {read}");
            }
        }
    }
}

#[test]
fn a_hot_key_is_spread_inside_an_mget_and_in_another_database() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "hot_keys: {mode: copies, always: [a]}");
    for db in ["0", "5"] {
        let mut client = proxy.client();
        client.ok(["SELECT", db]);
        client.ok(["MSET", "a", db, "b", "cold"]);
        spread(&cluster, &mut client, "a", "MGET b a");
        assert_eq!(read_batch(&mut client, "MGET b a").texts(), ["cold", db]);
    }
}

#[test]
fn a_missing_copy_is_not_taken_for_a_missing_key() {
    let (cluster, proxy, mut client) = start();
    client.pipeline(["SET a 1", "HSET b f 1", "SADD c x"]);
    for (key, read) in [
        ("a", "GET a"),
        ("a", "MGET a"),
        ("a", "EXISTS a"),
        ("a", "TYPE a"),
        ("a", "BITPOS a 1"),
        ("b", "HMGET b f g"),
        ("b", "HGETALL b"),
        ("c", "SISMEMBER c x"),
    ] {
        let expected = cluster.client_for(key).ok(read);
        spread(&cluster, &mut client, key, read);
        assert!(delete_copies(&cluster) >= 2);
        assert_eq!(read_batch(&mut client, read), expected, "{read}");
    }
    assert!(proxy.metric("slotmux_hot_key_copy_misses_total", &[]) > 0.0);
}

#[test]
fn copies_are_hidden_shared_replaced_and_short_lived() {
    let (cluster, _proxy, mut client) = start();
    let other = Proxy::with_config(&cluster, &eager("copies"));
    client.ok("SET a 1");
    spread(&cluster, &mut other.client(), "a", "GET a");
    spread(&cluster, &mut client, "a", "GET a");
    assert_eq!(copy_counts(&cluster), [1, 1, 0]);

    assert_eq!(client.call("KEYS *").texts(), ["a"]);
    assert_eq!(client.call("SCAN 0 COUNT 1000").items()[1].texts(), ["a"]);
    assert_eq!(client.call("DBSIZE"), 1);
    assert_eq!(read_batch(&mut client, "RANDOMKEY"), "a");
    let old = copies_on(&cluster, 0).remove(0);
    assert!(old.starts_with("a:__slotmux:"), "{old}");
    assert!(client.call(["GET", &old]).error().contains("reserved"));

    client.ok("SET a 2");
    assert_eq!(spread(&cluster, &mut client, "a", "GET a"), "2");
    let [new] = &copies_on(&cluster, 0)[..] else { panic!("the old copy is still there") };
    assert_ne!(*new, old);
    assert!((1..=10_000).contains(&cluster.client(0).ok(["PTTL", new]).integer()));
}

#[test]
fn copies_are_renewed_without_sending_a_large_value_again() {
    let cluster = Cluster::start();
    let settings = "hot_keys: {mode: copies, always: [a], copies: 1, max_staleness: 200ms}";
    let proxy = Proxy::with_config(&cluster, settings);
    let (mut client, mut random) = (proxy.client(), fastrand::Rng::with_seed(1));
    client.ok(Command::new("SET a").arg((0..20_000).map(|_| random.u8(..)).collect::<Vec<_>>()));
    eventually("the copy has been renewed a few times", || {
        assert_eq!(read_batch(&mut client, "STRLEN a"), 20_000);
        cluster.calls("pexpire") > 4
    });
    assert_eq!(cluster.calls("restore"), 1);
    assert_eq!(copy_counts(&cluster).iter().sum::<usize>(), 1);
}

#[test]
fn the_report_says_why_a_key_has_no_copies() {
    let cluster = Cluster::start();
    let settings = "hot_keys: {mode: copies, always: ['*'], max_value: 1kb}";
    let proxy = Proxy::with_config(&cluster, settings);
    let mut client = proxy.client();
    client.ok("SETRANGE a 5000 x");
    wait_for_reason(&proxy, "a", "max_value", || drop(read_batch(&mut client, "STRLEN a")));
    wait_for_reason(&proxy, "b", "does not exist", || drop(read_batch(&mut client, "GET b")));
    assert_eq!(cluster.calls("dump"), 0);

    client.ok("SET c 1");
    cluster.on_every_node("CONFIG SET maxmemory 1");
    wait_for_reason(&proxy, "c", "OOM", || assert_eq!(read_batch(&mut client, "GET c"), "1"));
    cluster.on_every_node("CONFIG SET maxmemory 0");
    eventually("both copies are reported", || {
        read_batch(&mut client, "GET c");
        row(&proxy, "c")["copies"].as_array().unwrap().len() == 2
    });
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn fields_are_never_left_to_expire_by_another_clock_on_newer_servers() {
    let (cluster, proxy, mut client) = start();
    client.ok("HSET a f 1 g 2");
    spread(&cluster, &mut client, "a", "HLEN a");
    client.ok("HEXPIRE a 1000 FIELDS 1 f");
    eventually("the hash is left alone", || {
        assert_eq!(read_batch(&mut client, "HLEN a"), 2);
        row(&proxy, "a")["reason"].as_str().is_some_and(|it| it.contains("fields that expire"))
    });
    let before = cluster.calls_on(2, "hget");
    assert_eq!(read_batch(&mut client, "HGET a f"), "1");
    assert_eq!(cluster.calls_on(2, "hget"), before + BATCH as u64);
}

#[test]
fn a_frozen_master_with_a_copy_holds_no_read_up() {
    let cluster =
        Cluster::with_plan(ClusterPlan { node_timeout: 10 * PATIENCE, ..Default::default() });
    let proxy =
        Proxy::with_config(&cluster, &format!("cluster: {{timeout: 1h}}\n{}", eager("copies")));
    let mut client = proxy.client();
    client.ok("SET a 1");
    spread(&cluster, &mut client, "a", "GET a");
    cluster.server(1).freeze().unwrap();
    eventually("only the sound copy is left", || {
        assert_eq!(read_batch(&mut client, "GET a"), "1");
        row(&proxy, "a")["copies"] == Json::from([cluster.address(0).to_string()])
    });
    cluster.server(1).thaw().unwrap();
}
