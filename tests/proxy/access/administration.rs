//! `clients.allow_admin`.

use crate::support::*;

fn with_replicas() -> Cluster {
    Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() })
}

fn setting_on_each_node(cluster: &Cluster, name: &str) -> Vec<String> {
    let value_on = |node| cluster.client(node).ok(["CONFIG", "GET", name]).get(name).text();
    cluster.running_nodes().into_iter().map(value_on).collect()
}

#[test]
fn by_default_only_keyspace_events_can_be_configured() {
    let cluster = with_replicas();
    cluster.on_every_node("CONFIG SET masterauth hidden");
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for command in [
        "CONFIG SET maxmemory 1",
        "CONFIG SET notify-keyspace-events KA maxmemory 1",
        "CONFIG REWRITE",
        "ACL SETUSER default off",
        "ACL LIST",
        "BGSAVE",
        "MODULE UNLOAD x",
    ] {
        assert!(client.call(command).error().contains("clients.allow_admin"), "{command}");
    }
    let replies =
        client.pipeline(["MULTI", "SET a 1", "CONFIG SET maxmemory 1", "EXEC", "EXISTS a"]);
    assert!(replies[3].error().starts_with("EXECABORT"), "{replies:?}");
    assert_eq!(replies[4], 0);
    assert_eq!(setting_on_each_node(&cluster, "maxmemory"), ["0"; 6]);
    assert_eq!(client.call("CONFIG GET masterauth").get("masterauth"), "");
    assert!(!client.call("CONFIG GET *").texts().contains(&"hidden".into()));

    client.ok("CONFIG SET notify-keyspace-events Ex");
    assert_eq!(setting_on_each_node(&cluster, "notify-keyspace-events"), ["xE"; 6]);
}

#[test]
fn a_replica_that_was_down_is_given_the_setting_for_events() {
    let cluster = with_replicas();
    let proxy = Proxy::with_config(&cluster, "clients: {allow_admin: true}");
    let mut client = proxy.client();
    cluster.server(5).kill();
    client.ok("CONFIG SET notify-keyspace-events KA");
    client.ok("CONFIG SET notify-keyspace-events Ex");
    let error = client.call("CONFIG SET maxmemory-samples 7").error().to_owned();
    assert!(error.contains(&cluster.address(5).to_string()), "{error}");
    cluster.server(5).restart().unwrap();
    eventually("every node has it", || {
        setting_on_each_node(&cluster, "notify-keyspace-events") == ["xE"; 6]
    });
}

#[test]
fn with_allow_admin_settings_reach_every_node_but_none_can_be_stopped() {
    let cluster = with_replicas();
    let proxy = Proxy::with_config(&cluster, "clients: {allow_admin: true}");
    let mut client = proxy.client();
    client.ok("CONFIG SET masterauth shown maxmemory-samples 7");
    assert_eq!(setting_on_each_node(&cluster, "maxmemory-samples"), ["7"; 6]);
    assert_eq!(client.call("CONFIG GET masterauth").get("masterauth"), "shown");
    assert!(client.call("CONFIG SET nonsense 1").error().starts_with("ERR Unknown option"));
    for command in ["SHUTDOWN NOSAVE", "REPLICAOF NO ONE", "DEBUG SLEEP 0", "CLIENT PAUSE 1"] {
        assert!(client.call(command).error().contains("connect to"), "{command}");
    }
    assert_eq!(cluster.running_nodes().len(), 6);
}
