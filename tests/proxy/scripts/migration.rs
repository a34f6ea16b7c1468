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

/// The declared key has moved and the other has not, so the importing node would read nil.
#[test]
fn a_script_or_function_with_an_undeclared_key_waits() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let body = "return redis.call('get', KEYS[1] .. ':more')";
    let library =
        format!("#!lua name=l\nredis.register_function('more', function(KEYS) {body} end)");
    proxy.client().ok(["FUNCTION", "LOAD", &library]);
    let in_multi = vec!["MULTI".into(), eval(body, "1 {a}"), "EXEC".into()];
    for (database, commands) in [
        (0, vec![eval(body, "1 {a}")]),
        (0, vec!["FCALL more 1 {a}".into()]),
        (0, in_multi),
        (1, vec![eval(body, "1 {a}")]),
    ] {
        let (mut client, slot) = (client_in(&proxy, database), slot_of("a"));
        client.ok("MSET {a} 1 {a}:more 2");
        let stored = cluster.client_for("a").ok("KEYS *{a}").texts();
        let mut migration = cluster.begin_migration(slot, (cluster.owner(slot) + 1) % 3);
        migration.migrate_keys(&stored);
        let count = client.send_all(commands);
        proxy.wait_for_metric("slotmux_held_requests", &[], 1);
        migration.finish();
        let reply = client.replies(count).remove(count - 1);
        assert_eq!(if count > 1 { reply.items()[0].clone() } else { reply }, "2");
    }
}

#[test]
fn a_script_that_lists_a_hash_tag_sees_all_of_it() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("MSET {a} 0 {a}1 1 {a}2 2");
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}1"]);
    let hidden = "return #redis.call(('syek'):reverse(), '{a}?')";
    assert!(client.call(eval(hidden, "1 {a}")).error().contains("migrating"));
    client.send(eval("return #redis.call('keys', KEYS[1] .. '?')", "1 {a}"));
    proxy.wait_for_metric("slotmux_held_requests", &[], 1);
    migration.finish();
    assert_eq!(client.reply(), 2);
}
