//! A script never takes one shard for its database, nor reaches another database.

use super::*;
use crate::databases::places::*;
use crate::support::*;

const REFUSALS: &str = "slotmux_cross_slot_refusals_total";
const WRITE: &str = "redis.call('set', KEYS[1], 1)";
const PURGE: &str =
    "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('del', key) end";

/// Fills databases 0 and 1.
fn clients(proxy: &Proxy) -> [Client; 2] {
    [0, 1].map(|database| {
        let mut client = client_in(proxy, database);
        client.pipeline((0..30).map(|number| format!("SET page:{number} x")));
        client
    })
}

#[track_caller]
fn assert_refused(reply: Value, script: &str) {
    assert!(reply.is_error() && reply.error().starts_with("ERR slotmux: "), "{script}: {reply:?}");
}

#[track_caller]
fn assert_unchanged(clients: &mut [Client]) {
    clients.iter_mut().for_each(|client| assert_eq!(client.call("KEYS *").items().len(), 30));
}

/// Each line is code, and after `|` its arguments.
const WIDE: &str = r"
    redis.call('keys', 'page:*') |
    redis.call('KEYS', ARGV[1] .. '*') | page:
    redis.call('keys', '{b}*') |
    redis.call('keys', string.format('%s:*', ARGV[1])) | page
    local c = '0' repeat c = redis.call('scan', c, 'match', ARGV[1])[1] until c == '0' | *
    redis.call('scan', 0) |
    redis.pcall('DbSize') |
    local rcall = redis.call rcall('randomkey') |
    local r = redis r['call'] 'flushdb' |
    pcall(redis.call, [[flushall]]) |
    redis.call('FLUSH' .. 'DB') |
    redis.call('\102lushdb') |
    redis.call(ARGV[1]) | flushdb
    local name = ARGV[2]:upper() redis.call(name) | x flushall
    redis.call(unpack(ARGV, 2)) | x SWAPDB 0 1
    redis.call('select', ARGV[1]) | 5
    redis.call('move', KEYS[1], 5) |
    redis.call('copy', KEYS[1], KEYS[1], 'db', 5) |
    redis.call('info', 'keyspace') |
    redis.call('info', 'server', 'keyspace') |
    local on = {} function on.wipe() redis.call('del', KEYS[1]) redis.call('flushdb') end on[ARGV[1]]() | wipe
    if tonumber(ARGV[1]) >= 2 and not ARGV[2] or #KEYS > 1 then redis.call('flushdb') end | 2
    redis.call(ARGV[2] and 'get' or 'dbsize') | x
    local function run(name) redis.call(name) end run('ping') run('dbsize') |
    redis.call('pubsub', 'numsub', 'news') |
    if ARGV[1] == 'wipe' then redis.call('flushdb') end | wipe
    if redis.call('exists', KEYS[1]) == 1 then redis.call('flushdb') end |
    local function wipe() redis.call('flushdb') end wipe() |
    local function run(name) redis.call(name) end run(ARGV[1]) | dbsize
    redis.call('del', '__slot' .. 'mux:1:{a}') |
    redis.call('del', ARGV[1]) | __slotmux:1:{a}";

#[test]
fn a_script_that_would_see_one_shard_is_refused_before_it_writes() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut clients, mut count) = (clients(&proxy), 0.0);
    for client in &mut clients {
        for (code, arguments) in WIDE.lines().filter_map(|line| line.split_once('|')) {
            let rest = format!("1 a {arguments}");
            for shebang in ["", "#!lua\n"] {
                let script = format!("{shebang}{WRITE} {code}");
                assert_refused(client.call(eval(&script, &rest)), &script);
                client.ok(load(&script));
                assert_refused(client.call(evalsha(&script, &rest)), &script);
                count += 1.0;
            }
        }
        assert_refused(client.call(["EVAL_RO", "return redis.call('dbsize')", "0"]), "EVAL_RO");
        let purge = format!("{PURGE} --{count}");
        let transaction =
            ["MULTI".into(), "SET a 1".into(), load(&purge), evalsha(&purge, "0 *"), "EXEC".into()];
        assert!(client.pipeline(transaction)[4].error().starts_with("EXECABORT"));
    }
    assert_unchanged(&mut clients);
    assert_eq!(proxy.metric(REFUSALS, &[("command", "eval")]), count);
}

/// As [`WIDE`], with arguments that do not lead to `WIPE`.
const NOT_REACHED: &str = r"
    if ARGV[1] then WIPE end |
    if ARGV[2] ~= nil then WIPE end | x
    if #ARGV > 1 or #KEYS <= 0 then WIPE end | x
    if tonumber(ARGV[1]) == 1 then WIPE end | 0
    if ARGV[1] == 'a' and redis.call('exists', KEYS[1]) == 1 then WIPE end | b
    if not (ARGV[1] == 'a' or ARGV[1] == 'b') then WIPE end | b
    local is_purge = ARGV[1] == 'purge' if is_purge then WIPE end | get
    local is_debugging = false if is_debugging then WIPE end |
    local function unused() WIPE end |
    local function wipe() WIPE end if ARGV[1] == 'a' then wipe() elseif ARGV[1] == 'b' then wipe() end | c
    local on = {} function on.get() end function on.wipe() WIPE end on[ARGV[1]]() | get
    local function all() WIPE end local on = {get = tostring, wipe = function() all() end} on[ARGV[1]](1) | get";

#[test]
fn a_script_runs_if_its_arguments_keep_it_from_what_is_refused() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for client in &mut clients(&proxy) {
        for (code, arguments) in NOT_REACHED.lines().filter_map(|line| line.split_once('|')) {
            let code = code.replace("WIPE", &format!("{WRITE} redis.call('keys', '*')"));
            let script = format!("{WRITE} {code} return 7");
            assert_eq!(client.call(eval(&script, &format!("1 a {arguments}"))), 7, "{script}");
        }
    }
}

#[test]
fn a_call_whose_commands_are_known_goes_to_the_node_unchanged() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for code in [
        "redis.call(ARGV[1], KEYS[1], 1)",
        "redis.call(redis.call('llen', KEYS[1]) > 0 and 'rpush' or 'lpush', KEYS[1] .. 'x', 1)",
        "local function add(how) redis.call(how, KEYS[1], 1) end add('lpush') add('rpush')",
        "if ARGV[1] == 'list' then redis.call('keys', KEYS[1] .. '*') end",
        "redis.pcall('lpos', KEYS[1], 1) redis.call('llen', KEYS[1] .. 'x')",
    ] {
        let script = format!("{code} return 7");
        assert_eq!(proxy.client().call(eval(&script, "1 {a} rpush")), 7, "{code}");
        assert_eq!(cluster.client_for("a").call(evalsha(&script, "1 {a} rpush")), 7, "{code}");
    }
}

#[test]
fn the_pin_in_the_advice_makes_the_script_work() {
    let cluster = Cluster::start();
    let (proxy, pin) = (Proxy::start(&cluster), r#"{name: page, prefixes: ["page:"]}"#);
    assert!(proxy.client().call(eval(PURGE, "0 page:*")).error().contains(pin));
    eventually("the advice is logged", || proxy.log().contains("put {name: page"));
    let proxy = Proxy::with_config(&cluster, &format!("keyspace: {{pins: [{pin}]}}"));
    let [mut zero, one] = clients(&proxy);
    zero.ok(eval(PURGE, "0 page:*"));
    assert_eq!(zero.call("DBSIZE"), 0);
    assert_unchanged(&mut [one]);
}

#[test]
fn what_only_shows_as_a_script_runs_ends_it_and_cannot_be_caught() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = clients(&proxy);
    let attempts = [
        "redis.pcall(unpack(command))",
        "pcall(redis.call, unpack(command))",
        "pcall(pcall, function() redis.call(unpack(command)) end)",
        "xpcall(function() redis.call(unpack(command)) end, function() end)",
        "coroutine.resume(coroutine.create(redis.call), unpack(command))",
        "local function run(c, k) redis.pcall(c, k) end run('get', 'a') run(unpack(command))",
        "local function run(c, k) redis.pcall(c, k) end run('get', 'a'); ({run})[1](unpack(command))",
        "load(function() redis.call(unpack(command)) end)",
        "loadstring('pcall(redis.call, ...)')(unpack(command))",
        "for _, f in pairs{redis.pcall} do f(unpack(command)) end",
    ];
    let commands = [r#"["flushdb"]"#, r#"["keys","*"]"#, r#"["scan",0]"#, r#"["get","b"]"#];
    for client in &mut clients {
        for attempt in attempts {
            let script = format!("local command = cjson.decode(ARGV[1]) {attempt} return 1");
            for command in commands {
                let reply = client.call(eval(&script, "1 a").arg(command));
                assert!(
                    reply.is_error() && reply.error().contains("slotmux: "),
                    "{script} {reply:?}"
                );
            }
        }
    }
    assert_unchanged(&mut clients);
    assert_eq!(proxy.metric(REFUSALS, &[("command", "eval")]), 80.0);
}

#[test]
fn a_key_of_another_node_gets_advice() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for call in ["call", "pcall"] {
        let script = format!("redis.{call}('get', ARGV[1]) return 1");
        let reply = proxy.client().call(eval(&script, "1 q:{a} q:{b}"));
        assert!(reply.error().contains(r#"{name: q, prefixes: ["q:"]}"#), "{reply:?}");
    }
    assert_eq!(proxy.metric(REFUSALS, &[("command", "eval")]), 2.0);
}

#[test]
fn harmless_scripts_reach_the_node_as_they_are() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for script in [
        "return redis.call('hset', KEYS[1], 'keys', 'flushdb') -- redis.call('keys', '*')",
        "--[[ redis.call('flushall') ]] return redis.pcall('HSCAN', KEYS[1], 0)",
        "local keys, scan = \"redis.call('dbsize')\", select('#', KEYS) return {keys, scan}",
        "for _, key in ipairs(KEYS) do pcall(redis.call, 'hkeys', key) end",
        "local rcall = redis.call return rcall('get', KEYS[1] .. '{a}')",
        "return redis.call('copy', KEYS[1], '{a}db', 'replace')",
    ] {
        proxy.client().ok(eval(script, "1 a flushdb"));
        let exists = Command::new("SCRIPT EXISTS").arg(digest(script));
        assert_eq!(cluster.client_for("a").call(exists).items(), [1], "{script}");
    }
}

#[test]
fn what_one_slot_can_answer_is_answered() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp2);
    for database in [1, 0] {
        pair.check(format!("SELECT {database}"));
        pair.check(format!("MSET {{a}}{database} x x{{a}} x b x"));
        for (script, rest) in [
            ("return redis.call('keys', ARGV[1])", "1 a {a}*"),
            ("return redis.call('keys', ARGV[1])", "0 x{a}*"),
            ("return redis.call('keys', KEYS[1])", "1 b"),
            ("return redis.call('scan', 0, 'MATCH', KEYS[1] .. '?', 'COUNT', 99)[2]", "1 {a}"),
            ("return redis.call(unpack(ARGV))", "1 a HSET a keys flushdb"),
            ("redis.call('select', ARGV[1]) return redis.call('get', KEYS[1])", "1 b DB"),
            ("return redis.call('copy', KEYS[1], '{b}2', 'DB', ARGV[1])", "1 b DB"),
            ("return redis.pcall('cluster', 'getkeysinslot', 15495, 9)", "1 a"),
            ("redis.call('incr', KEYS[1]) if ARGV[1] == 'x' then redis.call('flushdb') end", "1 c"),
            (
                "if #ARGV == 0 then return redis.call('incr', KEYS[1]) end redis.call('flushdb')",
                "1 c",
            ),
            ("if #ARGV == 0 then redis.call('incr', KEYS[1]) else redis.call('dbsize') end", "1 c"),
            ("table.remove(ARGV, 1) return redis.call(ARGV[1], KEYS[1])", "1 c keys get"),
        ] {
            pair.check(eval(script, &rest.replace("DB", &database.to_string())));
        }
        pair.check_data();
    }
}

#[test]
fn a_script_is_checked_wherever_it_was_loaded() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| Proxy::start(&cluster));
    let mut clients = clients(&second);
    first.client().ok(load(PURGE));
    assert_refused(clients[0].call(evalsha(PURGE, "0 *")), PURGE);

    let any = "return redis.call(unpack(ARGV))";
    first.client().ok(eval(any, "0 PING"));
    eventually("the body is shared", || clients[0].call(evalsha(any, "0 PING")) == "PONG");
    assert_refused(clients[0].call(evalsha(any, "0 FLUSHDB")), any);
    assert_unchanged(&mut clients);

    cluster.on_every_node(load(INCREMENT));
    let replies = clients[0].pipeline([evalsha(INCREMENT, "1 a"), "INCR a".into()]);
    assert_eq!(replies, [Value::Integer(1), Value::Integer(2)]);
}

#[test]
#[ignore = "needs Valkey 9"]
fn a_script_that_was_loaded_on_the_nodes_is_checked_on_valkey_9() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = clients(&proxy);
    cluster.on_every_node(load(PURGE));
    assert_refused(clients[0].call(evalsha(PURGE, "0 *")), PURGE);
    assert_unchanged(&mut clients);
}

#[test]
fn a_cluster_of_one_shard_lists_its_keys_and_no_other_databases() {
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() });
    let proxy = Proxy::start(&cluster);
    let [mut zero, one] = clients(&proxy);
    zero.ok(eval(PURGE, "0 *"));
    assert_eq!(zero.call("DBSIZE"), 0);
    assert_unchanged(&mut [one]);
}

#[test]
fn no_text_harms_the_proxy() {
    let doubling = "local a = 'xx' ".to_owned() + &"local a = a .. a ".repeat(100);
    let bodies = [
        format!("return {}1", "(".repeat(100_000)),
        format!("return {}1", "'x' .. ".repeat(100_000)),
        "do ".repeat(100_000),
        format!("if false then {doubling} redis.call('get', a) end"),
        format!("local t = {{}} t.t = t return #t{}", ".t".repeat(20_000)),
        "return '\\".into(),
        "return [==[ é".into(),
        "return é".into(),
    ];
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for (body, is_valid) in
        bodies.iter().zip([false, false, false, true, true, false, false, false])
    {
        for database in [0, 1] {
            let reply = client_in(&proxy, database).call(eval(body, "1 a"));
            assert_eq!(reply.is_error(), !is_valid, "{reply:?}");
        }
    }
}

#[test]
fn a_script_that_is_too_large_to_parse_is_kept_in_its_slot_too() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {memory_limit: 8mb}");
    let (mut clients, padding) = (clients(&proxy), format!("local x {}", "x = 1 ".repeat(5000)));
    for client in &mut clients {
        for code in ["redis.call('flushdb')", "redis.pcall('KEYS', 'page:*')"] {
            assert_refused(client.call(eval(&format!("{padding} {WRITE} {code}"), "1 a")), code);
        }
        for code in [PURGE, "pcall(redis.call, ARGV[2])", "_G['red' .. 'is'].call(ARGV[2])"] {
            let script = format!("{padding} {code}");
            assert_refused(client.call(eval(&script, "1 a page:* flushdb")), code);
        }
        let sum = "local sum = 0 for _, n in pairs({1, 2}) do sum = sum + n end \
                   return {sum, #redis.call('keys', KEYS[1]), select(2, pcall(redis.call, 'get', KEYS[1]))}";
        let reply = client.call(eval(&format!("{padding} {sum}"), "1 page:1"));
        let [sum, found, value] = reply.items() else { panic!("{reply:?}") };
        assert_eq!((sum.integer(), found.integer(), value.bytes()), (3, 1, &b"x"[..]));
    }
    let library = format!(
        "#!lua name=large\n{padding} redis.register_function('wipe', function() redis.call('flushdb') end)"
    );
    clients[0].ok(["FUNCTION", "LOAD", &library]);
    assert_refused(clients[0].call("FCALL wipe 1 a"), "wipe");
    assert_unchanged(&mut clients);
}
