//! What an idle proxy costs the cluster.

use super::*;

/// Commands and new connections on all nodes, without those of the clients that ask.
fn totals(nodes: &mut [Client]) -> [i64; 2] {
    let statistics =
        Vec::from_iter(nodes.iter_mut().map(|node| node.ok("INFO stats commandstats")));
    let number = |it: &Value, name| it.field(name).map_or(0, |it| it.parse::<i64>().unwrap());
    ["total_commands_processed", "total_connections_received"]
        .map(|name| statistics.iter().map(|it| number(it, name)).sum())
}

#[test]
#[ignore = "takes a minute"]
fn an_idle_proxy_sends_little_and_opens_no_connection() {
    let cluster = Cluster::with_plan(ClusterPlan { masters: 6, ..ClusterPlan::default() });
    let proxy = Proxy::start(&cluster);
    assert_eq!(proxy.client().pipeline(["SET a 1", "GET a"]), ["OK", "1"]);
    let started = [("hkeys", 16), ("function|list", 6), ("zadd", 2), ("config|get", 6)];
    eventually("it has started", || {
        started.iter().all(|(name, count)| cluster.calls(name) >= *count)
    });
    std::thread::sleep(std::time::Duration::from_secs(5));

    let mut nodes =
        Vec::from_iter(cluster.running_nodes().into_iter().map(|node| cluster.client(node)));
    let (before, began) = (totals(&mut nodes), std::time::Instant::now());
    std::thread::sleep(std::time::Duration::from_secs(60));
    let after = totals(&mut nodes);
    let commands = after[0] - before[0] - nodes.len() as i64;
    println!("{commands} commands in {:?}", began.elapsed());
    assert!(commands <= began.elapsed().as_secs() as i64, "{commands} commands");
    assert_eq!(after[1], before[1], "new connections");
}
