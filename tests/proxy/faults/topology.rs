//! How the topology is asked for, and which answers are believed.

use super::*;

#[test]
fn a_node_that_never_answers_the_query_is_passed_over() {
    let mut cluster = Cluster::start();
    let relays = [0, 1].map(|node| cluster.put_behind_relay(node));
    relays.iter().for_each(ignore_topology_queries);
    let launcher = Launcher::new().seed(relays[0].address()).seed(cluster.address(2));
    let proxy = launcher.config(NO_ROUTINE_REFRESH).start();
    let newcomer = cluster.add_shard();
    cluster.move_slot(slot_of("b"), newcomer);
    assert_eq!(proxy.client().call("INCR b"), 1);
    assert_eq!(cluster.calls("cluster|shards"), 0, "it can hang Redis 8.8 during a failover");
}

#[test]
fn an_outdated_view_is_not_adopted_even_when_there_is_no_other() {
    let (cluster, mut bus) = (Cluster::with_plan(replicated(&[])), Bus::default());
    bus.intercept(&cluster);
    // The laggard must not notice that it is cut off.
    cluster.on_every_node("CONFIG SET cluster-node-timeout 600000");
    let relays = [0, 1, 2, 3, 5].map(|node| cluster.put_behind_relay(node));
    let laggard = 4;
    let launcher = Launcher::new().seed(cluster.address(laggard));
    let proxy = launcher.config("cluster: {refresh: 20ms, hold: 50s}").start();
    bus.cut_off(&cluster, laggard);
    cluster.client(5).ok("CLUSTER FAILOVER TAKEOVER");
    eventually("the proxy hears of it", || proxy.log().contains("became a master"));

    let nowhere = Port::reserve().unwrap();
    relays[..4].iter().for_each(|relay| relay.switch_to(nowhere.address()));
    ignore_topology_queries(&relays[4]);
    let asked = cluster.calls_on(laggard, "cluster|slots");
    eventually("the laggard is asked", || cluster.calls_on(laggard, "cluster|slots") > asked + 1);
    assert_eq!(proxy.client().call("INCR a"), 1);
    assert_eq!(proxy.log().matches("became a master").count(), 1, "{}", proxy.log());
}

#[test]
#[ignore = "starts 100 proxies"]
fn a_fleet_that_sees_a_shard_go_asks_little_and_asks_everyone() {
    const PROXIES: u64 = 100;
    let mut cluster = Cluster::start();
    let leaver = cluster.add_shard();
    let keys: Vec<_> = (0..50).map(|n| format!("key{n}")).collect();
    cluster.move_slots(keys.iter().map(slot_of), leaver);
    let settings = "cluster: {refresh: 1h, health_poll: 0s}";
    let fleet: Vec<_> = (0..PROXIES).map(|_| Proxy::with_config(&cluster, settings)).collect();
    let read = |proxy: &Proxy| proxy.client().ok(Command::new("MGET").args(&keys));
    fleet.iter().for_each(|proxy| drop(read(proxy)));
    cluster.on_every_node("CONFIG RESETSTAT");
    cluster.remove_shard(leaver, 0);
    fleet.iter().for_each(|proxy| drop(read(proxy)));

    let queries = [0, 1, 2].map(|node| cluster.calls_on(node, "cluster|slots"));
    assert!(queries.iter().sum::<u64>() <= 4 * PROXIES, "{queries:?}");
    assert!(queries.iter().all(|count| *count >= PROXIES / 10), "{queries:?}");
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "takes half a minute"]
fn a_thousand_refreshes_of_thousands_of_ranges_take_no_more_memory() {
    let cluster = Cluster::start();
    cluster.move_slots((0..2000).step_by(2), 1);
    let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1ms}");
    wait_for_refreshes(&proxy, 100);
    let before = proxy.memory("VmRSS");
    (0..10).for_each(|_| wait_for_refreshes(&proxy, 100));
    let after = proxy.memory("VmRSS");
    assert!(after < before + (2 << 20), "from {before} to {after} bytes");
    assert_eq!(proxy.client().call("INCR b"), 1);
}
