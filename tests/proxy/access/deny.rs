//! `clients.deny`, and the ACL of the proxy's own user where it emulates a command.

use crate::support::*;

#[track_caller]
fn assert_denied(client: &mut Client, commands: &[&str]) {
    for command in commands {
        let reply = client.call(*command);
        assert!(reply.is_error() && reply.error().starts_with("NOPERM"), "{command}: {reply:?}");
        let replies = client.pipeline(["MULTI", "INCR queued", command, "EXEC"]);
        assert!(replies[2].error().starts_with("NOPERM"), "{command}: {replies:?}");
        assert!(replies[3].error().starts_with("EXECABORT"), "{command}: {replies:?}");
    }
    assert!(client.call("GET queued").is_nil());
}

#[test]
fn commands_subcommands_and_categories_are_denied() {
    let cluster = Cluster::start();
    let config = "clients: {deny: [DEL, config get, 'client|list', pubsub, '@hash', '@pubsub', '@dangerous', auth]}";
    let proxy = Proxy::with_config(&cluster, config);
    for db in [0, 1] {
        let mut client = proxy.client();
        client.ok(format!("SELECT {db}"));
        client.ok("MSET a 1 b 2");
        assert_denied(
            &mut client,
            &[
                "del a",
                "DEL a b",
                "CONFIG GET port",
                "CLIENT LIST",
                "PUBSUB NUMPAT",
                "HSET h f v",
                "SUBSCRIBE x",
                "FLUSHALL",
                "KEYS *",
                "INFO",
            ],
        );
        assert_eq!(client.call("MGET a b").texts(), ["1", "2"]);
        assert_eq!(client.call("CLIENT SETNAME me"), "OK");
        assert!(client.call("DEL").error().contains("wrong number of arguments"));
        assert!(client.call("CLIENT NOTHING").error().starts_with("ERR unknown subcommand"));
    }
    assert!(proxy.log().contains("does not reach inside scripts"));
    assert!(proxy.log().contains(r#""auth" names nothing"#));
}

#[test]
fn a_reload_changes_what_is_denied() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {deny: [get]}");
    let mut client = proxy.client();
    assert!(client.call("GET a").is_error());
    std::fs::write(proxy.config_path(), "clients: {deny: [set]}").unwrap();
    proxy.signal(libc::SIGHUP);
    eventually("GET is allowed", || client.call("GET a").is_nil());
    assert_denied(&mut client, &["SET a 1"]);
}

#[test]
fn a_malformed_rule_stops_the_start() {
    for rule in ["+get", "-flushall", "'@'", "a b c", "'flush*'"] {
        let run = Launcher::new().args(["check"]).seed("127.0.0.1:1");
        let run = run.config(format!("clients:\n  deny: [{rule}]")).run();
        assert!(!run.wait_for_exit().success());
        assert!(run.log().contains("a subcommand such as config|set"), "{}", run.log());
    }
}

#[test]
fn emulation_keeps_to_the_rights_of_the_proxys_user() {
    let cluster = Cluster::start();
    let emulated = [
        "FLUSHDB",
        "MOVE a 1",
        "RPOPLPUSH a b",
        "BRPOPLPUSH a b 1",
        "BLMOVE a b LEFT LEFT 1",
        "RENAME a b",
        "BLPOP b a 1",
        "LMPOP 2 b a LEFT",
        "BZPOPMIN c z 1",
    ];
    for other_rules in ["", "-acl"] {
        cluster
            .on_every_node(format!("ACL SETUSER proxy reset on >secret ~* &* +@all {other_rules}"));
        let proxy = Proxy::with_config(&cluster, "cluster: {username: proxy, password: secret}");
        let mut client = proxy.client();
        client.ok("FLUSHDB");
        client.ok("RPUSH b x");
        assert_eq!(client.call("RPOPLPUSH b a"), "x");
        for command in emulated {
            cluster.on_every_node(format!(
                "ACL SETUSER proxy -{}",
                command.split(' ').next().unwrap()
            ));
            assert_denied(&mut client, &[command]);
        }
        assert_eq!(client.call("LRANGE a 0 -1").texts(), ["x"]);
    }
}
