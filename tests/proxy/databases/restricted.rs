//! Commands on a whole database, on nodes that are full or deny commands.

use super::counting::{databases, fill};
use super::moving::assert_size;
use super::places::*;
use crate::support::*;

#[test]
fn full_nodes_can_be_counted_and_emptied() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxy = Proxy::start(&cluster);
    let mut client = client_in(&proxy, 1);
    fill(&mut client, "key:", 9000);
    cluster.on_every_node("CONFIG SET maxmemory 1");
    assert_size(&mut client, 1, 9000);
    assert_eq!(client.ok("INFO memory").field("maxmemory").as_deref(), Some("3"));
    client.ok("FLUSHDB");
    assert_size(&mut client, 1, 0);
}

#[test]
fn counting_and_flushing_need_only_one_way_to_find_keys() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    cluster.on_every_node("ACL SETUSER default -keys -memory -config -randomkey -multi");
    cluster.on_every_node("ACL SETUSER default -cluster|countkeysinslot");
    let proxy = Proxy::start(&cluster);
    let mut client = client_in(&proxy, 1);
    proxy.client().ok("SET a 1");
    for rules in ["-cluster|getkeysinslot", "+cluster|getkeysinslot -scan"] {
        cluster.on_every_node(format!("ACL SETUSER default {rules}"));
        fill(&mut client, "key:", 100);
        assert_eq!(client.call("DBSIZE"), 100);
        let expected = ["db0:keys=1,expires=0", "db1:keys=100,expires=0"];
        assert_eq!(databases(&client.ok("INFO")), expected);
        client.ok("FLUSHDB");
        assert_eq!(databases(&client.ok("INFO keyspace")), expected[..1]);
    }
    cluster.on_every_node("ACL SETUSER default -dbsize");
    assert_eq!(databases(&client.ok("INFO")), ["db0:keys=1,expires=0"]);
    for command in ["KEYS *", "RANDOMKEY", "SCAN 0", "DBSIZE"] {
        assert!(client.call(command).error().starts_with("NOPERM"), "{command}");
    }
}

fn with_replicas() -> (Cluster, Proxy) {
    let plan = ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() };
    let cluster = Cluster::with_plan(plan);
    let proxy = Proxy::with_config(&cluster, "clients: {allow_admin: true}");
    (cluster, proxy)
}

#[test]
fn a_setting_for_every_node_is_never_quietly_half_applied() {
    let (cluster, proxy) = with_replicas();
    let mut client = proxy.client();
    let samples = || {
        let on = |node| cluster.client(node).ok("CONFIG GET maxmemory-samples").texts().remove(1);
        Vec::from_iter(cluster.running_nodes().into_iter().map(on))
    };
    for node in [1, 4] {
        cluster.client(node).ok("ACL SETUSER default -config|set");
        assert!(client.call("CONFIG SET maxmemory-samples 9").error().starts_with("NOPERM"));
        assert_eq!(samples(), ["5"; 6]);
        cluster.client(node).ok("ACL SETUSER default +config|set");
    }
    let replica = cluster.address(4).to_string();
    cluster.server(4).kill();
    for command in ["CONFIG SET maxmemory-samples 9", "ACL DELUSER nobody"] {
        assert!(client.call(command).error().contains(&replica), "{command}");
    }
    assert_eq!(samples(), ["9"; 5]);
}
