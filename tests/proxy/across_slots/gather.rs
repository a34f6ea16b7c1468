//! Commands that are computed over copies of their operands.

use super::gate::Gated;
use super::{scratch_keys, stored_keys};
use crate::support::*;

#[test]
fn repeated_missing_and_overwritten_keys() {
    compare_script(
        "SADD a 1 2 3 \n SADD b 2 3 4 \n SET c text \n ZADD z 0.1 1 0.2 2
         SDIFF a b a \n SINTER a a b b \n SUNION a nothing b \n SINTER nothing a c
         SUNIONSTORE a a b \n SINTERSTORE c a b \n SINTERSTORE c nothing a \n EXISTS c
         ZUNIONSTORE z 3 z a z WEIGHTS 1 2 3 \n ZINTER 2 z b WITHSCORES
         SET c text EXAT 4000000000 \n SUNIONSTORE a b c \n COPY c d \n EXPIRETIME d
         COPY a d \n COPY a d REPLACE \n EXPIRETIME d \n COPY nothing d REPLACE
         PFADD h x y \n PFADD i y z \n PFMERGE h i \n PFCOUNT h i nothing \n PFCOUNT h c
         GEOADD g 13.4 38.1 here \n GEORADIUS g 15 37 400 km STORE e STOREDIST f",
    );
}

#[test]
fn ten_thousand_operands() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    let keys: Vec<_> = (0..10_000).map(|number| format!("set:{number}")).collect();
    pair.check_pipeline(keys.iter().step_by(4).map(|key| ["SADD", key, key]));
    assert_eq!(pair.check(Command::new("SUNIONSTORE all").args(&keys)), 2500);
    assert_eq!(scratch_keys(&both.cluster), [""; 0]);
}

#[test]
fn the_limit_counts_only_what_must_be_copied() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {gather_limit: 10kb}");
    let mut client = proxy.client();
    client.ok(Command::new("SADD big:a").args((0..5000).map(|number| format!("m{number}"))));
    client.ok("SADD small:b m1 other");

    assert_eq!(client.call("SINTER small:b big:a").texts(), ["m1"]);
    assert_eq!(client.call("SUNIONSTORE big:a big:a small:b"), 5001);
    let dumps = cluster.calls("dump");
    for command in ["SUNIONSTORE small:b big:a", "COPY big:a small:c", "RENAME big:a small:b"] {
        let reply = client.call(command);
        for part in ["keyspace.gather_limit is 10240", "hash tag", r#"["big:","small:"]"#] {
            assert!(reply.error().contains(part), "{reply:?}");
        }
    }
    assert_eq!(cluster.calls("dump"), dumps);
    assert_eq!(client.pipeline(["SCARD big:a", "SCARD small:b"]), [5001, 2]);
}

#[test]
fn an_operand_that_fails_to_load_changes_nothing() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    let mut client = gated.proxy.client();
    client.pipeline(["SADD a fragile", "SADD b fragile", "SADD c kept", "SET d fragile"]);
    for command in [
        "SINTER a b",
        "SINTERSTORE c a b",
        "SDIFFSTORE c a c",
        "ZUNIONSTORE c 1 a",
        "ZRANGESTORE c a 0 -1",
        "SORT a ALPHA STORE c",
        "BITOP OR c d",
        "COPY a c REPLACE",
    ] {
        let reply = client.call(command);
        assert!(reply.error().contains("could not load an operand"), "{command}: {reply:?}");
        assert_eq!(client.call("SMEMBERS c").texts(), ["kept"], "{command}");
    }
    assert_eq!(scratch_keys(&cluster), [""; 0]);
}

#[test]
fn a_full_node_says_so_and_can_still_be_drained() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["SADD a x", "SADD b kept", "RPUSH {a}list x", "RPUSH {b}list y"]);
    cluster.client_for("b").ok("CONFIG SET maxmemory 1");
    // A move's intent may go to either node, so it is tried several times.
    for command in ["SINTERSTORE b a", "LMOVE {a}list {b}list LEFT LEFT"].repeat(10) {
        let reply = client.call(command);
        assert!(reply.error().starts_with("OOM"), "{command}: {reply:?}");
    }
    assert_eq!(client.call("BLPOP c {b}list 0").texts(), ["{b}list", "y"]);
    assert_eq!(client.call("SMEMBERS b").texts(), ["kept"]);
    assert_eq!(client.call("LRANGE {a}list 0 -1").texts(), ["x"]);
    cluster.client_for("b").ok("CONFIG SET maxmemory 0");
    assert_eq!(stored_keys(&cluster, "*staged*"), [""; 0]);
}

#[test]
fn a_migrating_slot_is_read_at_once_and_written_when_it_has_moved() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["SADD a 1 2 3 4 5 6 7 8 9", "SADD b 2"]);
    let mut migration = cluster.begin_migration(slot_of("a"), 1);
    migration.migrate_keys(["a"]);
    assert_eq!(client.call("SINTER a b").texts(), ["2"]);

    client.send("SINTERSTORE a a b");
    eventually("the write is held", || proxy.metric("slotmux_held_requests", &[]) > 0.0);
    migration.finish();
    assert_eq!(client.reply(), 1);
    assert_eq!(scratch_keys(&cluster), [""; 0]);
}

#[test]
fn hot_operands_are_read_fresh_and_hot_destinations_are_not_stale() {
    for mode in ["copies", "cache"] {
        let yaml = format!("hot_keys: {{mode: {mode}, always: ['*']}}");
        let both = Differential::with_config(&yaml);
        let mut pair = both.connect(Protocol::Resp2);
        for round in 0..20 {
            pair.check(format!("SADD a {round}"));
            pair.check_script(
                "SMEMBERS a \n SMEMBERS b \n SUNIONSTORE b a c \n SMEMBERS b \n SMEMBERS c
                 RENAME b c \n SMEMBERS b \n SMEMBERS c",
            );
        }
    }
}
