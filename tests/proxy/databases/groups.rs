//! Within a group everything is as in a pin, and different groups spread over the cluster.

use super::places::client_in;
use crate::support::*;

const GROUPS: &str = r#"
keyspace:
  cross_slot: refuse
  pins:
    - {name: bull, groups: ["bull:*:", "lock:*", "wake:*::"]}
    - {name: other, database: 1, groups: ["bull:*:", "lock:*", "wake:*::"], prefixes: ["job:"]}
"#;

fn compare_in_groups(scenario: impl Fn(&mut Pair)) {
    let both = Differential::with_config(GROUPS);
    for database in [0, 1] {
        both.compare(|pair| {
            pair.check(format!("SELECT {database}"));
            scenario(pair);
            pair.check_data();
        });
    }
}

#[test]
fn nothing_in_a_group_needs_emulation() {
    compare_in_groups(|pair| {
        pair.check_script(
            "MSETNX bull:mail 0 bull:mail:1 1 bull:mail:{c} 3 lock:mail 4 wake:mail::x 5
             MSETNX bull:{x}a:1 1 bull:{x}b:1 2 lock:a:{x} 3
             WATCH bull:mail:1 lock:mail
             MULTI
             RENAME bull:mail:1 bull:mail:2
             RPUSH bull:mail:in x y z
             EXEC
             BLMOVE bull:mail:in bull:mail:out LEFT RIGHT 0
             BLPOP bull:mail:none bull:mail:in 0
             XADD bull:mail:events 1-1 a b
             XREAD BLOCK 1 STREAMS bull:mail:events 0
             XREADGROUP GROUP none c STREAMS bull:mail:events >
             SET bull:sms:1 x
             KEYS bull:s*
             KEYS b*s:1
             KEYS lock:m*
             DBSIZE",
        );
    });
}

#[test]
fn a_script_reaches_the_keys_of_its_group_only() {
    let builds = "local id = redis.call('incr', KEYS[1]) \
        redis.call('mset', ARGV[1] .. id, 'job', 'lock:' .. ARGV[2], 1, 'wake:' .. ARGV[2] .. '::1', 2) \
        local keys = redis.call('keys', ARGV[1] .. '*') table.sort(keys) return keys";
    let keyless = "return redis.call('incr', table.concat({ARGV[1], 'n'}))";
    compare_in_groups(|pair| {
        for name in ["mail", "sms", "a{tag}b"] {
            let start = format!("bull:{name}:");
            pair.check(["EVAL", builds, "1", &format!("{start}id"), &start, name]);
            pair.check(["EVAL", keyless, "0", &start]);
        }
    });
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, GROUPS);
    for (script, name) in [("get", "bull:sms:1"), ("keys", "bull:mail*"), ("keys", "wake:mail:*")] {
        let script = format!("return redis.call('{script}', string.format('%s', ARGV[1]))");
        let reply = proxy.client().call(["EVAL", &script, "1", "bull:mail:1", name]);
        assert!(reply.error().contains("outside the slot"), "{reply:?}");
    }
}

#[test]
fn groups_spread_and_a_scan_shows_each_key_once() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, GROUPS);
    let mut keys = Vec::from_iter((0..90).map(|it| format!("bull:queue{}:{}", it % 30, it / 30)));
    keys.sort();
    // Names from before the groups.
    cluster.client_for(&keys[0]).ok(["SET", &keys[0], "hidden"]);
    let before = Proxy::start(&cluster);
    client_in(&before, 1).ok(["SET", &keys[0], "hidden"]);
    for database in [0, 1] {
        let mut client = client_in(&proxy, database);
        client.pipeline(keys.iter().map(|key| format!("SET {key} x")));
        for pattern in ["*", "bull:*", "b*"] {
            let (mut cursor, mut found) = ("0".to_owned(), Vec::new());
            while {
                let page = client.ok(["SCAN", &cursor, "MATCH", pattern]);
                found.extend(page.items()[1].texts());
                cursor = page.items()[0].text();
                cursor != "0"
            } {}
            found.sort();
            assert_eq!(found, keys);
        }
        assert_eq!(client.call("DBSIZE"), 90);
        assert_eq!(client.call("FLUSHDB"), "OK");
        assert_eq!(client.call("KEYS *").items().len(), 0);
    }
    proxy.client().pipeline(keys.iter().map(|key| format!("SET {key} x")));
    assert!((0..3).all(|node| cluster.client(node).ok("KEYS __slotmux:0:*").items().len() >= 9));
}

#[test]
fn events_and_invalidations_carry_the_clients_names() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).config(GROUPS).workers(2).start();
    proxy.client().ok("CONFIG SET notify-keyspace-events KEA");
    for database in [0, 1] {
        let resp3 = || client_in(&proxy, database).speaking(Protocol::Resp3);
        let (mut listener, mut reader, mut broadcast) = (resp3(), resp3(), resp3());
        listener.send(format!("PSUBSCRIBE __keyspace@{database}__:bull:*"));
        listener.push();
        reader.pipeline(["CLIENT TRACKING ON", "GET bull:mail:1"]);
        broadcast.ok("CLIENT TRACKING ON BCAST PREFIX bull:mail:");
        client_in(&proxy, database).ok("SET bull:mail:1 x");
        assert_eq!(
            listener.push().texts()[2..],
            [format!("__keyspace@{database}__:bull:mail:1"), "set".into()]
        );
        for client in [&mut reader, &mut broadcast] {
            assert_eq!(client.push().items()[1].texts(), ["bull:mail:1"]);
        }
    }
}

#[test]
fn check_import_and_remap_know_groups() {
    let (cluster, server) = (Cluster::start(), Server::start(&[]).unwrap());
    let run = |settings: &str, args: &[&str]| {
        let run = Launcher::new().args(args).seed(cluster.address(0)).config(settings).run();
        (run.wait_for_exit().code().unwrap(), run.output())
    };
    let fill = ["MSET bull:a:1 1 bull:b:1 2 lock:a 3", "SELECT 1", "MSET bull:a:1 4 job:1 5"];
    Client::of_server(&server).pipeline(fill);
    assert_eq!(run(GROUPS, &["import", &server.address().to_string(), "--apply"]).0, 0);
    let pinned = "keyspace: {pins: [{name: bull, prefixes: ['bull:']}]}";
    for settings in [pinned, GROUPS, "keyspace: {pins: [{name: all, groups: ['*:']}]}", "", GROUPS]
    {
        let (code, output) = run(settings, &["check"]);
        assert!(code == 1 && output.contains("keyspace.pins hides"), "{output}");
        assert_eq!(run(settings, &["remap", "--apply", "--force"]).0, 0);
        let proxy = Proxy::with_config(&cluster, settings);
        assert_eq!(proxy.client().ok("MGET bull:a:1 bull:b:1 lock:a").texts(), ["1", "2", "3"]);
        assert_eq!(client_in(&proxy, 1).ok("MGET bull:a:1 job:1").texts(), ["4", "5"]);
    }
}
