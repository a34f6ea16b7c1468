//! SCAN, KEYS, DBSIZE, RANDOMKEY, FLUSHDB and FLUSHALL see one keyspace.

use std::collections::BTreeSet;

use crate::support::*;

fn fill(client: &mut Client, count: usize) -> BTreeSet<String> {
    let keys: BTreeSet<String> = (0..count).map(|n| format!("key:{n}")).collect();
    client.ok(Command::new("MSET").args(keys.iter().flat_map(|key| [key, key])));
    keys
}

/// A whole iteration, in which `call` sends each SCAN.
fn scan(options: &str, mut call: impl FnMut(String) -> Value) -> BTreeSet<String> {
    let (mut cursor, mut keys) = (0, BTreeSet::new());
    for _ in 0..10_000 {
        let reply = call(format!("SCAN {cursor} {options}"));
        keys.extend(reply.items()[1].texts());
        cursor = reply.items()[0].text().parse::<u64>().unwrap();
        assert!(cursor < 1 << 53, "a client that keeps numbers as doubles would round {cursor}");
        if cursor == 0 {
            return keys;
        }
    }
    panic!("the iteration does not end");
}

#[test]
fn scan_finds_what_a_standalone_server_finds() {
    compare(|pair| {
        fill(&mut pair.proxied, 1000);
        fill(&mut pair.oracle, 1000);
        pair.check_script("RPUSH a x \n RPUSH b x \n SADD c x");
        for options in
            ["", "COUNT 1", "COUNT 5000", "MATCH key:1?", "type list", "MATCH [ac] TYPE set"]
        {
            let expected = scan(options, |command| pair.oracle.ok(command));
            assert_eq!(scan(options, |command| pair.proxied.ok(command)), expected, "{options}");
        }
    });
}

#[test]
fn scan_goes_on_to_the_next_shard_while_count_has_room() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    let reply = client.call("SCAN 0 COUNT 100");
    assert_eq!(reply.items()[0], "0");
    assert_eq!(reply.items()[1].items().len(), 3);
}

#[test]
fn a_scan_resumes_on_another_proxy() {
    let cluster = Cluster::start();
    let proxies = [0, 2].map(|seed| Launcher::new().seed(cluster.address(seed)).start());
    let mut clients = proxies.each_ref().map(Proxy::client);
    let keys = fill(&mut clients[0], 1000);
    let found = scan("COUNT 30", |command| {
        clients.swap(0, 1);
        clients[0].ok(command)
    });
    assert_eq!(found, keys);
}

#[test]
fn mistakes_get_the_servers_own_error() {
    compare_script(
        "SET a 1
         SCAN
         SCAN nonsense
         SCAN 0 COUNT 0
         SCAN 0 COUNT many
         SCAN 0 MATCH
         SCAN 0 NONSENSE 1
         KEYS
         DBSIZE now
         RANDOMKEY now
         FLUSHDB LATER
         FLUSHALL SYNC ASYNC",
    );
}

#[test]
fn an_empty_keyspace() {
    compare_script("SCAN 0 \n KEYS * \n DBSIZE \n RANDOMKEY \n FLUSHDB \n FLUSHALL");
}

#[test]
fn keys_and_dbsize_cover_every_master() {
    compare(|pair| {
        fill(&mut pair.proxied, 500);
        fill(&mut pair.oracle, 500);
        pair.check_script("DBSIZE \n KEYS * \n KEYS key:[1-3]? \n KEYS key:7 \n KEYS none*");
    });
}

#[test]
fn replicas_are_not_counted() {
    let cluster =
        Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() });
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    eventually("the keys are replicated", || {
        (3..6).all(|node| cluster.client(node).ok("KEYS ?").items().len() == 1)
    });
    assert_eq!(client.call("DBSIZE"), 3);
    assert_eq!(client.call("KEYS *").items().len(), 3);
    assert!(client.call("INFO keyspace").field("db0").unwrap().starts_with("keys=3,"));
    assert_eq!(client.call("FLUSHALL"), "OK");
}

#[test]
fn randomkey_finds_the_only_key_and_reaches_every_master() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SET c 1");
    assert_eq!(client.pipeline(["RANDOMKEY"; 20]), ["c"; 20]);

    client.ok("MSET a 1 b 1");
    let seen: BTreeSet<_> = client.pipeline(["RANDOMKEY"; 300]).iter().map(Value::text).collect();
    assert_eq!(Vec::from_iter(seen), ["a", "b", "c"]);
}

#[test]
fn a_flush_empties_every_master() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for flush in ["FLUSHDB", "FLUSHALL", "flushdb async", "FLUSHALL SYNC"] {
        fill(&mut client, 100);
        assert_eq!(client.call(flush), "OK");
        for node in cluster.masters() {
            // The proxy may have listed its settings again since.
            let left = cluster.client(node).ok("KEYS *").texts();
            assert!(left.iter().all(|name| name.starts_with("__slotmux:keyspace:")), "{flush}");
        }
    }
}

#[test]
fn whole_keyspace_commands_keep_their_place_in_a_pipeline() {
    let round =
        ["SET a 1", "MSET b 2 c 3", "DBSIZE", "DEL b", "KEYS *", "FLUSHDB", "INCR c", "RANDOMKEY"];
    compare(|pair| {
        pair.check_pipeline(round.repeat(50));
    });
}

#[test]
fn a_half_migrated_slot_is_counted_once() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    pair.check("MSET {a}stays 1 {a}moves 2 b 3");
    let mut migration = both.cluster.begin_migration(slot_of("a"), 1);
    migration.migrate_keys(["{a}moves"]);
    pair.check("DBSIZE");
    pair.check_script("FLUSHALL \n GET {a}stays \n GET {a}moves");
}

#[test]
fn dbsize_is_exact_for_a_large_database_alone_and_for_a_small_pin_beside_it() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {pins: [{name: jobs, database: 2}]}");
    let mut client = proxy.client();
    fill(&mut client, 30_000);
    assert_eq!(client.call("DBSIZE"), 30_000);
    client.ok("SELECT 2");
    fill(&mut client, 50);
    assert_eq!(client.call("DBSIZE"), 50);
}
