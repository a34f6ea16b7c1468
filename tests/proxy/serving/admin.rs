//! `/metrics`, `/healthz` and `/readyz`.

use crate::support::*;

#[test]
fn probes_answer_and_other_paths_do_not_exist() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let statuses = ["/healthz", "/readyz", "/nonsense"].map(|path| proxy.http_get(path).status);
    assert_eq!(statuses, [200, 200, 404]);
    let metrics = proxy.http_get("/metrics");
    assert!(metrics.head.contains("content-type: text/plain"), "{}", metrics.head);
}

#[test]
fn requests_errors_and_latency_are_counted_by_command_over_all_workers() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut clients = [proxy.client(), proxy.client()];
    for client in &mut clients {
        client.pipeline(["SET a text", "GET a", "get b", "MGET a b c", "INCR a", "PING"]);
    }
    for (command, requests) in [("set", 2), ("get", 4), ("mget", 2), ("incr", 2), ("ping", 2)] {
        proxy.wait_for_metric("slotmux_requests_total", &[("command", command)], requests);
    }
    proxy.wait_for_metric("slotmux_errors_total", &[("command", "incr")], 2);
    assert_eq!(proxy.metric("slotmux_errors_total", &[]), 2.0);

    let get = ("command", "get");
    proxy.wait_for_metric("slotmux_request_duration_seconds_count", &[get], 4);
    proxy.wait_for_metric("slotmux_request_duration_seconds_bucket", &[get, ("le", "+Inf")], 4);
}

#[test]
fn unknown_commands_do_not_become_labels() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    proxy.client().pipeline((0..100).map(|n| format!("invented{n}")));
    proxy.wait_for_metric("slotmux_errors_total", &[], 100);
    assert!(!proxy.http_get("/metrics").body.contains("invented"));
}

#[test]
fn clients_are_counted_and_share_node_connections() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients: Vec<Client> = (0..40).map(|_| proxy.client()).collect();
    for client in &mut clients {
        client.ok("MGET a b c");
    }
    proxy.wait_for_metric("slotmux_client_connections", &[], 40);
    for node in cluster.masters() {
        let address = cluster.address(node).to_string();
        eventually("the node's connections are counted", || {
            proxy.metric("slotmux_node_connections", &[("node", &address)]) >= 1.0
        });
        let seen_by_node = cluster.client(node).ok("CLIENT LIST").text();
        assert!(seen_by_node.lines().count() < 10, "{seen_by_node}");
    }
    clients.truncate(1);
    proxy.wait_for_metric("slotmux_client_connections", &[], 1);
}

#[test]
fn a_proxy_that_starts_before_its_cluster_becomes_ready_unaided() {
    let cluster = Cluster::start();
    cluster.server(0).kill();
    let proxy = Proxy::launcher(&cluster).spawn();
    let seed = cluster.address(0).to_string();
    eventually("the log names the seed", || proxy.log().contains(&seed));
    assert_eq!(proxy.http_get("/healthz").status, 200);
    assert_eq!(proxy.http_get("/readyz").status, 503);

    cluster.server(0).restart().unwrap();
    proxy.wait_until_ready();
    assert_eq!(proxy.client().call("MSET a 1 b 2 c 3"), "OK");
}

#[test]
fn a_proxy_is_not_ready_until_the_slots_are_assigned() {
    let cluster = Cluster::with_plan(ClusterPlan { masters: 1, ..ClusterPlan::default() });
    cluster.client(0).ok("CLUSTER DELSLOTSRANGE 8192 16383");
    cluster.client(0).ok("CONFIG RESETSTAT");
    let proxy = Proxy::launcher(&cluster).spawn();
    eventually("the proxy has seen the gap and asked again", || {
        let queries =
            ["slots", "shards", "nodes"].map(|kind| cluster.calls(&format!("cluster|{kind}")));
        queries.iter().any(|&count| count >= 2)
    });
    assert_eq!(proxy.http_get("/readyz").status, 503);

    cluster.client(0).ok("CLUSTER ADDSLOTSRANGE 8192 16383");
    proxy.wait_until_ready();
    assert_eq!(proxy.client().call("SET a 1"), "OK");
}
