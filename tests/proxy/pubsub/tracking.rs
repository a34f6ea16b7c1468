//! CLIENT TRACKING.

use std::collections::BTreeSet;

use super::*;

fn tracking_client(proxy: &Proxy, options: &str) -> Client {
    let mut client = proxy.client().speaking(Protocol::Resp3);
    client.ok(format!("CLIENT TRACKING ON {options}"));
    client
}

/// Reads pushes until one covers `key`.
#[track_caller]
fn wait_for_invalidation(client: &mut Client, key: &str) {
    while !next_line(client).split(' ').skip(1).any(|word| word == key || word == "nil") {}
}

#[test]
fn options_and_their_errors_are_the_servers() {
    compare_script(
        "CLIENT TRACKINGINFO \n CLIENT GETREDIR \n CLIENT CACHING YES \n CLIENT TRACKING MAYBE
         CLIENT TRACKING ON PREFIX \n CLIENT TRACKING ON PREFIX a \n CLIENT TRACKING OFF NONSENSE
         CLIENT TRACKING ON BCAST OPTIN \n CLIENT TRACKING ON OPTIN OPTOUT
         CLIENT TRACKING ON BCAST PREFIX a PREFIX ab \n CLIENT TRACKINGINFO
         CLIENT TRACKING ON \n CLIENT TRACKINGINFO \n CLIENT GETREDIR \n CLIENT CACHING NO
         CLIENT TRACKING ON BCAST \n CLIENT TRACKING ON OPTIN \n CLIENT TRACKING ON OPTOUT
         CLIENT CACHING NO \n CLIENT CACHING PERHAPS \n CLIENT CACHING YES \n CLIENT TRACKINGINFO
         PING \n CLIENT TRACKINGINFO \n CLIENT TRACKING OFF
         CLIENT TRACKING ON OPTOUT \n CLIENT CACHING NO \n CLIENT TRACKINGINFO \n CLIENT TRACKING OFF
         CLIENT TRACKING ON BCAST PREFIX b PREFIX ab \n CLIENT TRACKING ON BCAST PREFIX a
         CLIENT TRACKING ON BCAST PREFIX c \n CLIENT TRACKINGINFO \n CLIENT TRACKING ON
         CLIENT TRACKING OFF \n CLIENT TRACKING ON BCAST \n CLIENT TRACKINGINFO
         RESET \n CLIENT GETREDIR",
    );
}

#[test]
#[ignore = "needs a server that tracks what scripts read"]
fn a_key_that_a_script_reads_undeclared_is_invalidated_on_newer_servers() {
    let both = Differential::start();
    assert!(both.cluster.redis_version() > (7, 0));
    let (mut reader, mut writer) = (both.connect(Protocol::Resp3), both.connect(Protocol::Resp2));
    reader.check("CLIENT TRACKING ON");
    reader.check(["EVAL", "return redis.call('GET', KEYS[1] .. ':more')", "1", "{a}"]);
    writer.check("SET {a}:more 1");
    reader.check_push();
}

#[test]
fn a_master_that_goes_silent_means_a_flush() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 1s}");
    let mut reader = tracking_client(&proxy, "");
    reader.ok("GET a");
    relay.stall();
    cluster.client(2).ok("SET a 1");
    wait_for_invalidation(&mut reader, "a");
}

#[test]
fn keys_that_were_read_are_invalidated_once_under_their_own_names() {
    let both = Differential::with_config("keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}");
    for db in [0, 1] {
        let (mut reader, mut writer) =
            (both.connect(Protocol::Resp3), both.connect(Protocol::Resp2));
        writer.check(format!("SELECT {db}"));
        reader.check(format!("SELECT {db}"));
        reader.check_script(
            "CLIENT TRACKING ON \n GET a \n MGET b c job:1 \n SUNION s1 s2 \n SET w 1",
        );
        reader.check_script("MULTI \n GET t \n EXEC");
        for write in ["SET a 1", "SET b 1", "SET job:1 1", "SADD s2 x", "SET t 1"] {
            writer.check_script(&format!("SET w 2 \n {write} \n {write}"));
            reader.check_push();
        }
        reader.check("SET c own");
        reader.check_push();
        reader.check("GET a");
        writer.check("PEXPIRE a 1");
        reader.check_push();
        reader.check("GET b");
        writer.check("FLUSHALL");
        reader.check_push();
    }
}

#[test]
fn a_write_in_another_database_invalidates_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut reader = tracking_client(&proxy, "");
    reader.pipeline(["GET a", "GET {a}last"]);
    proxy.client().pipeline(["SELECT 1", "SET a 1", "SELECT 0", "SET {a}last 1"]);
    assert_eq!(next_line(&mut reader), "invalidate {a}last");
}

#[test]
fn caching_covers_the_next_command_or_transaction() {
    let both = Differential::start();
    let mut writer = both.connect(Protocol::Resp2);
    for (mode, word, invalidations) in [("OPTIN", "YES", 4), ("OPTOUT", "NO", 4)] {
        let mut reader = both.connect(Protocol::Resp3);
        let script = format!(
            "CLIENT TRACKING ON {mode} \n GET {{a}}1 \n CLIENT CACHING {word} \n GET {{a}}2
             GET {{a}}3 \n CLIENT CACHING {word} \n PING \n GET {{a}}4
             CLIENT CACHING {word} \n MULTI \n GET {{a}}5 \n GET {{a}}6 \n EXEC \n GET {{a}}7
             CLIENT CACHING {word} \n GET {{a}}8"
        );
        reader.check_pipeline(script.lines());
        writer.check_pipeline((1..=8).map(|number| format!("SET {{a}}{number} x")));
        (0..invalidations).for_each(|_| drop(reader.check_push()));
    }
}

#[test]
fn a_cache_that_obeys_its_pushes_ends_up_current() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut reader = tracking_client(&proxy, "");
    proxy.client().ok("SET a 0");
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = proxy.client();
            for node in [0, 1, 2] {
                (0..200).for_each(|_| drop(writer.ok("INCR a")));
                cluster.move_slot(slot_of("a"), node);
            }
            writer.ok("INCR a");
        });
        // Were an invalidation to overtake its reply, none would come for the stale value.
        while reader.pipeline(["GET b", "GET a"])[1] != "601" {
            reader.take_pushes();
            wait_for_invalidation(&mut reader, "a");
        }
    });
}

#[test]
fn reads_on_connections_of_their_own_are_invalidated_too() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut writer) = (tracking_client(&proxy, ""), proxy.client());
    reader.pipeline(["WATCH a", "GET a", "MULTI", "GET {a}2", "EXEC"]);
    for key in ["a", "{a}2"] {
        writer.ok(["SET", key, "1"]);
        wait_for_invalidation(&mut reader, key);
    }
    reader.send("XREAD BLOCK 0 STREAMS b 0");
    writer.ok("XADD b * field 1");
    reader.reply();
    reader.take_pushes();
    writer.ok("XADD b * field 2");
    wait_for_invalidation(&mut reader, "b");
}

#[test]
fn a_broadcast_covers_every_master_database_and_pin() {
    let both = Differential::with_config("keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}");
    let mut writer = both.connect(Protocol::Resp2);
    let (mut narrow, mut wide) = (both.connect(Protocol::Resp3), both.connect(Protocol::Resp3));
    narrow.check("CLIENT TRACKING ON BCAST PREFIX a PREFIX job:");
    narrow.check("CLIENT TRACKING ON BCAST PREFIX c");
    wide.check("CLIENT TRACKING ON BCAST");
    for db in [0, 3] {
        writer.check(format!("SELECT {db}"));
        for (key, is_covered) in [("b", false), ("a", true), ("c", true), ("job:1", true)] {
            both.cluster.client_for("a").ok("SET a:__slotmux:{a} 1");
            writer.check(["SET", key, "1"]);
            wide.check_push();
            if is_covered {
                narrow.check_push();
            }
        }
    }
    writer.check("FLUSHALL");
    narrow.check_push();
    drop((narrow, wide));
    both.proxy.wait_for_metric("slotmux_pubsub_node_connections", &[], 0);
}

#[test]
fn broadcasts_of_many_prefixes_share_a_few_connections() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut readers: Vec<_> = (0..20)
        .map(|number| tracking_client(&proxy, &format!("BCAST PREFIX p{number}:")))
        .collect();
    assert!(proxy.metric("slotmux_pubsub_node_connections", &[]) <= 15.0);
    proxy.client().pipeline((0..20).map(|number| format!("SET p{number}:key 1")));
    for (number, reader) in readers.iter_mut().enumerate() {
        assert_eq!(next_line(reader), format!("invalidate p{number}:key"));
    }
}

#[test]
fn a_lost_connection_means_a_flush_and_tracking_goes_on() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut broadcast) =
        (tracking_client(&proxy, ""), tracking_client(&proxy, "BCAST"));
    reader.ok("GET a");
    cluster.client(2).ok("CLIENT KILL TYPE normal");
    assert_eq!(next_line(&mut reader), "invalidate nil");
    assert_eq!(next_lines(&mut broadcast, 2), ["invalidate nil"; 2]);
    reader.ok("GET a");
    cluster.client(2).ok("SET a 1");
    assert_eq!(next_line(&mut reader), "invalidate a");
    assert_eq!(next_line(&mut broadcast), "invalidate a");
}

#[test]
fn a_write_on_a_promoted_replica_is_not_missed() {
    let cluster = replicated_cluster();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut broadcast) =
        (tracking_client(&proxy, ""), tracking_client(&proxy, "BCAST"));
    reader.ok("GET a");
    cluster.server(2).freeze().unwrap();
    cluster.client(5).ok("CLUSTER FAILOVER TAKEOVER");
    eventually("the new master takes writes", || !cluster.client(5).call("SET a 1").is_error());
    wait_for_invalidation(&mut broadcast, "a");
    wait_for_invalidation(&mut reader, "a");
}

#[test]
fn keys_beyond_the_tables_budget_are_invalidated_instead_of_forgotten() {
    const KEYS: usize = 700;
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, filler) = (tracking_client(&proxy, ""), "x".repeat(50_000));
    for number in 0..KEYS {
        reader.ok(["GET", &format!("{{a}}{number}{filler}")]);
    }
    reader.ok("PING");
    let invalidated: BTreeSet<_> =
        reader.take_pushes().iter().flat_map(|push| push.items()[1].texts()).collect();
    assert!(!invalidated.is_empty());
    proxy.wait_for_metric("slotmux_tracked_keys", &[], (KEYS - invalidated.len()) as u64);
    drop(reader);
    proxy.wait_for_metric("slotmux_tracked_keys", &[], 0);
}
