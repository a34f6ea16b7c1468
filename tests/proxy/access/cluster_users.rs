//! `clients.auth: cluster`: each client has the rights of its own cluster user, and no more.
//!
//! The proxy runs with the least rights that `docs/security.md` gives.

use crate::support::*;

const SECURITY: &str = include_str!("../../../docs/security.md");

const USERS: [&str; 4] = [
    "ACL SETUSER root on >toor ~* &* +@all",
    "ACL SETUSER reader on >letmein ~public:* &public +@read +@connection +@pubsub +@transaction \
     -keys -client|kill -client|list -sunion",
    "ACL SETUSER writer on >letmein ~public:* +@read +@write +@connection +@scripting -@dangerous",
    "ACL SETUSER hasher on >letmein ~* +@hash",
];

/// The command in the first code block that sets up the user `slotmux`.
fn least_rights() -> String {
    let start = SECURITY.find("ACL SETUSER slotmux").unwrap();
    let lines = SECURITY[start..].split("```").next().unwrap().lines();
    lines.map(|line| line.split('#').next().unwrap()).collect::<Vec<_>>().join(" ")
}

fn start(settings: &str) -> Differential {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    cluster.on_every_node(least_rights());
    USERS.iter().for_each(|user| cluster.on_every_node(*user));
    let login = "cluster: {username: slotmux, password: PASSWORD}\nclients: {auth: cluster}";
    let proxy = Proxy::with_config(&cluster, &format!("{login}\n{settings}"));
    let both = Differential::new(proxy, cluster);
    USERS.iter().for_each(|user| drop(Client::of_server(&both.oracle).ok(*user)));
    both
}

fn log_in(both: &Differential, user: &str) -> Pair {
    let mut pair = both.connect(Protocol::Resp2);
    assert_eq!(pair.check(["AUTH", user, if user == "root" { "toor" } else { "letmein" }]), "OK");
    pair
}

#[track_caller]
fn assert_denied(pair: &mut Pair, commands: &str) {
    for command in commands.lines() {
        for (side, client) in [("proxy", &mut pair.proxied), ("oracle", &mut pair.oracle)] {
            let reply = client.call(command);
            assert!(
                reply.is_error() && reply.error().starts_with("NOPERM"),
                "{side}: {command}: {reply:?}"
            );
        }
    }
}

#[test]
fn the_cluster_checks_credentials() {
    let both = start("");
    let mut pair = both.connect(Protocol::Resp2);
    assert!(pair.proxied.call("GET a").error().starts_with("NOAUTH"));
    pair.check_script(
        "AUTH reader wrong
         AUTH nobody letmein
         AUTH reader letmein
         GET public:a
         AUTH root wrong
         SET public:a 1
         AUTH root toor
         ACL WHOAMI
         SET public:a 1",
    );
    let mut modern = both.proxy.client();
    assert_eq!(modern.call("HELLO 3 AUTH reader letmein").get("proto"), 3);
    assert_eq!(modern.call("GET public:a"), "1");
    assert!(!both.proxy.log().contains("letmein"));
}

#[test]
fn clients_of_one_user_share_node_connections() {
    let both = start("");
    let _clients: Vec<_> = (0..30).map(|_| log_in(&both, "reader")).collect();
    for node in 0..3 {
        assert!(
            both.cluster.client(node).ok("CLIENT LIST").text().matches("user=reader").count() <= 1
        );
    }
}

#[test]
fn a_user_gains_nothing_from_what_the_proxy_does_itself() {
    let both = start("hot_keys: {mode: cache, always: ['*']}");
    let mut root = log_in(&both, "root");
    root.check_script(
        "SET secret 1 \n GET secret \n GET secret \n SADD public:a x \n SADD hidden y",
    );
    root.check(["SCRIPT", "LOAD", "return redis.call('GET', KEYS[1])"]);
    root.check("SUBSCRIBE private");
    let digest = sha1_smol::Sha1::from("return redis.call('GET', KEYS[1])").digest();

    assert_denied(
        &mut log_in(&both, "reader"),
        &format!(
            "GET secret
             MGET public:a secret
             SINTER public:a hidden
             SUNION public:a public:b
             EVALSHA {digest} 1 public:a
             SUBSCRIBE private
             PSUBSCRIBE *
             KEYS *
             FLUSHDB
             FLUSHALL
             INFO
             MONITOR
             SLOWLOG GET
             CLIENT LIST
             CLIENT KILL TYPE normal
             CONFIG GET save"
        ),
    );
    assert_denied(
        &mut log_in(&both, "writer"),
        &format!(
            "MSET public:b 1 secret 2
             DEL public:a secret
             RENAME secret public:b
             COPY secret public:b
             MOVE secret 1
             SUNIONSTORE public:b hidden public:a
             BLPOP public:b secret 1
             EVALSHA {digest} 1 secret"
        ),
    );
    assert_denied(&mut log_in(&both, "hasher"), "PING \n SELECT 1 \n MULTI \n SCAN 0 \n DBSIZE");
    log_in(&both, "root").check_data();
}

#[test]
fn emulation_without_rights_to_its_own_keys_loses_nothing() {
    let both = start("");
    let mut writer = log_in(&both, "writer").proxied;
    writer.pipeline(["RPUSH public:a x", "SADD public:s y"]);
    for command in [
        "RENAME public:a public:b",
        "LMOVE public:a public:b LEFT LEFT",
        "SUNIONSTORE public:b public:s",
    ] {
        assert!(writer.call(command).is_error(), "{command}");
    }
    assert_eq!(writer.call("LRANGE public:a 0 -1").texts(), ["x"]);
    assert_eq!(writer.call("EXISTS public:b"), 0);
}

#[test]
fn rights_are_checked_on_the_database_that_a_key_is_in() {
    let both = start("keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}");
    both.cluster.on_every_node(
        "ACL SETUSER app on >letmein ~__slotmux:{jobs}:* ~__slotmux:across:* ~__slotmux:2:* +@all",
    );
    let mut client = both.proxy.client();
    client.pipeline(["AUTH app letmein", "SET job:1 x"]);
    for command in ["MOVE job:1 1", "COPY job:1 job:2 DB 1"] {
        assert!(client.call(command).error().starts_with("NOPERM"), "{command}");
    }
    assert_eq!(client.call("COPY job:1 other DB 2"), 1);
    let replies = client.pipeline(["MULTI", "SELECT 2", "GET other", "EXEC"]);
    assert_eq!(replies[3].items(), ["OK", "x"]);
    let replies = client.pipeline(["MULTI", "SET a 1", "SELECT 1", "GET other", "EXEC"]);
    assert!(replies[3].error().starts_with("NOPERM"), "{replies:?}");
    assert_eq!(client.call("EXISTS a"), 0);
}

#[test]
fn a_gather_that_may_not_open_its_transaction_changes_nothing() {
    let both = start("");
    both.cluster.on_every_node("ACL SETUSER app on >letmein ~* +@all -multi");
    let mut client = both.proxy.client();
    client.pipeline(["AUTH app letmein", "SADD a x"]);
    assert!(client.call("SUNIONSTORE b a").error().starts_with("NOPERM"));
    assert_eq!(client.call("EXISTS b"), 0);
}

#[test]
fn a_denied_command_aborts_its_transaction() {
    let both = start("");
    let mut reader = log_in(&both, "reader");
    reader.check_script("MULTI \n GET public:a");
    assert_denied(&mut reader, "GET secret");
    assert!(reader.check("EXEC").error().starts_with("EXECABORT"));
}

#[test]
fn a_revoked_user_is_disconnected() {
    let both = start("");
    let [mut subscriber, mut idle, mut other] =
        ["reader", "writer", "root"].map(|it| log_in(&both, it).proxied);
    subscriber.ok("SUBSCRIBE public");
    both.cluster.on_every_node("ACL DELUSER reader");
    both.cluster.on_every_node("ACL SETUSER writer off");
    assert!(subscriber.replies_until_closed().is_empty());
    assert!(idle.replies_until_closed().is_empty());
    assert!(both.proxy.client().call("AUTH writer letmein").error().starts_with("WRONGPASS"));
    other.ok("SET a 1");
}

#[test]
fn the_documented_rights_suffice_for_every_feature() {
    let both = start("");
    let (mut root, mut listener) = (log_in(&both, "root"), log_in(&both, "root"));
    listener.check_script("SUBSCRIBE news \n PSUBSCRIBE __keyevent@0__:lpop \n SSUBSCRIBE local");
    let mut tracker = log_in(&both, "root").proxied.speaking(Protocol::Resp3);
    for command in
        ["CLIENT TRACKING ON", "GET a", "CLIENT TRACKING OFF", "CLIENT TRACKING ON BCAST"]
    {
        tracker.ok(command);
    }
    root.check_script(
        "MSET a 1 b 2 c 3
         NONSENSE
         RENAME a d
         RPUSH queue x y
         BLMOVE queue other LEFT LEFT 1
         BLPOP a queue 1
         BLPOP a e 0.01
         BITOP OR e b c
         SADD members x
         SMOVE members a x
         XADD stream 1-1 field value
         XREAD BLOCK 10 STREAMS stream other-stream $ $
         BZPOPMIN scores other-scores 0.01
         WATCH b
         MULTI
         INCR b
         EXEC
         WAIT 0 10
         PUBLISH news text
         PUBSUB NUMSUB news
         KEYS *
         DBSIZE
         SELECT 1
         SET a 1
         SCAN 0 COUNT 100
         RANDOMKEY
         FLUSHDB
         FLUSHALL",
    );
    listener.check_push();
    root.check(["EVAL", "return redis.call('INCR', KEYS[1])", "1", "a"]);
    root.check(["SCRIPT", "LOAD", "return 1"]);
    root.check([
        "FUNCTION",
        "LOAD",
        "#!lua name=lib\nredis.register_function('one', function() return 1 end)",
    ]);
    root.check_script("SELECT 0 \n FCALL one 1 a");
    root.proxied.ok("INFO");
    for node in 0..3 {
        let denials = both.cluster.client(node).ok("ACL LOG 100");
        let denied: Vec<_> =
            denials.items().iter().map(|entry| entry.get("object").text()).collect();
        assert!(denied.is_empty(), "{denied:?}");
    }
}

#[test]
#[ignore = "needs Valkey 9.1"]
fn rules_about_databases_hold_on_valkey_9() {
    let both = start("");
    for user in ["zero db=0", "two db=0,1", "one db=1"] {
        let command = format!("ACL SETUSER {user} on >letmein ~* &* +@all");
        both.cluster.on_every_node(command.as_str());
        Client::of_server(&both.oracle).ok(command);
    }
    let mut zero = log_in(&both, "zero");
    zero.check_script("SET z 1 \n SELECT 0 \n MULTI \n SELECT 1 \n EXEC \n COPY z y DB 0");
    assert_denied(&mut zero, "COPY z y DB 1 \n MOVE z 1 \n SELECT 1 \n FLUSHALL");
    let mut two = log_in(&both, "two");
    two.check_script("COPY z y DB 1 \n SELECT 1 \n GET y");
    assert_denied(&mut two, "SELECT 2 \n MOVE y 2");

    assert!(two.proxied.call("AUTH zero letmein").error().starts_with("NOPERM"));

    let refusal = log_in(&both, "one").proxied.call("SELECT 1");
    assert!(refusal.error().contains("list that one too in each db= rule"));

    both.cluster.on_every_node("ACL SETUSER two resetdbs db=0");
    assert_eq!(two.proxied.replies_until_closed(), [] as [Value; 0]);
}
