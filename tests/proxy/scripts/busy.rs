//! A script that does not end.

use super::*;
use crate::support::*;

fn start() -> (Proxy, Cluster) {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET busy-reply-threshold 10");
    (Proxy::with_config(&cluster, "cluster: {timeout: 10m}"), cluster)
}

fn wait_until_busy(node: &mut Client) {
    eventually("the node is busy", || node.call("PING").is_error());
}

#[test]
fn script_kill_reaches_a_busy_node() {
    let (proxy, cluster) = start();
    let mut node = cluster.client_for("a");
    let (mut runner, mut other) = (proxy.client(), proxy.client());
    // RESP3 clients have a connection of their own to the node, which the script does not block.
    let mut bystander = proxy.client().speaking(Protocol::Resp3);
    bystander.ok("MSET a 1 b 2");
    runner.send(eval("while true do end", "1 a"));
    wait_until_busy(&mut node);

    assert!(bystander.call("GET a").error().starts_with("BUSY"));
    assert_eq!(other.call("GET b"), "2");
    assert!(other.call("FUNCTION KILL").error().starts_with("BUSY"));
    assert_eq!(other.call("SCRIPT KILL"), "OK");
    assert!(runner.reply().error().contains("Script killed by user"));
    assert_eq!(runner.call("GET a"), "1");
    assert!(other.call("SCRIPT KILL").error().starts_with("NOTBUSY"));
}

#[test]
fn function_stats_and_kill_reach_a_busy_node() {
    let (proxy, cluster) = start();
    let mut node = cluster.client_for("c");
    let (mut runner, mut other) = (proxy.client(), proxy.client());
    let library = "#!lua name=x\nredis.register_function('spin', function() while 1 do end end)";
    runner.ok(["FUNCTION", "LOAD", library]);
    runner.send("FCALL spin 1 c");
    wait_until_busy(&mut node);

    assert_eq!(other.call("FUNCTION STATS").get("running_script").get("name"), "spin");
    assert_eq!(other.call("FUNCTION KILL"), "OK");
    assert!(runner.reply().error().contains("killed by user"));
}

#[test]
fn a_script_that_has_written_cannot_be_killed() {
    let (proxy, cluster) = start();
    let mut node = cluster.client_for("a");
    let mut runner = proxy.client();
    runner.send(eval("redis.call('set', KEYS[1], 1) while true do end", "1 a"));
    wait_until_busy(&mut node);
    assert!(proxy.client().call("SCRIPT KILL").error().starts_with("UNKILLABLE"));
    cluster.server(2).kill();
    assert!(runner.reply().error().contains("outcome is unknown"));
}
