//! Nothing that one client sends disturbs the node connections that it shares with others.

use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn a_name_with_a_zero_byte_is_not_taken_for_the_command_before_it() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1s}");
    // A node finds such a name when it lands in the same bucket as the command's.
    let names = (0..1000).map(|number| format!("quit\0{number}"));
    for reply in proxy.client().pipeline(names.map(|name| vec![name])) {
        assert!(reply.error().starts_with("ERR unknown command 'quit"), "{reply:?}");
    }
    let reply = proxy.client().try_call(["post\0"]);
    assert!(reply.ok().is_none_or(|reply| reply.error().starts_with("ERR unknown command")));
}

#[test]
fn a_name_that_outgrows_the_nodes_limit_is_refused() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET proto-max-bulk-len 1mb");
    let proxy = Proxy::start(&cluster);
    let (mut client, longest) = (proxy.client(), "k".repeat(MIB));
    client.ok(Command::new("SET").arg(&longest).arg(&longest));
    client.ok("SELECT 1");
    client.ok(Command::new("SET a").arg(&longest));
    for start in ["GET", "MGET a", "SUNION a", "KEYS", "SCAN 0 MATCH"] {
        let reply = client.call(Command::new(start).arg(&longest));
        assert!(reply.error().contains("proto-max-bulk-len"), "{start}");
    }
    let reply = client.call(Command::new("EVAL").arg(" ".repeat(MIB)).arg("0"));
    assert!(reply.error().contains("proto-max-bulk-len"));
}

#[test]
fn a_read_that_blocks_by_an_odd_spelling_waits_on_a_connection_of_its_own() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut waiter = proxy.client();
    waiter.send(["XREAD", "block\0", "0", "STREAMS", "a", "0"]);
    proxy.wait_for_metric("slotmux_blocked_clients", &[], 1);
    proxy.client().ok("XADD a 1-1 field value");
    assert_eq!(waiter.reply().items().len(), 1);
}

#[test]
fn a_transaction_that_outgrows_the_nodes_limit_is_refused() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET client-query-buffer-limit 1mb");
    let proxy = Proxy::start(&cluster);
    let (mut client, append) = (proxy.client(), Command::new("APPEND a").arg("v".repeat(MIB / 2)));
    client.ok("MULTI");
    client.ok(&append);
    assert!(client.call(&append).error().contains("client-query-buffer-limit"));
    assert!(client.call("EXEC").error().starts_with("EXECABORT"));
    assert_eq!(client.call("EXISTS a"), 0);
}

#[test]
fn asking_about_an_unknown_command_leaves_no_transaction_open() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -discard -exec");
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert!(client.call("NONSENSE").error().starts_with("ERR unknown command"));
    assert_eq!(client.pipeline(["INCR a", "INCR b", "INCR c"]), [1, 1, 1]);
    cluster.on_every_node("ACL SETUSER default +@all");
}
