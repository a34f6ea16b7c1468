//! Nodes are known by their ids, however they are named and wherever they turn up.

use super::*;

fn cluster_with(server_args: &str) -> Cluster {
    let server_args = server_args.split(' ').map(String::from).collect();
    Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() })
}

fn foreign_cluster() -> Cluster {
    Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() })
}

fn wait_until_all_announce(cluster: &Cluster, host: &str) {
    for node in 0..3 {
        eventually("every node knows the others' hosts", || {
            cluster.client(node).ok("CLUSTER NODES").text().matches(host).count() == 3
        });
    }
}

/// Waits until the nodes name node 0 as `endpoint`, and has the proxy follow ASK and MOVED there.
#[track_caller]
fn assert_followed(cluster: &Cluster, endpoint: &str, settings: &str) {
    eventually("redirects name the endpoint", || {
        cluster.client(2).call("GET b").error().ends_with(&format!(" {endpoint}"))
    });
    let proxy = Proxy::with_config(cluster, &format!("cluster: {{refresh: 1h, {settings}}}"));
    let mut client = proxy.client();
    assert_eq!(client.pipeline(["INCR a", "INCR b", "INCR c"]), [1; 3]);
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["a"]);
    assert_eq!(client.call("INCR a"), 2);
    migration.finish();
    assert_eq!(client.call("INCR a"), 3);
    assert_eq!(proxy.metric("slotmux_holds_total", &[]), 0.0, "a redirect was not understood");
}

#[test]
fn host_names_are_followed() {
    let cluster = cluster_with(
        "--cluster-announce-hostname localhost --cluster-preferred-endpoint-type hostname",
    );
    wait_until_all_announce(&cluster, ",localhost");
    assert_followed(&cluster, &format!("localhost:{}", cluster.address(0).port()), "");
}

#[test]
fn redirects_without_a_host_are_followed() {
    let cluster = cluster_with("--cluster-preferred-endpoint-type unknown-endpoint");
    assert_followed(&cluster, &format!(":{}", cluster.address(0).port()), "");
}

#[test]
#[ignore = "needs an IPv6 loopback"]
fn ipv6_addresses_are_followed() {
    let cluster = cluster_with("--bind 127.0.0.1 ::1 --cluster-announce-ip ::1");
    wait_until_all_announce(&cluster, " ::1:");
    assert_followed(&cluster, &format!("::1:{}", cluster.address(0).port()), "");
}

#[test]
fn the_address_map_leads_past_an_address_that_cannot_be_reached() {
    let cluster = Cluster::start();
    let dead_end = cluster.put_behind_relay(0);
    dead_end.stall();
    let (announced, real) = (dead_end.address(), cluster.address(0));
    let settings = format!("address_map: {{'{announced}': '{real}'}}");
    assert_followed(&cluster, &announced.to_string(), &settings);
}

#[test]
fn nodes_that_all_return_on_new_addresses_are_found_through_the_seed() {
    let cluster = Cluster::start();
    let seed = Relay::to(cluster.address(1));
    let old = [0, 1, 2].map(|node| cluster.put_behind_relay(node));
    let seed_name = format!("localhost:{}", seed.address().port());
    let proxy = Launcher::new().seed(seed_name).config(NO_ROUTINE_REFRESH).start();
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2 c 3");
    let nowhere = Port::reserve().unwrap();
    old.iter().for_each(|relay| relay.switch_to(nowhere.address()));
    let _new = [0, 1, 2].map(|node| cluster.put_behind_relay(node));
    assert_eq!(client.call("MGET a b c").texts(), ["1", "2", "3"]);
}

#[test]
fn a_stranger_at_the_address_of_a_node_and_seed_is_not_believed() {
    let (cluster, stranger) = (Cluster::start(), foreign_cluster());
    let relay = cluster.put_behind_relay(2);
    let settings = "cluster: {hold: 1s, refresh: 20ms}";
    let proxy = Launcher::new().seed(relay.address()).config(settings).start();
    let mut client = proxy.client();
    client.ok("MSET a 1 b 2");
    relay.switch_to(stranger.address(0));
    assert!(client.call("GET a").error().contains("answers at its address"));
    assert!(client.call("SET a 3").error().contains("did not run"));
    wait_for_refreshes(&proxy, 30);
    assert_eq!(client.call("INCR b"), 3);
    assert_eq!(stranger.client(0).call("DBSIZE"), 0);

    relay.switch_to(cluster.address(2));
    eventually("the real node is used again", || client.call("GET a") == "1");
}

#[test]
fn a_cluster_that_is_rebuilt_behind_the_seed_is_followed_once_the_old_one_is_gone() {
    let (old, new) = (foreign_cluster(), foreign_cluster());
    let seed = old.put_behind_relay(0);
    let proxy = Launcher::new().seed(seed.address()).config("cluster: {hold: 300ms}").start();
    let mut client = proxy.client();
    client.ok("SET a old");
    new.client(0).ok("SET a new");
    seed.switch_to(new.address(0));
    eventually("the new cluster serves", || client.call("GET a") == "new");
    assert!(proxy.log().contains("cannot reach the cluster"), "it was believed at once");
}
