//! Who the proxies take to be running.

use super::*;

#[test]
fn members_come_and_go_and_write_themselves_back() {
    let cluster = Cluster::start();
    let [first, killed, stopped] = [(); 3].map(|()| Proxy::with_config(&cluster, BRISK));
    let other = Proxy::with_config(&cluster, &format!("{BRISK}\nkeyspace: {{databases: 4}}"));
    wait_for_size(&first, 4);
    let fleet = page(&first, "/fleet");
    let members = fleet["members"].as_array().unwrap();
    let ids_with = |field: &str, value: bool| {
        Vec::from_iter(members.iter().filter(|it| it[field] == value).map(|it| &it["id"]))
    };
    assert_eq!(ids_with("is_self", true), [&fleet["id"]]);
    assert_eq!(ids_with("agrees", false), [&page(&other, "/fleet")["id"]]);
    assert!(members.iter().all(|it| it["version"] == env!("CARGO_PKG_VERSION")));
    assert_eq!((&fleet["problem"], &fleet["older_proxies"]), (&Json::Null, &serde_json::json!([])));
    assert_eq!(first.client().call("DBSIZE"), 0);

    let listed = || {
        cluster.client(0).call("ZCARD __slotmux:keyspace:{0awu}members".replace("{0awu}", &tag()))
    };
    first.client().ok("FLUSHALL");
    eventually("all have written their entries back", || listed() == 4);
    killed.kill();
    stopped.signal(libc::SIGTERM);
    wait_for_size(&first, 2);
    eventually("their entries are removed", || listed() == 2);
}

#[test]
fn evicted_entries_are_written_back() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxies = [(); 2].map(|()| Proxy::with_config(&cluster, BRISK));
    let mut node = cluster.client(0);
    let listing = format!("ZCARD __slotmux:keyspace:{}members", tag());
    eventually("both are listed", || node.call(&*listing) == 2);
    node.ok("CONFIG SET maxmemory-policy volatile-ttl maxmemory 1");
    eventually("the list is evicted", || node.call(&*listing) == 0);
    proxies[0].wait_for_metric("slotmux_fleet_up", &[], 0);
    assert_eq!(proxies[0].client().pipeline(["SET a 1", "GET a"]), ["OK", "1"]);

    node.ok("CONFIG SET maxmemory 0");
    eventually("both have written their entries back", || node.call(&*listing) == 2);
    proxies.iter().for_each(|proxy| wait_for_size(proxy, 2));
}

/// The tag of slot 0.
fn tag() -> String {
    format!("{{{}}}", String::from_utf8_lossy(&slotmux::keyspace::tag_for_slot(0)))
}

#[test]
fn the_fleet_outlives_a_failover_and_a_move_of_its_slot() {
    let mut cluster = Cluster::start();
    let replica = cluster.add_replica(0);
    let proxies = [(); 2].map(|()| Proxy::with_config(&cluster, BRISK));
    let is_renewed_on = |node| {
        let before = cluster.calls_on(node, "zadd");
        eventually("entries are renewed there", || cluster.calls_on(node, "zadd") > before + 3);
        proxies.iter().for_each(|proxy| wait_for_size(proxy, 2));
    };
    cluster.failover(replica);
    is_renewed_on(replica);
    cluster.move_slot(0, 1);
    is_renewed_on(1);
}

#[test]
fn a_proxy_without_the_rights_serves_and_says_so_once() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    cluster.on_every_node("ACL SETUSER default -zadd");
    let proxy = Proxy::with_config(&cluster, BRISK);
    eventually("it has tried several times", || cluster.calls("zrange") > 3);
    assert_eq!(proxy.client().pipeline(["SET a 1", "GET a"]), ["OK", "1"]);
    assert_eq!(proxy.log().matches("may not run ZADD").count(), 1, "{}", proxy.log());
    assert_eq!(proxy.metric("slotmux_fleet_up", &[]), 0.0);
    assert!(page(&proxy, "/fleet")["problem"].as_str().unwrap().contains("ZADD"));

    cluster.on_every_node("ACL SETUSER default +zadd");
    proxy.wait_for_metric("slotmux_fleet_up", &[], 1);
}

#[test]
#[ignore = "needs the previous release"]
fn an_older_proxy_is_noticed_and_sees_nothing_new() {
    let cluster = Cluster::start();
    let new = Proxy::with_config(&cluster, BRISK);
    let old = Launcher::released().seed(cluster.address(0)).config(BRISK).start();
    new.wait_for_metric("slotmux_fleet_older_proxies", &[], 1);
    eventually("it is listed", || page(&new, "/fleet")["older_proxies"][0]["agrees"] == true);

    let mut subscribers = [&new, &new, &new, &old].map(Proxy::client);
    subscribers.iter_mut().for_each(|it| drop(it.ok("SUBSCRIBE news")));
    assert_eq!(new.client().ok("PUBSUB NUMSUB news").items()[1], 4);
    assert_eq!(old.client().ok("PUBSUB CHANNELS").texts(), ["news"]);
    assert_eq!(old.client().call("DBSIZE"), 0);
    assert_eq!(old.metric("slotmux_keyspace_mismatches", &[]), 0.0);
    drop(old);
    new.wait_for_metric("slotmux_fleet_older_proxies", &[], 0);
}
