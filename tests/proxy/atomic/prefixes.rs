//! Scripts that declare no covered key, where only some keys are covered.

use super::*;

const SOME: &str = "keyspace: {atomic: [{prefixes: ['acct:']}, {database: 1, prefixes: ['acct:']}], \
    pins: [{name: p, database: 1, prefixes: ['pin:']}]}";
/// The name of its second key is in no text and no argument.
const FOLLOW: &str = "return redis.pcall('incr', redis.call('get', KEYS[1]))";

fn start() -> (Proxy, Cluster) {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, SOME);
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    (proxy, cluster)
}

#[test]
fn a_script_cannot_use_a_covered_key_without_its_lock() {
    let (proxy, _cluster) = start();
    let mut client = proxy.client();
    let digest = client.ok(["SCRIPT", "LOAD", FOLLOW]).text();
    for (db, pointer) in [(0, "{p}next"), (1, "{p}next"), (1, "pin:next")] {
        client.ok(format!("SELECT {db}"));
        for call in [eval(FOLLOW, "1").arg(pointer), format!("EVALSHA {digest} 1 {pointer}").into()]
        {
            client.ok(["SET", pointer, "acct:{p}"]);
            let queued = client.pipeline(["MULTI".into(), call.clone(), "EXEC".into()]);
            for reply in [&client.call(&call), &queued[2].items()[0]] {
                assert_says(
                    reply.error(),
                    "'acct:{p}', which keyspace.atomic covers, but it declares no",
                );
            }
            assert_eq!(client.call("EXISTS acct:{p}"), 0);
            client.ok(["SET", pointer, "{p}other"]);
            assert!(client.ok(&call).integer() > 0);
        }
    }
}

#[test]
fn a_script_that_only_the_nodes_know_must_be_loaded_again() {
    let (proxy, cluster) = start();
    let mut client = proxy.client();
    let digest = cluster.client_for("p").ok(["SCRIPT", "LOAD", FOLLOW]).text();
    client.ok("SET {p}next acct:{p}");
    assert!(client.call(format!("EVALSHA {digest} 1 {{p}}next")).is_error());
    assert_eq!(client.call("EXISTS acct:{p}"), 0);
}

#[test]
fn a_script_whose_text_rules_covered_keys_out_goes_as_it_is() {
    let (proxy, cluster) = start();
    for script in [
        "return redis.call('incr', KEYS[1])",
        "return redis.call('incr', '{a}:' .. redis.call('get', KEYS[1]))",
    ] {
        assert_eq!(proxy.client().call(eval(script, "1 a")), 1);
        let digest =
            Client::of_server(&Server::start(&[]).unwrap()).ok(["SCRIPT", "LOAD", script]).text();
        assert_eq!(cluster.client_for("a").ok(["SCRIPT", "EXISTS", &digest]).items()[0], 1);
    }
}

#[test]
fn a_function_that_may_use_a_covered_key_waits_for_the_lock_of_its_slot() {
    let (proxy, cluster) = start();
    let (mut client, mut node) = (proxy.client(), cluster.client_for("p"));
    let library = "#!lua name=f\nredis.register_function('follow', function(keys) \
        return redis.call('incr', redis.call('get', keys[1])) end)";
    client.ok(["FUNCTION", "LOAD", "REPLACE", library]);
    client.ok("SET {p}next acct:{p}");
    let record = slotmux::keyspace::own_key(slot_of("p"), "atomic", b"");
    node.ok(Command::new("HSET").arg(&record).args(["holder", "2 of a later version"]));
    client.send("FCALL follow 1 {p}next");
    proxy.wait_for_metric("slotmux_atomic_waits_total", &[], 1);
    assert_eq!(node.call("EXISTS acct:{p}"), 0);
    node.ok(Command::new("DEL").arg(&record));
    assert_eq!(client.reply(), 1);
}

#[test]
fn one_covered_key_among_others_makes_a_request_wait_for_its_lock() {
    let (proxy, cluster) = start();
    let (mut client, mut node) = (proxy.client(), cluster.client_for("p"));
    let record = slotmux::keyspace::own_key(slot_of("p"), "atomic", b"");
    let waits = || proxy.metric("slotmux_atomic_waits_total", &[]);
    let requests: [&[&str]; 4] = [
        &["MSET a 1 acct:{p} 1"],
        &["MGET a acct:{p}"],
        &["DEL acct:{p}"],
        &["MULTI", "INCR {p}other", "INCR acct:{p}", "EXEC"],
    ];
    for commands in requests {
        node.ok(Command::new("HSET").arg(&record).args(["holder", "2 of a later version"]));
        let before = waits();
        client.pipeline(["MSET a 1 {p}other 1", "MULTI", "INCR {p}other", "EXEC"]);
        assert_eq!(waits(), before);
        client.send_all(commands.iter().copied());
        eventually("it waits", || waits() > before);
        node.ok(Command::new("DEL").arg(&record));
        commands.iter().for_each(|_| assert!(!client.reply().is_error(), "{commands:?}"));
    }
}
