//! FUNCTION and FCALL.

use crate::databases::places::*;
use crate::support::*;

pub fn library(name: &str, step: u32) -> String {
    format!(
        "#!lua name={name}
         redis.register_function('{name}', function(keys)
             return redis.call('incrby', keys[1], {step})
         end)"
    )
}

fn libraries_on(cluster: &Cluster, node: usize) -> usize {
    cluster.client(node).ok("FUNCTION LIST").items().len()
}

#[test]
fn functions_behave_as_on_one_server() {
    compare(|pair| {
        let calls = "FCALL add 1 a \n FCALL add 1 b \n FCALL add 1 c \n FCALL_RO add 1 a";
        let step = |pair: &mut Pair, command: Command| {
            pair.check(command);
            pair.check_script(calls);
            pair.check_script("FUNCTION LIST WITHCODE \n FUNCTION STATS");
        };
        step(pair, "FUNCTION DELETE add".into());
        step(pair, ["FUNCTION", "LOAD", &library("add", 1)].into());
        step(pair, ["FUNCTION", "LOAD", &library("add", 10)].into());
        let dump = pair.check("FUNCTION DUMP");
        let restore = Command::new("FUNCTION RESTORE").arg(dump.bytes());
        step(pair, ["FUNCTION", "LOAD", "REPLACE", &library("add", 100)].into());
        step(pair, restore.clone());
        step(pair, restore.clone().arg("REPLACE"));
        step(pair, "FUNCTION DELETE add".into());
        step(pair, restore.clone());
        pair.check(["FUNCTION", "LOAD", &library("other", 1)]);
        step(pair, restore.clone().arg("FLUSH"));
        step(pair, restore.arg("NONSENSE"));
        pair.check_script(
            "FUNCTION LOAD nonsense
             FUNCTION RESTORE nonsense
             FUNCTION LIST LIBRARYNAME none*
             FUNCTION FLUSH LATER
             FUNCTION KILL
             FCALL add 2 a
             FCALL other 1 c",
        );
        step(pair, "FUNCTION FLUSH".into());
    });
}

#[test]
fn libraries_reach_a_master_that_joins_later() {
    let mut cluster = Cluster::start();
    Proxy::start(&cluster).client().ok(["FUNCTION", "LOAD", &library("add", 1)]);
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1s}");
    let newcomer = cluster.add_shard();
    eventually("the new master has the library", || libraries_on(&cluster, newcomer) == 1);
    cluster.move_slot(slot_of("a"), newcomer);
    assert_eq!(proxy.client().call("FCALL add 1 a"), 1);
}

#[test]
fn a_master_that_is_used_at_once_gets_the_earlier_libraries() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1h}");
    let mut client = proxy.client();
    client.ok(["FUNCTION", "LOAD", &library("add", 1)]);
    let first = cluster.add_shard();
    cluster.move_slot(slot_of("a"), first);
    assert_eq!(client.call("FCALL add 1 a"), 1);

    let second = cluster.add_shard();
    cluster.move_slot(slot_of("b"), second);
    client.ok(["FUNCTION", "LOAD", &library("other", 1)]);
    assert_eq!(libraries_on(&cluster, second), 2);
}

#[test]
fn a_removal_under_way_is_not_undone() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok(["FUNCTION", "LOAD", &library("add", 1)]);
    cluster.client_for("a").ok("FUNCTION DELETE add");
    assert_eq!(client.call("FCALL add 1 a").error(), "ERR Function not found");
    assert_eq!(libraries_on(&cluster, cluster.owner_of_key("a")), 0);
}

#[test]
fn fcall_is_refused_where_its_keys_have_other_names() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, PINS);
    proxy.client().ok(["FUNCTION", "LOAD", &library("add", 1)]);
    for (database, keys) in [(NUMBERED, "1 a"), (PINNED, "1 a"), (0, "1 job:1"), (0, "0")] {
        let reply = client_in(&proxy, database).call(format!("FCALL add {keys}"));
        assert!(reply.error().starts_with("ERR slotmux does not support 'fcall'"), "{reply:?}");
    }
    assert_eq!(proxy.client().call("FCALL add 1 a"), 1);
}

const TOOLS: &str = "#!lua name=tools
    local helpers = {}
    function helpers.wipe() return redis.call('FLUSHDB') end
    local function list(pattern) return redis.call('keys', pattern) end
    local function list_from(args) return list(args[1] .. '*') end
    local function find(keys, args)
        redis.call('incr', keys[1])
        return list_from(args)
    end
    redis.register_function('wipe', function(keys) redis.call('incr', keys[1]) helpers.wipe() end)
    redis.register_function{function_name = 'find', callback = find}
    redis.register_function('any', function(keys, args) return redis.call(unpack(args)) end)
    redis.register_function('read', function(keys, args) return redis.call('get', args[1]) end)
    redis.register_function('field', function(keys) return redis.call('hset', keys[1], 'keys', 1) end)";

#[test]
fn a_function_that_would_see_one_shard_is_refused() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| Proxy::with_config(&cluster, PINS));
    first.client().ok(["FUNCTION", "LOAD", TOOLS]);
    let mut client = second.client();
    for call in [
        "wipe 1 a",
        "FIND 1 a page:",
        "find 1 a {b}",
        "any 1 a dbsize",
        "any 1 a SCAN 0",
        "read 1 a job:{a}",
        "read 1 a __slotmux:1:{a}",
    ] {
        let reply = client.call(format!("FCALL {call}"));
        assert!(reply.error().starts_with("ERR slotmux: "), "{call}: {reply:?}");
    }
    assert_eq!(client.call("DBSIZE"), 0);
    assert_eq!(second.metric("slotmux_cross_slot_refusals_total", &[("command", "fcall")]), 7.0);
    assert_eq!(client.call("FCALL find 1 {a}1 {a}").texts(), ["{a}1"]);
    assert_eq!(client.call("FCALL any 1 a GET {a}1"), "1");
    assert_eq!(client.call("FCALL read 1 a {a}1"), "1");
    assert_eq!(client.call("FCALL field 1 b"), 1);

    let replaced = TOOLS.replace("redis.call('get', args[1])", "redis.call('dbsize')");
    first.client().ok(["FUNCTION", "LOAD", "REPLACE", &replaced]);
    assert!(first.client().call("FCALL read 1 a {a}1").is_error());
    eventually("the other proxy has read it", || client.call("FCALL read 1 a {a}1").is_error());
}
