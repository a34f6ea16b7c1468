//! SIGTERM and SIGINT.

use std::net::TcpStream;

use super::*;

/// Returns once the owner of `a` has the write and sits on it.
fn send_a_write_that_waits(cluster: &Cluster, client: &mut Client) {
    let mut owner = cluster.client_for("a");
    owner.ok("CLIENT PAUSE 600000 WRITE");
    client.send("INCR a");
    eventually("the write waits at its node", || {
        owner.ok("INFO clients").field("blocked_clients").as_deref() == Some("1")
    });
}

#[test]
fn a_request_in_flight_is_answered_before_the_exit() {
    let cluster = Cluster::start();
    let yaml = "{drain: 1h, cluster: {timeout: 1h}}";
    let proxy = Proxy::launcher(&cluster).config(yaml).workers(2).start();
    let (mut idle, mut busy) = (proxy.client(), proxy.client());
    idle.ok("PING");
    send_a_write_that_waits(&cluster, &mut busy);

    proxy.signal(libc::SIGTERM);
    assert!(idle.replies_until_closed().is_empty());
    assert_eq!(proxy.http_get("/readyz").status, 503);
    assert_eq!(proxy.http_get("/healthz").status, 200);
    assert!(TcpStream::connect(proxy.address()).is_err());

    cluster.client_for("a").ok("CLIENT UNPAUSE");
    assert_eq!(busy.replies_until_closed(), [1]);
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
}

#[test]
fn a_request_that_outlasts_the_drain_does_not_hold_up_the_exit() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "{drain: 100ms, cluster: {timeout: 1h}}");
    let mut client = proxy.client();
    send_a_write_that_waits(&cluster, &mut client);
    proxy.signal(libc::SIGTERM);
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
    assert!(client.replies_until_closed().iter().all(Value::is_error));
}

#[test]
fn a_second_signal_ends_the_drain() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "{drain: 1h, cluster: {timeout: 1h}}");
    let mut client = proxy.client();
    send_a_write_that_waits(&cluster, &mut client);
    proxy.signal(libc::SIGINT);
    logged(&proxy, "stopping within 1h");
    proxy.signal(libc::SIGINT);
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
}

#[test]
fn every_write_of_a_busy_client_that_ran_is_acknowledged() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "drain: 1h");
    let mut client = proxy.client();
    let mut acknowledged = 0;
    while let Ok(reply) = client.try_call("INCR a") {
        acknowledged = reply.integer();
        if acknowledged == 100 {
            proxy.signal(libc::SIGTERM);
        }
    }
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
    assert_eq!(cluster.client_for("a").call("GET a").text(), acknowledged.to_string());
}

#[test]
fn a_proxy_that_never_reached_its_cluster_stops_too() {
    let dead = Port::reserve().unwrap();
    let proxy = Launcher::new().seed(dead.address()).config("drain: 1h").spawn();
    proxy.signal(libc::SIGTERM);
    assert_eq!(proxy.wait_for_exit().code(), Some(0));
}
