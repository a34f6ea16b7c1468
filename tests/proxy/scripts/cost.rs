//! A script gets no more of the prelude than it needs.

use super::*;
use crate::databases::places::*;
use crate::support::*;

const SETTINGS: &str =
    "keyspace: {pins: [{name: p, prefixes: ['pin:']}, {name: g, groups: ['group:*:']}]}";
/// A database, and the start of keys that share a slot there.
const PLACES: [(u32, &str); 3] = [(1, "{a}"), (0, "pin:"), (0, "group:7:")];

const ONLY_PASS_KEYS: [&str; 9] = [
    "local key = KEYS[1] local n = redis.call('INCR', key)
     if n == 1 then redis.call('PEXPIRE', key, ARGV[1]) end return n",
    "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0",
    "local rcall, keys = redis.call, KEYS for i = 1, #keys do rcall('set', keys[i], i) end",
    "for _, key in ipairs(KEYS) do redis.pcall('append', key, 'x') end return #KEYS",
    "return {redis.call('time') ~= nil, redis.call('mget', unpack(KEYS))}",
    "local key = KEYS[2] local function add(n) return redis.call('incrby', key, n) end return add(2)",
    "return redis.call(ARGV[1] == '1' and 'incr' or 'decr', KEYS[1])",
    "redis.call('rpush', KEYS[1], unpack(ARGV)) return redis.call('rpoplpush', KEYS[1], KEYS[2])",
    "return redis.call('xpending', KEYS[1], 'nobody')",
];

const SEE_NAMES: [&str; 24] = [
    "return KEYS",
    "return KEYS[1]",
    "local key = KEYS[1] return {key}",
    "return #KEYS[1]",
    "return KEYS[1]:len()",
    "return KEYS[1] == ARGV[2]",
    "return redis.call('set', KEYS[1], KEYS[2])",
    "return redis.call('set', unpack(KEYS))",
    "return redis.call('mset', unpack(KEYS))",
    "return redis.call('echo', KEYS[1])",
    "return redis.call('set', KEYS[1] .. ':more', 1)",
    "return redis.call('del', KEYS[1], ARGV[2])",
    "local a, b = unpack(KEYS) return b",
    "local key = KEYS[1] key = ARGV[2] return redis.call('incr', key)",
    "KEYS[1] = ARGV[2] return redis.call('incr', KEYS[1])",
    "for _, key in pairs(KEYS) do return key end",
    "local step, all = ipairs(KEYS) return all[1]",
    "local function same(key) return key end return same(KEYS[1])",
    "return #redis.pcall('xpending', KEYS[1], 'nobody').err",
    "redis.call('rpush', KEYS[1], 1) return redis.call('blpop', KEYS[1], 0)",
    "return _G['KE' .. 'YS'][1]",
    "return redis.call(('SET'):lower(), KEYS[1], KEYS[1])",
    "local arg = KEYS local function add(...) redis.call('incr', arg[1]) end add(ARGV[2])",
    "local self, t = KEYS[2], {} function t:add() redis.call('incr', self) end t.add(ARGV[2])",
];

/// Also compares the replies and the data with a server's.
fn assert_prelude(scripts: &[&str], is_expected: bool) {
    let both = Differential::with_config(SETTINGS);
    for (protocol, (database, start)) in Protocol::BOTH.into_iter().cycle().zip(PLACES) {
        let mut pair = both.connect(protocol);
        pair.check(format!("SELECT {database}"));
        both.cluster.on_every_node("SCRIPT FLUSH");
        for script in scripts {
            let rest = format!("2 {start}1 {start}2 900000 {start}1");
            pair.check_pipeline([eval(script, &rest), evalsha(script, &rest)]);
            let has_own_text = |node| {
                both.cluster.client(node).ok(["SCRIPT", "EXISTS", &digest(script)]).items() == [1]
            };
            assert_eq!(!(0..3).any(has_own_text), is_expected, "{start}: {script}");
            pair.check_script(&format!("TYPE {start}1\nGET {start}1\nGET {start}2\nDBSIZE"));
            pair.check(format!("DEL {start}1 {start}2 {start}1:more"));
        }
    }
}

#[test]
fn a_script_that_only_passes_its_keys_on_is_sent_as_it_is() {
    assert_prelude(&ONLY_PASS_KEYS, false);
}

#[test]
fn a_script_that_could_see_a_stored_name_gets_the_prelude() {
    assert_prelude(&SEE_NAMES, true);
}

#[test]
fn a_node_receives_little_more_than_the_call() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut client, mut node) = (client_in(&proxy, 1), cluster.client_for("a"));
    let mut received = || -> u64 {
        node.ok("INFO stats").field("total_net_input_bytes").unwrap().parse().unwrap()
    };
    let spelled_out = "return redis.call('incr', KEYS[1] .. ':n')";
    for (script, most) in [(INCREMENT, 200), (spelled_out, 5000)] {
        client.ok(eval(script, "1 {a}"));
        let before = received();
        client.pipeline((0..200).map(|_| eval(script, "1 {a}")));
        let each = (received() - before) / 200;
        assert!(each < most, "{each} bytes for {script}");
    }
}

#[test]
fn commands_that_are_spelled_out_are_mapped_like_any_other() {
    compare_in(&WITH_PINNED_JOBS, |pair| {
        for call in [
            "'RPUSH', k .. 1, k, 2, 3",
            "'LMOVE', k .. 1, k .. 2, 'LEFT', 'LEFT'",
            "'Rename', k .. 2, k .. 3",
            "'exists', k .. 1, k .. 2, k .. 3",
            "'exists', k .. 1",
            "'smove', k .. 1, k .. 2, k",
            "'rename', k .. 1",
            "'del', k .. 1, nil",
            "'del'",
            "'echo', k",
            "'ping'",
            "1",
        ] {
            pair.check(eval(&format!("local k = KEYS[1] return redis.call({call})"), "1 job:"));
        }
    });
}
