//! Scripts in numbered databases and pins see and use the client's own names.

use super::*;
use crate::databases::places::*;
use crate::support::*;

/// Calls the command in its arguments.
const CALL: &str = "return redis.call(unpack(ARGV))";

#[test]
fn a_script_sees_its_own_keys_and_arguments() {
    compare_in(&EVERYWHERE, |pair| {
        let script = "return {#KEYS, KEYS, #ARGV, ARGV, cjson.encode(ARGV), _G.KEYS[1], ...}";
        for rest in ["0", "0 x", "1 job:1", "2 {a}1 {a}1 x y", "1 {c}:1:{0ays} 5"] {
            pair.check(eval(script, rest));
        }
        pair.check(["EVAL", script, "1", "", ""]);
        pair.check(["EVAL", script, "1", "job:\0\r\n}:0:", "__slotmux:"]);
    });
}

#[test]
fn names_built_in_a_pin_reach_the_right_keys() {
    compare_in(&WITH_PINNED_JOBS, |pair| {
        let script = "
            local rcall = redis.call
            local id = rcall('INCR', KEYS[1])
            rcall('HSET', ARGV[1] .. id, 'parent', KEYS[2])
            rcall('RPUSH', rcall('HGET', 'job:' .. id, 'parent'), ARGV[1] .. id)
            return redis.pcall('LRANGE', KEYS[2], 0, -1)";
        pair.check(eval(script, "2 job:id job:wait job:"));
        pair.check(evalsha(script, "2 job:id job:wait job:"));
        pair.check(eval(
            "return redis.call('del', unpack(redis.call('keys', ARGV[1])))",
            "0 job:?",
        ));
    });
}

#[test]
fn a_pinned_prefix_can_hold_any_text() {
    compare_in(&[PARTLY_PINNED], |pair| {
        pair.check(["EVAL", CALL, "1", "job:1", "SET", "it's \"odd\\]]\n1", "x"]);
    });
}

#[test]
fn names_built_within_a_hash_tag_reach_the_right_keys() {
    compare_in(&EVERYWHERE, |pair| {
        for (key, built) in [("c", "{c}:1"), ("x{c}", "c"), ("{{}}1", "{"), ("{a{}b}", "y{a{}")] {
            pair.check(eval(CALL, &format!("1 {key} SET {built} 1")));
        }
        pair.check(eval("return redis.call('set', 12345678901234567, 1)", "1 {12345678901234568}"));
        pair.check(eval(CALL, "1 c KEYS {c}*"));
    });
}

/// `~` stands for a prefix that keeps the keys in one slot.
const COMMANDS: &str = "
    MSET ~a 1 ~b 2 ~c ~a
    mget ~a ~none ~c
    Exists ~a ~b ~none
    RENAME ~c ~d
    COPY ~d ~db REPLACE
    BITOP OR ~bits ~a ~b
    OBJECT ENCODING ~a
    OBJECT HELP
    RPUSH ~list 3 1 2 5 4 7 6
    SORT ~list LIMIT 0 2 BY nosort STORE ~sorted
    LMOVE ~list ~other LEFT RIGHT
    BLPOP ~none ~list 0
    LMPOP 2 ~none ~list LEFT COUNT 2
    LMPOP 1 ~none LEFT
    LMPOP 9 ~list LEFT
    LMPOP many ~list LEFT
    ZADD ~z 1 x 2 y 3 z
    ZUNIONSTORE ~union 2 ~z ~z WEIGHTS 1 2
    ZDIFF 2 ~z ~none
    BZPOPMIN ~z 0
    ZMPOP 1 ~z MAX
    GEOADD ~geo 13 38 here
    GEORADIUS ~geo 13 38 10 km STORE ~near
    GEORADIUS ~geo 13 38 10 km
    XADD ~s 1-1 f v
    XREAD COUNT 1 STREAMS ~none ~s 0 0
    XREAD STREAMS ~s 9
    XREAD STREAMS ~s ~none 0
    XGROUP CREATE ~s streams 0
    XREADGROUP GROUP streams streams NOACK STREAMS ~s >
    XREADGROUP GROUP nobody me STREAMS ~s >
    XINFO GROUPS ~s
    KEYS ~so*
    SCAN 0 MATCH ~un* COUNT 10000
    PUBLISH channel ~a
    ECHO ~a
    PING
    GET
    GET ~a ~b
    LPUSH ~a x
    NONSENSE ~a
    SUBSCRIBE channel
    DEL ~a ~b";

#[test]
fn keys_are_found_and_mapped_back_in_any_command() {
    let prefixes = [(PARTLY_PINNED, "job:"), (NUMBERED, "{c}"), (PINNED, "k"), (0, "{c}")];
    let both = Differential::with_config(PINS);
    for (database, prefix) in prefixes {
        for script in [CALL, "redis.setresp(3) return {redis.pcall(unpack(ARGV))}"] {
            let mut pair = both.connect(Protocol::Resp3);
            pair.check(format!("SELECT {database}"));
            for command in COMMANDS.replace('~', prefix).lines().skip(1) {
                pair.check(eval(script, &format!("1 {prefix}home {command}")));
            }
            pair.check_data();
            pair.check("FLUSHALL");
        }
    }
}

#[test]
fn a_script_in_a_wholly_pinned_database_sees_all_of_it() {
    let both = Differential::with_config(PINS);
    let mut pair = both.connect(Protocol::Resp2);
    pair.check_script("MSET {whole}1 x a x \n SELECT 2 \n SET a 1");
    for command in ["KEYS *", "SCAN 0 COUNT 1000", "SCAN 0 TYPE string MATCH [ab]", "GET a"] {
        pair.check(eval(CALL, &format!("0 {command}")));
    }
}

#[test]
fn errors_name_the_scripts_own_line_and_digest() {
    compare_in(&[NUMBERED, PINNED], |pair| {
        pair.check("RPUSH a x");
        for shebang in ["", "#!lua\n"] {
            for body in [
                "redis.call('get', KEYS[1])",
                "return redis.call('get', KEYS[1])",
                "local rcall = redis.call\nlocal function f()\nrcall('get', 'a')\nend\nf()",
                "local rcall = redis.call\nreturn rcall('get', KEYS[1])",
                "return redis.pcall('get', KEYS[1])",
                "return {pcall(redis.call, 'get', KEYS[1])}",
                "redis.call('xpending', KEYS[1] .. '{a}', 'nobody')",
                "redis.call('get', {})",
                "redis.call('get', nil)",
                "redis.call()",
                "error('mine')",
                "error({err = 'MINE too'})",
                "return redis.error_reply('MINE')",
                "return undefined",
                "undefined = 1",
                "if true then",
                "end",
            ] {
                let script = format!("{shebang}-- one\n\n{body}\n");
                pair.check(eval(&script, "1 a"));
                pair.check(evalsha(&script, "1 a"));
            }
        }
    });
}

#[test]
fn shebangs_and_odd_bodies() {
    compare_in(&[NUMBERED, PINNED], |pair| {
        for script in [
            "#!lua\nreturn redis.call('incr', KEYS[1])",
            "#!lua flags=no-writes\nreturn redis.call('incr', KEYS[1])",
            "#!lua flags=no-writes\nreturn redis.call('get', KEYS[1])",
            "#!lua flags=nonsense\nreturn 1",
            "#!other\nreturn 1",
            "#!lua",
            "#!lua\n",
            "",
            ";",
            "(function() redis.call('incr', KEYS[1]) end)()",
            "return 'return redis.call(1)' -- return redis.call(",
            "return redis.call('get', 'none{a}') == false",
            "return {redis.sha1hex('x'), redis.LOG_WARNING, redis.status_reply('FINE')}",
            "return redis.acl_check_cmd('get', KEYS[1])",
            "return _G.redis.call('incr', KEYS[1])",
            "return loadstring('return redis.call(...)')('incr', KEYS[1])",
            "return {select(2, loadstring('x x'))}",
        ] {
            pair.check(eval(script, "1 a"));
        }
    });
}

#[test]
fn a_script_without_keys_runs_in_the_pin_that_it_uses() {
    let pins =
        "keyspace: {pins: [{name: one, prefixes: ['one:']}, {name: two, prefixes: ['two:']}]}";
    Differential::with_config(pins).compare(|pair| {
        for name in ["one", "two"] {
            pair.check(eval(&format!("return redis.call('incr', '{name}:' .. #ARGV)"), "0 one:x"));
            pair.check(eval("return redis.call('incr', ARGV[1] .. ':x')", &format!("0 {name}")));
            let by_table = format!("for _, k in ipairs{{'{name}:y'}} do redis.call('incr', k) end");
            pair.check(eval(&by_table, "0"));
        }
    });
}

#[test]
fn a_key_that_is_sure_to_be_out_of_reach_stops_a_script_before_it_writes() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    let script = "redis.call('incr', KEYS[1]) return redis.pcall('get', ARGV[1] .. 1)";
    for (database, rest) in [(PARTLY_PINNED, "1 a job:"), (NUMBERED, "1 a other:")] {
        let mut client = client_in(&proxy, database);
        let reply = client.call(eval(script, rest));
        assert!(reply.error().contains("put {name: "), "{reply:?}");
        assert_eq!(client.call("EXISTS a"), 0);
    }
}

#[test]
fn what_cannot_be_mapped_is_refused_and_changes_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    let outside = [
        (NUMBERED, "1 a SET other 1"),
        (NUMBERED, "0 SET a 1"),
        (NUMBERED, "1 a MSET a 1 other 2"),
        (NUMBERED, "1 a KEYS a*"),
        (NUMBERED, "1 a SCAN 0"),
        (NUMBERED, "1 a SORT a BY a*"),
        (PARTLY_PINNED, "1 job:1 SET a 1"),
        (PARTLY_PINNED, "1 a SET job:{a} 1"),
        (PARTLY_PINNED, "1 job:1 KEYS jo*"),
    ];
    for (database, rest) in outside {
        let reply = client_in(&proxy, database).call(eval(CALL, rest));
        assert!(reply.error().contains("outside the slot of its KEYS"), "{rest}: {reply:?}");
        assert!(reply.error().contains("keyspace.pins"));
    }
    let mut client = client_in(&proxy, PINNED);
    client.ok("SET a 1");
    let wide = "FLUSHDB,FLUSHALL,DBSIZE,RANDOMKEY,SELECT 0,SWAPDB 0 1,MOVE a 1,COPY a b DB 0";
    for command in wide.split(',') {
        let reply = client.call(eval(CALL, &format!("0 {command}")));
        assert!(reply.error().starts_with("ERR slotmux: a script cannot call"), "{reply:?}");
    }
    for database in EVERYWHERE {
        let expected = i64::from(database == PINNED);
        assert_eq!(client_in(&proxy, database).call("DBSIZE"), expected);
    }
    let reply = proxy.client().call(eval(CALL, "2 job:1 a PING"));
    assert!(reply.error().starts_with("CROSSSLOT"), "{reply:?}");
}
