//! Turning the setting on and off in a running fleet.

use super::*;

fn reload(proxy: &Proxy, yaml: &str) {
    std::fs::write(proxy.config_path(), yaml).unwrap();
    proxy.signal(libc::SIGHUP);
}

fn is_guarding(cluster: &Cluster, proxy: &Proxy) -> bool {
    let before = cluster.calls_on(2, "evalsha");
    proxy.client().ok("SET {a}probe 1");
    cluster.calls_on(2, "evalsha") > before
}

#[test]
fn it_holds_once_every_proxy_has_it_and_until_one_drops_it() {
    const OFF: &str = "cluster: {refresh: 500ms}";
    let (cluster, on) = (Cluster::start(), format!("{OFF}\n{ALL}"));
    let [first, second] = [(); 2].map(|()| Proxy::with_config(&cluster, OFF));
    let (mut client, mut waiter) = (first.client(), second.client());
    waiter.send("BLPOP c 0");
    second.wait_for_metric("slotmux_blocked_clients", &[], 1);

    reload(&first, &on);
    eventually("the refusal names the other proxy", || {
        client.call(eval(TRANSFER, "2 a b 1")).error().contains("has another setting")
    });
    eventually("the other proxy guards", || is_guarding(&cluster, &second));
    assert_eq!(client.pipeline(["MULTI", "INCR a", "INCR b", "EXEC"])[3].items().len(), 2);
    client.ok("RENAME b d");

    reload(&second, &on);
    for proxy in [&first, &second] {
        proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    }
    assert_eq!(client.call(eval(TRANSFER, "2 a b 1")), 1);
    // The wait that began before has left the node, which would pop under a lock.
    assert_eq!(cluster.client(1).ok("INFO clients").field("blocked_clients").unwrap(), "0");
    client.ok(eval("redis.call('rpush', 'c', 'job') redis.call('incr', KEYS[1])", "1 a"));
    assert_eq!(waiter.reply().texts(), ["c", "job"]);

    reload(&second, OFF);
    first.wait_for_metric("slotmux_atomic_in_force", &[], 0);
    assert!(client.call(eval(TRANSFER, "2 a b 1")).error().starts_with("CROSSSLOT"));
    assert!(is_guarding(&cluster, &second));
    reload(&first, OFF);
    for proxy in [&first, &second] {
        eventually("no proxy guards", || !is_guarding(&cluster, proxy));
    }
    assert_eq!(client.call("MGET a b d").texts(), ["1", "1", "1"]);
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_proxy_without_it_heeds_locks_from_its_first_request() {
    let cluster = Cluster::start();
    let [_first] = fleet(&cluster);
    assert!(is_guarding(&cluster, &Proxy::start(&cluster)));
}

#[test]
#[ignore = "needs the previous release; `make test-all` builds it"]
fn a_proxy_of_the_previous_release_keeps_it_from_coming_into_force() {
    let cluster = Cluster::start();
    let _older = Launcher::released().seed(cluster.address(0)).start();
    eventually("it has announced itself", || {
        !cluster.client(0).ok("KEYS __slotmux:keyspace:*").items().is_empty()
    });
    let proxy = Proxy::with_config(&cluster, ALL);
    assert!(proxy.client().call(eval(TRANSFER, "2 a b 1")).error().contains("older release"));
}

#[test]
fn a_standalone_source_is_served_as_it_is() {
    let (cluster, source) = (Cluster::start(), Server::start(&[]).unwrap());
    let address = source.address().to_string();
    let proxy = Proxy::launcher(&cluster).config(ALL).args(["--source", &address]).start();
    let mut client = proxy.client();
    assert_eq!(client.call(eval(TRANSFER, "2 a b 1")), 1);
    assert_eq!(client.pipeline(["WATCH a b", "MULTI", "INCR a", "EXEC"])[3].items()[0], 0);
    assert_eq!(Client::of_server(&source).ok("INFO commandstats").field("cmdstat_evalsha"), None);
    assert_eq!(proxy.metric("slotmux_atomic_transactions_total", &[]), 0.0);
}

#[test]
fn a_flush_does_not_end_the_agreement() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &format!("cluster: {{refresh: 500ms}}\n{ALL}"));
    let (mut client, looks) = (proxy.client(), cluster.calls("zrange"));
    while cluster.calls("zrange") < looks + 12 {
        client.ok("FLUSHALL");
        assert_eq!(client.call(eval(TRANSFER, "2 a b 1")), 1);
    }
}

#[test]
fn a_proxy_that_starts_after_a_flush_knows_the_others() {
    for (first, second) in [(ALL, ""), ("", ALL)] {
        let cluster = Cluster::start();
        let first = Proxy::with_config(&cluster, first);
        first.client().ok("FLUSHALL");
        // It cannot write its own entry back.
        first.signal(libc::SIGSTOP);
        let second = Proxy::with_config(&cluster, second);
        assert!(is_guarding(&cluster, &second));
        assert_says(second.client().call(eval(TRANSFER, "2 a b 1")).error(), "CROSSSLOT");
    }
}

#[test]
fn a_frozen_proxy_without_it_keeps_it_from_coming_into_force() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| Proxy::with_config(&cluster, "{}"));
    for proxy in [&first, &second] {
        proxy.client().ok("GET a");
    }
    first.signal(libc::SIGSTOP);
    reload(&second, ALL);
    let mut client = second.client();
    eventually("the refusal names the frozen proxy", || {
        client.call(eval(TRANSFER, "2 a b 1")).error().contains("has another setting")
    });
    reload(&first, ALL);
    first.signal(libc::SIGCONT);
    second.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    assert!(is_guarding(&cluster, &first));
}

#[test]
fn check_warns_of_a_policy_that_can_evict_locks() {
    let cluster = Cluster::start();
    let warns = |policy: &str| {
        cluster.on_every_node(format!("CONFIG SET maxmemory 1gb maxmemory-policy {policy}"));
        let check = Launcher::new().args(["check"]).seed(cluster.address(0)).config(ALL).run();
        assert!(check.wait_for_exit().success());
        check.log().contains("can evict the locks")
    };
    assert_eq!(["allkeys-lru", "volatile-lru", "noeviction"].map(warns), [true, false, false]);
    cluster.on_every_node("CONFIG SET maxmemory 0");
}
