//! Nodes that deny commands or have them renamed away, as those of managed services do.

use super::check::check;
use super::*;

const USER: &str = "cluster: {username: proxy, password: secret, hold: 25s}";

fn deny(cluster: &Cluster, rules: &str) {
    cluster.on_every_node(format!("ACL SETUSER proxy reset on >secret ~* &* +@all {rules}"));
}

/// Each of `names` is `OLD` or `OLD=NEW`.
fn cluster_without(names: &str) -> Cluster {
    let rename = |name: &str| {
        let (old, new) = name.split_once('=').unwrap_or((name, ""));
        ["--rename-command", old, new].map(String::from)
    };
    let server_args = names.split(' ').flat_map(rename).collect();
    Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() })
}

const SAMPLE: &str = "FLUSHALL
    MSET a 1 b 2 c 3
    INCR a
    MGET a b c nothing
    EXPIRE b 1000
    PERSIST b
    DEL a b c
    SADD a x y
    SADD b y z
    SINTER a b
    SUNIONSTORE c a b
    SCARD c
    RENAME c d
    COPY d e
    EXISTS a b c d e
    DBSIZE
    UNLINK a b d e
    ZADD a 1 x 2 y
    ZADD b 5 y
    ZUNION 2 a b WITHSCORES
    DEL a b
    RPUSH a 3 1 2
    SORT a STORE b
    LMOVE a c LEFT RIGHT
    BLPOP nothing c 1
    BLPOP c 0.01
    DEL a b
    XADD a 1-1 f v
    XREAD STREAMS b a 0 0
    HSET b f v
    HGETALL b
    EVAL return(redis.call('HLEN',KEYS[1])) 1 b
    WATCH c
    MULTI
    SET c 1
    INCR c
    EXEC
    PUBLISH news hello
    GET
    SELECT 1
    SET a one
    SET b two
    RENAME a c
    MGET a b c
    DBSIZE
    FLUSHDB
    SELECT 0
    DBSIZE";

/// Runs a broad sample of commands through the proxy and on a standalone server.
#[track_caller]
fn assert_serves(cluster: &Cluster, settings: &str) {
    let proxy = Proxy::launcher(cluster).config(settings).workers(2).start();
    let server = Server::start(&[]).unwrap();
    for protocol in [Protocol::Resp2, Protocol::Resp3] {
        let mut client = proxy.client().speaking(protocol);
        let mut oracle = Client::of_server(&server).speaking(protocol);
        for command in SAMPLE.lines() {
            assert_eq!(client.call(command), oracle.call(command), "{command}");
        }
        let (mut cursor, mut keys) = (String::from("0"), Vec::new());
        while keys.is_empty() || cursor != "0" {
            let page = client.ok(format!("SCAN {cursor}"));
            cursor = page.items()[0].text();
            keys.extend(page.items()[1].texts());
        }
        keys.sort();
        assert_eq!(keys, ["a", "b", "c"]);
        client.ok("SELECT 0");
        let mut subscriber = proxy.client();
        subscriber.ok("SUBSCRIBE updates");
        client.ok("PUBLISH updates hello");
        assert_eq!(subscriber.reply().texts(), ["message", "updates", "hello"]);
    }
}

#[test]
fn every_command_that_has_a_substitute_can_be_denied() {
    let cluster = Cluster::start();
    deny(&cluster, "-cluster|myid -cluster|info -cluster|slots -config -info -client -command");
    assert_serves(&cluster, USER);
    let proxy = Proxy::with_config(&cluster, USER);
    cluster.move_slot(slot_of("c"), 0);
    assert_eq!(proxy.client().call("INCR c"), 3);
}

#[test]
fn commands_can_be_renamed_away() {
    let cluster = cluster_without("CONFIG COMMAND CLIENT GETDEL SETNX=secret OBJECT=thing");
    assert_serves(&cluster, "");
    assert_unknown(&cluster, &["GETDEL a", "secret a 1", "thing ENCODING a", "CONFIG GET port"]);
}

/// What each service of docs/managed-services.md denies. Azure refers to the list of Redis Cloud.
#[test]
fn the_restrictions_of_managed_services_leave_the_sample_served() {
    let amazon = "-config -debug -migrate -module -save -bgsave -acl|setuser -cluster|links";
    let serverless = format!(
        "{amazon} -client|caching -client|getredir -client|id -client|info -client|kill \
         -client|list -client|tracking -client|trackinginfo -client|unblock -fcall -fcall_ro \
         -function -keys -lastsave -latency -memory -monitor -move -object -psubscribe \
         -pubsub|numpat -punsubscribe -script|kill -slowlog -swapdb -wait"
    );
    let memorystore = "-acl -client|unblock -config -debug -lastsave -migrate -module -move \
                       -slowlog -swapdb -command +command|info +command|count";
    let redis_cloud = "-asking -readonly -readwrite -cluster +cluster|info +cluster|nodes \
                       +cluster|slots +cluster|keyslot -client|getredir -reset -select -move \
                       -migrate -wait -debug -latency -lastsave -role -memory|stats";
    let cluster = Cluster::start();
    for rules in [amazon, &serverless, memorystore, redis_cloud] {
        deny(&cluster, rules);
        assert_serves(&cluster, USER);
        assert_eq!(check(&cluster, USER).0, 0, "{rules}");
    }
}

#[test]
fn the_commands_that_a_serverless_cache_lacks_can_be_renamed_away() {
    let names = "CONFIG DEBUG MIGRATE CLIENT FCALL FUNCTION KEYS LASTSAVE LATENCY MEMORY MONITOR \
                 MOVE OBJECT PSUBSCRIBE PUNSUBSCRIBE SLOWLOG SWAPDB WAIT";
    assert_serves(&cluster_without(names), "");
}

#[test]
fn both_names_of_a_renamed_command_are_unknown_at_once() {
    let cluster = cluster_without("GETDEL KEYS MEMORY SETNX=secret OBJECT=thing");
    let commands =
        ["GETDEL a", "KEYS *", "MEMORY USAGE a", "SETNX a 1", "secret a 1", "thing HELP"];
    assert_unknown(&cluster, &commands);
    assert_eq!(cluster.client_for("a").call("EXISTS a"), 0);
}

#[track_caller]
fn assert_unknown(cluster: &Cluster, commands: &[&str]) {
    let proxy = Proxy::with_config(cluster, "cluster: {hold: 2s}");
    for command in commands {
        let reply = proxy.client().call(*command);
        assert!(reply.error().starts_with("ERR unknown command"), "{command}: {reply:?}");
    }
    assert_eq!(proxy.metric("slotmux_holds_total", &[]), 0.0);
}

/// The nodes' own list and the built-in one must lead to the same replies, for every command that
/// has keys. The keys are on different masters, so a key that is overlooked shows.
#[test]
fn the_built_in_commands_match_those_of_the_nodes() {
    let cluster = Cluster::start();
    deny(&cluster, "-command");
    let proxies = [Proxy::start(&cluster), Proxy::with_config(&cluster, USER)];
    let mut clients = proxies.each_ref().map(Proxy::client);
    let mut compared = 0;
    for entry in cluster.client(0).ok("COMMAND").items() {
        let (name, arity) = (entry.items()[0].text(), entry.items()[1].integer());
        let is_blocking = entry.items()[2].texts().contains(&"blocking".into());
        if entry.items()[8].items().is_empty() || is_blocking || name.contains("subscribe") {
            continue;
        }
        for args in [["a", "b", "c"], ["2", "a", "b"], ["a", "1", "b"]] {
            let count = (arity.unsigned_abs() as usize - 1).max(if arity < 0 { 3 } else { 0 });
            let command = Command::new(&name).args(args.iter().cycle().take(count));
            let [own, built_in] = clients.each_mut().map(|client| {
                client.pipeline(["UNWATCH", "DEL a b c 1 2", "SELECT 1", "DEL a b c 1 2"]);
                client.call(&command)
            });
            assert_eq!(built_in, own, "{command:?}");
            compared += 1;
        }
    }
    assert!(compared > 400, "{compared}");
}

#[test]
fn a_stranger_is_not_written_to_where_myid_is_denied() {
    let cluster = Cluster::start();
    let stranger = Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() });
    let relay = cluster.put_behind_relay(2);
    [&cluster, &stranger].iter().for_each(|cluster| deny(cluster, "-cluster|myid -info"));
    let proxy = Proxy::with_config(&cluster, &USER.replace("25s", "1s"));
    let mut client = proxy.client();
    client.ok("SET a 1");
    relay.switch_to(stranger.address(0));
    assert!(client.call("GET a").error().contains("answers at its address"));
    assert!(client.call("SET a 3").error().contains("did not run"));
    assert_eq!(stranger.client(0).call("DBSIZE"), 0);
}

#[test]
fn a_write_that_cannot_be_killed_is_waited_for() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    deny(&cluster, "-client|kill");
    let proxy = Proxy::with_config(&cluster, &USER.replace("hold", "timeout: 1500ms, hold"));
    let mut client = proxy.client();
    client.ok("SET a first");
    relay.stall_if(|traffic| traffic.contains("delayed"));
    assert!(client.call("SET a delayed").error().contains("outcome is unknown"));
    client.send("SET a last");
    eventually("the proxy waits or writes", || {
        cluster.calls_on(2, "client|list") > 0 || cluster.client(2).call("GET a") == "last"
    });
    relay.resume();
    assert_eq!(client.reply(), "OK");
    eventually("the delayed write has run", || cluster.calls_on(2, "set") == 3);
    assert_eq!(client.call("GET a"), "last");
}

#[test]
fn a_proxy_that_can_serve_nothing_is_not_ready() {
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() });
    let (node, nowhere) = (cluster.address(0), Port::reserve().unwrap());
    let map = format!("cluster: {{address_map: {{'{node}': '{}'}}}}", nowhere.address());
    let misled = Proxy::launcher(&cluster).config(map).spawn();
    logged(&misled, "no master can be used");
    assert_eq!(misled.http_get("/readyz").status, 503);

    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 200ms, refresh: 50ms}");
    cluster.client(0).ok("CLUSTER DELSLOTS 0");
    eventually("a cluster that stays down is reported", || proxy.http_get("/readyz").status == 503);
    cluster.client(0).ok("CLUSTER ADDSLOTS 0");
    proxy.wait_until_ready();
}

#[test]
fn check_lists_what_each_refused_command_costs_and_runs_none() {
    let cluster = cluster_without("KEYS");
    deny(&cluster, "-cluster|myid -acl");
    cluster.client(1).ok("ACL SETUSER proxy -client|kill");
    let (code, lines) = check(&cluster, USER);
    let refused = lines.iter().map(|line| line.split(": ").nth(1).unwrap());
    let expected = ["CLUSTER MYID", "CLIENT KILL", "ACL DRYRUN", "KEYS"];
    assert!(refused.eq(expected.map(|it| format!("the nodes refuse {it}"))), "{lines:?}");
    assert_eq!(code, 0);
    assert_eq!(["eval", "zadd", "restore"].map(|command| cluster.calls(command)), [0; 3]);

    deny(&cluster, "-multi");
    let (_, lines) = check(&cluster, USER);
    assert!(lines[0].starts_with("warning: the nodes refuse MULTI"), "{lines:?}");
    assert_eq!(cluster.calls("eval"), 0);
}
