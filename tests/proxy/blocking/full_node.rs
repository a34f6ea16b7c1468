//! A node with little room for connections.

use super::*;

fn number(node: &mut Client, field: &str) -> u64 {
    node.ok("INFO").field(field).unwrap().parse().unwrap()
}

fn small_nodes() -> Cluster {
    let server_args = ["--maxclients", "50"].map(String::from).to_vec();
    Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() })
}

#[test]
fn waiters_leave_room_on_a_node_and_give_it_back() {
    let cluster = small_nodes();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut node = cluster.client(2);
    let dials = number(&mut node, "total_connections_received");
    let mut waiters: Vec<_> = (0..100).map(|_| proxy.client()).collect();
    waiters.iter_mut().for_each(|waiter| waiter.send("BLPOP a 2"));
    eventually("all wait", || blocked_on(proxy.client()) == 100);
    assert!(waiters[0].is_silent_for(Duration::from_millis(500)));
    assert_eq!(number(&mut node, "rejected_connections"), 0);
    assert_eq!(Proxy::start(&cluster).client().call("INCR {a}n"), 1);
    assert!(waiters.iter_mut().all(|waiter| waiter.reply().is_nil()));
    assert!(number(&mut node, "total_connections_received") - dials < 100);
    eventually("idle leases are closed", || number(&mut node, "connected_clients") < 20);
}

#[test]
fn a_full_node_is_dialled_rarely_and_serves_on_its_links() {
    let cluster = small_nodes();
    let proxy = Proxy::launcher(&cluster).config("cluster: {hold: 1s}").workers(1).start();
    let (mut node, mut client) = (cluster.client(2), proxy.client());
    assert!(client.call("BLPOP a b 0.1").is_nil());
    node.ok("CONFIG SET maxclients 1");
    let mut watchers: Vec<_> = (0..20).map(|_| proxy.client()).collect();
    let mut waiters: Vec<_> = (0..20).map(|_| proxy.client()).collect();
    watchers.iter_mut().for_each(|watcher| watcher.send("WATCH a"));
    waiters.iter_mut().for_each(|waiter| waiter.send("BLPOP a 0"));
    for watcher in &mut watchers {
        assert!(watcher.reply().error().contains("max number of clients"));
    }
    client.ok(Command::new("RPUSH a").args(["x"; 20]));
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.reply().texts(), ["a", "x"]));
    let rejected = number(&mut node, "rejected_connections");
    assert!(rejected < 100, "{rejected}");
    assert!(!proxy.log().contains("is unreachable"));
}

#[test]
fn waiters_give_their_leases_back_to_a_node_that_does_not_say_how_full_it_is() {
    let cluster = small_nodes();
    cluster.on_every_node("ACL SETUSER default -info");
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut node = cluster.client(2);
    let mut connections = || node.ok("CLIENT LIST").text().lines().count();
    let mut waiters: Vec<_> = (0..100).map(|_| proxy.client()).collect();
    waiters.iter_mut().for_each(|waiter| waiter.send("BLPOP a 0"));
    eventually("the node fills", || connections() > 30);
    eventually("it has room again", || connections() < 20);
    let mut client = proxy.client();
    assert_eq!(client.call("WATCH a"), "OK");
    client.ok(Command::new("RPUSH a").args(["x"; 100]));
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.reply().texts(), ["a", "x"]));
}
