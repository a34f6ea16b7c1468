//! Following the advice in an error makes the request work.

use super::*;

#[test]
fn atomic_is_offered_where_a_pin_would_take_one_shard() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let error = proxy.client().call("MSETNX account:17 1 account:18 2");
    assert_says(error.error(), r#"add {prefixes: ["account:"]} to keyspace.atomic"#);
    let error = proxy.client().call("MSETNX lock:17 1 lock-signal:17 2");
    assert!(!error.error().contains("atomic"), "{error:?}");
}

fn with_pins(cluster: &Cluster, pins: &str) -> Proxy {
    Proxy::with_config(cluster, &format!("keyspace: {{pins: [{pins}]}}"))
}

/// Runs the commands, of which the last must fail, and again with the advice in place of `pins`.
#[track_caller]
fn follow(pins: &str, commands: &[Command], expected: &str) -> String {
    let cluster = Cluster::start();
    let proxy = with_pins(&cluster, pins);
    let error = proxy.client().pipeline(commands).pop().unwrap().error().to_owned();
    assert_says(&error, &format!("put {expected} in keyspace.pins"));
    assert_says(&error, "`slotmux remap`");
    assert_says(&proxy.log(), expected);
    assert_eq!(proxy.metric("slotmux_cross_slot_refusals_total", &[]), 1.0);
    let replies = with_pins(&cluster, expected).client().pipeline(commands);
    assert!(!replies.iter().any(Value::is_error), "{replies:?}");
    error
}

const BUILDS_KEYS: &str = "local space = KEYS[1] \
    for i = 1, 9 do redis.call('incr', space .. ':' .. ARGV[1] .. i) end";

#[test]
fn a_key_that_a_script_builds_on_another_node_gets_advice() {
    follow(
        "",
        &[eval(BUILDS_KEYS, "1 dramatiq mail")],
        r#"{name: dramatiq, prefixes: ["dramatiq"]}"#,
    );
}

#[test]
fn the_key_that_a_pin_leaves_out_is_blamed() {
    let pin = r#"{name: jobs, prefixes: ["dramatiq:"]}"#;
    let error = follow(
        pin,
        &[eval(BUILDS_KEYS, "1 dramatiq mail")],
        r#"{name: jobs, prefixes: ["dramatiq"]}"#,
    );
    assert_says(&error, "does not cover the declared key 'dramatiq'");
}

#[test]
fn a_script_without_keys_does_not_depend_on_the_order_of_the_pins() {
    let cluster = Cluster::start();
    let pins = ["{name: a, prefixes: ['one:']}", "{name: b, prefixes: ['two:']}"];
    let script = "return redis.call('incr', string.format('%s:%d', ARGV[1], 1))";
    for (count, pins) in [(1, pins.join(", ")), (2, [pins[1], pins[0]].join(", "))] {
        let proxy = with_pins(&cluster, &pins);
        let replies = proxy.client().pipeline([eval(script, "0 one"), eval(script, "0 two")]);
        assert_eq!(replies, [count; 2]);
    }
}

#[test]
fn keys_that_a_hash_tag_holds_together_are_part_of_the_advice() {
    let (tagged, pin) = (
        eval("return 1", "2 lock:a wake:{lock:a}"),
        r#"{name: lock, prefixes: ["lock:","wake:{lock:"]}"#,
    );
    follow("", &[tagged.clone(), eval("return 1", "2 lock:a lock:b")], pin);
    follow(r#"{name: lock, prefixes: ["lock:"]}"#, &[tagged], pin);
}

#[test]
fn the_narrowest_setting_is_advised() {
    let watched =
        ["WATCH api@1700000001", "MULTI", "INCR api@1700000002", "EXEC"].map(Command::from);
    follow("", &watched, r#"{name: api, prefixes: ["api@"]}"#);
    follow(
        "",
        &[eval("return 1", "2 bull:mail:wait bull:mail:active")],
        r#"{name: bull, groups: ["bull:*:"]}"#,
    );
    let across_groups = [eval("return 1", "2 bull:mail:wait bull:sms:wait")];
    follow(
        r#"{name: q, groups: ["bull:*:"]}"#,
        &across_groups,
        r#"{name: q, prefixes: ["bull:"]}"#,
    );
}

#[test]
fn no_pin_is_advised_for_keys_of_different_databases() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let replies = proxy.client().pipeline(["WATCH a", "SELECT 1", "MULTI", "INCR b", "EXEC"]);
    assert_says(replies[4].error(), "the keys are in different databases");
}

#[test]
fn a_proxy_warns_at_its_start_of_keys_that_its_pins_hide() {
    let cluster = Cluster::start();
    Proxy::start(&cluster).client().ok("SET job:1 x");
    let proxy = with_pins(&cluster, "{name: jobs, groups: ['job:*']}");
    eventually("it warns", || proxy.log().contains("`slotmux remap` moves them into sight"));
    assert_says(&proxy.log(), "job:1");
}
