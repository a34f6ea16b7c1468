//! What is refused, and how the proxy owns up to what it emulates.

use crate::support::*;

const CROSSSLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";

#[test]
fn the_pin_that_a_refusal_suggests_makes_the_command_work() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for (database, command, expected) in [
        (0, "MSETNX lock:a 1 lock:b 2", r#"{name: lock, prefixes: ["lock:"]}"#),
        (0, "EVAL return(1) 2 rq:queue:x rq:job:y", r#"{name: rq, prefixes: ["rq:"]}"#),
        (2, "EVAL return(1) 2 celery unacked", "{name: db2, database: 2}"),
    ] {
        let requests = [format!("SELECT {database}"), command.into()];
        let refusal = proxy.client().pipeline(requests.clone()).remove(1);
        assert!(refusal.error().starts_with(CROSSSLOT), "{refusal:?}");
        assert!(refusal.error().contains(&format!("{expected} in keyspace.pins")), "{refusal:?}");
        let pinned = Proxy::with_config(&cluster, &format!("keyspace: {{pins: [{expected}]}}"));
        assert_eq!(pinned.client().pipeline(requests)[1], 1);
    }
    proxy.wait_for_metric("slotmux_cross_slot_refusals_total", &[("command", "eval")], 2);
}

#[test]
fn the_setting_refuses_all_but_fan_outs() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {cross_slot: refuse}");
    let mut client = proxy.client();
    for command in ["SINTER a b", "RENAME a b", "BLPOP a b 0", "BRPOPLPUSH a b 0"] {
        let refusal = client.call(command);
        assert!(refusal.error().starts_with(CROSSSLOT), "{refusal:?}");
        assert!(refusal.error().contains("keyspace.cross_slot"), "{refusal:?}");
    }
    for command in ["MGET a b", "XREAD STREAMS a b 0 0", "SINTER a {a}b"] {
        client.ok(command);
    }
}

#[test]
fn emulation_is_counted_each_time_and_logged_once() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("SELECT 1");
    client.pipeline((0..50).map(|_| ["SUNION", "a", "{a}2", "line\nbreak"]));
    client.pipeline(["SUNION a {a}2", "SDIFF a b"]);
    proxy.wait_for_metric("slotmux_cross_slot_emulations_total", &[("command", "sunion")], 50);
    eventually("both commands are logged", || proxy.log().contains("sdiff ran across"));
    let log = proxy.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("sunion")).collect();
    assert!(matches!(lines[..], [line] if line.contains(r#""a" and "line\nbreak""#)), "{log}");
}

#[test]
fn a_sort_with_a_pattern_cannot_store_in_another_slot() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["RPUSH a 2 1", "SET b kept"]);
    for command in ["SORT a BY {a}weight_* STORE b", "SORT a GET {a}name_* STORE b"] {
        let refusal = client.call(command);
        assert!(refusal.error().starts_with(CROSSSLOT), "{refusal:?}");
    }
    assert_eq!(client.call("GET b"), "kept");
    assert_eq!(client.call("SORT a STORE b"), 2);
}

#[test]
fn a_malformed_command_gets_the_servers_error() {
    compare_script("MSETNX a 1 b 2 c");
}
