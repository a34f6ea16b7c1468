//! Nodes that lack or deny commands.

use super::{assert_nothing_is_left, blocked};
use crate::support::*;

#[test]
fn gathers_and_moves_work_and_stay_bounded_without_memory_and_watch() {
    let server_args = ["MEMORY", "WATCH"].map(|name| ["--rename-command", name, "gone-"]);
    let server_args =
        server_args.map(|[flag, name, new]| [flag.into(), name.into(), format!("{new}{name}")]);
    let cluster =
        Cluster::with_plan(ClusterPlan { server_args: server_args.concat(), ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "keyspace: {gather_limit: 10kb}");
    let mut client = proxy.client();
    client.pipeline(["SADD a 1 2", "SADD b 2 3", "SET c text"]);
    assert_eq!(client.call("SINTER a b nothing").texts(), [""; 0]);
    assert_eq!(client.call("SINTER a b").texts(), ["2"]);
    assert_eq!(client.pipeline(["SUNIONSTORE d a b", "COPY d e"]), [3, 1]);
    assert_eq!(client.call("RENAME c b"), "OK");
    assert_eq!(client.call("GET b"), "text");

    for fill in ["SADD", "RPUSH", "HSET", "ZADD"] {
        let words = (1_000_000..1_010_000).map(|number| number.to_string());
        client.ok("DEL a");
        client.ok(Command::from([fill, "a"]).args(words));
        let dumps = cluster.calls("dump");
        for command in ["RENAME a f", "COPY a f"] {
            assert!(client.call(command).error().contains("gather_limit"), "{fill}: {command}");
        }
        assert_eq!(cluster.calls("dump"), dumps, "{fill}");
    }
    assert_nothing_is_left(&cluster);
}

#[test]
fn the_last_id_is_found_without_xinfo_or_the_read_fails() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -xinfo -client|tracking");
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok("XADD a 1-1 f old");
    let mut reader = blocked(&proxy, 1, "XREAD BLOCK 5000 STREAMS a b $ $");
    client.ok("XADD a 2-1 f new");
    assert_eq!(reader.reply(), client.call("XREAD STREAMS a 1-1"));

    cluster.on_every_node("ACL SETUSER default -xrevrange");
    assert!(client.call("XREAD BLOCK 1 STREAMS a b $ $").error().contains("XINFO"));
    assert!(client.call("XREAD BLOCK 1 STREAMS a $").is_nil());
}
