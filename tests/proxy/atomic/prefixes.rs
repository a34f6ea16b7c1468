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

#[test]
fn a_read_of_another_key_does_not_pass_a_write_to_both_kinds() {
    let (proxy, _cluster) = start();
    let mut client = proxy.client();
    let undeclared = "return redis.call('set', ARGV[1], 1)";
    for db in [0, 1] {
        for write in [
            "MSET acct:{p} 1 {p}other 1".into(),
            "COPY acct:{p} {p}other".into(),
            eval("return redis.call('set', KEYS[2], 1)", "2 acct:{p} {p}other"),
            eval(undeclared, "1 acct:{p} {p}other"),
        ] {
            client.pipeline([&format!("SELECT {db}")[..], "DEL {p}other", "SET acct:{p} 1"]);
            assert_eq!(
                client.pipeline([write.clone(), "GET {p}other".into()])[1],
                "1",
                "{write:?}"
            );
        }
    }
}

#[test]
fn code_that_hides_a_covered_key_still_waits_for_its_lock() {
    let (proxy, cluster) = start();
    let (mut client, mut node) = (proxy.client(), cluster.client_for("p"));
    let library = "#!lua name=f\n\
        local helpers = {} \
        local function add(name, helper) helpers[name] = helper end \
        add('put', function(key) return redis.call('zadd', key, 1, 'm') end) \
        redis.register_function('stored', function(_, args) return helpers.put(args[1]) end) \
        local function again(keys, args) \
          if args[1] then return again({args[1]}, {}) end \
          return redis.call('zadd', keys[1], 1, 'm') \
        end \
        redis.register_function('again', again)";
    client.ok(["FUNCTION", "LOAD", library]);
    client.pipeline(["GEOADD {p}places 1 1 m", "GEOADD acct:{p}places 1 1 m"]);
    let through_dots = "local function change(...) local keys = ... keys[1] = ARGV[1] end \
        change(KEYS) return redis.call('zadd', KEYS[1], 1, 'm')";
    let if_missing =
        "if tostring(ARGV[2]) == 'nil' then return redis.call('zadd', ARGV[1], 1, 'm') end";
    let counted = "return redis.call('zunionstore', KEYS[1], #ARGV, ARGV[1])";
    let by_option = "return redis.call('georadius', KEYS[1], 1, 1, 5, 'km', ARGV[1], ARGV[2])";
    let record = slotmux::keyspace::own_key(slot_of("p"), "atomic", b"");
    let waits = || proxy.metric("slotmux_atomic_waits_total", &[]);
    for (call, uses_both_kinds) in [
        ("FCALL stored 1 {p}other acct:{p}".into(), false),
        ("FCALL again 1 {p}other acct:{p}".into(), false),
        (eval("return redis.call('zadd', ARGV[1], 1, 'm')", "1 {p}other acct:{p}"), false),
        (eval(through_dots, "1 {p}other acct:{p}"), false),
        (eval(if_missing, "1 {p}other acct:{p}"), false),
        (eval(counted, "1 {p}other acct:{p}places"), true),
        (eval(by_option, "1 {p}places store acct:{p}"), true),
    ] {
        client.ok("DEL acct:{p}");
        node.ok(Command::new("HSET").arg(&record).args(["holder", "2 of a later version"]));
        let before = waits();
        client.send(&call);
        eventually(&format!("{call:?} waits"), || waits() > before);
        node.ok(Command::new("DEL").arg(&record));
        match uses_both_kinds {
            true => assert_says(client.reply().error(), "uses atomic keys and also"),
            false => assert_eq!(client.reply(), 1, "{call:?}"),
        }
    }
}
