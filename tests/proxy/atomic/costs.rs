//! The requests that each kind of command takes. It takes no more round trips than that.

use super::*;

/// The scripts that the nodes run for the commands, once they have them.
fn scripts_for(cluster: &Cluster, client: &mut Client, commands: &[Command]) -> u64 {
    let count = || cluster.calls("evalsha") + cluster.calls("eval");
    let run = |_| {
        let before = count();
        assert!(!client.pipeline(commands).iter().any(Value::is_error));
        count() - before
    };
    // The proxy also stores a new script for the others, by a script, in the background.
    (0..5).map(run).min().unwrap()
}

#[test]
fn transactions_take_four_requests_and_scripts_five() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    let undeclared = "redis.call('incr', KEYS[1]) redis.call('del', 'a')";
    for (commands, expected) in [
        (vec!["SET a 1".into()], 1),
        (vec![eval(TRANSFER, "2 {a}1 {a}2 1")], 1),
        (["MULTI", "INCR a", "INCR b", "EXEC"].map(Command::new).into(), 4),
        (vec!["MSET a 1 b 2".into()], 4),
        (vec!["RPUSH c 1".into(), "LMOVE c d LEFT LEFT".into()], 1 + 4),
        (vec![eval(TRANSFER, "2 a b 1")], 5),
        (vec![eval(undeclared, "1 b")], 5),
    ] {
        assert_eq!(scripts_for(&cluster, &mut client, &commands), expected, "{commands:?}");
    }
}

#[test]
fn a_pipeline_on_one_slot_is_one_request() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok("GET a");
    let before = cluster.calls_on(2, "exec");
    let replies = client.pipeline(["INCR a", "GET a"].repeat(20));
    assert_eq!(replies[39], "20");
    assert!((1..=3).contains(&(cluster.calls_on(2, "exec") - before)));
}

#[test]
fn other_keys_are_not_guarded() {
    let cluster = Cluster::start();
    let settings =
        "keyspace: {atomic: [{prefixes: [a]}, {database: 2}], pins: [{name: p, prefixes: [ap]}]}";
    let proxy = Proxy::with_config(&cluster, settings);
    let mut client = proxy.client();
    let plain =
        ["SET b 1", "MSET b 1 c 2 ap 3", "SELECT 1", "SET a 1", "SELECT 0"].map(Command::new);
    assert_eq!(scripts_for(&cluster, &mut client, &plain), 0);
    let covered = ["SET a 1", "SELECT 2", "SET b 1", "SELECT 0"].map(Command::new);
    assert_eq!(scripts_for(&cluster, &mut client, &covered), 2);
    assert_eq!(cluster.client_for("a").call("GET a"), "1");
}
