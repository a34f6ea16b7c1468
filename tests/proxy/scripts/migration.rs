//! A script runs once and whole while its slot migrates.

use super::*;
use crate::databases::places::*;
use crate::support::*;

const BOTH: &str = "return {redis.call('incr', ARGV[1]), redis.call('incr', ARGV[2])}";

/// Holds a call on `{a}1` and `{a}2` through each stage of their slot's migration.
fn run_across_a_migration(database: u32, stored_prefix: &str, keys: &str) {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    let mut client = client_in(&proxy, database);
    client.ok("MSET {a}1 0 {a}2 0");
    client.ok(load(BOTH));
    let stored = ["{a}1", "{a}2"].map(|key| format!("{stored_prefix}{key}"));
    for (round, moved) in (1..).zip([&stored[..1], &stored[1..]]) {
        let slot = slot_of(&stored[0]);
        let mut migration = cluster.begin_migration(slot, (cluster.owner(slot) + 1) % 3);
        migration.migrate_keys(moved);
        client.send(evalsha(BOTH, &format!("{keys} {{a}}1 {{a}}2")));
        proxy.wait_for_metric("slotmux_held_requests", &[], 1);
        migration.finish();
        assert_eq!(client.reply().items(), [round, round]);
    }
}

#[test]
fn a_script_with_two_declared_keys_waits() {
    run_across_a_migration(PARTLY_PINNED, "", "2 {a}1 {a}2");
}

#[test]
fn a_pinned_script_with_an_undeclared_key_waits() {
    run_across_a_migration(PINNED, "__slotmux:{whole}:2:", "1 {a}1");
}

#[test]
fn a_pinned_script_without_keys_waits() {
    run_across_a_migration(PINNED, "__slotmux:{whole}:2:", "0");
}

#[test]
fn an_importing_node_gets_the_script_too() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert_eq!(client.call(eval(INCREMENT, "1 a")), 1);
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["a"]);
    let replies = client.pipeline([evalsha(INCREMENT, "1 a"), "GET a".into()]);
    assert_eq!(replies, [Value::Integer(2), Value::Bulk(b"2".into())]);
}
