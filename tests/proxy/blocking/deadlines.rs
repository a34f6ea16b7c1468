//! A timeout counts from the arrival of its command.

use super::*;

#[test]
fn a_wait_whose_slot_is_not_served_ends_with_its_timeout() {
    let cluster = Cluster::start();
    // Far longer than a client of these tests waits for a reply.
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 10m}");
    let mut client = proxy.client();
    client.ok("SET {a}n 1");
    cluster.server(2).kill();
    eventually("the proxy notices", || {
        proxy.client().send("GET a");
        proxy.log().contains("is unreachable")
    });
    for wait in [
        "BLPOP a 0.2",
        "BLPOP a b 0.2",
        "BLMOVE a b LEFT LEFT 0.2",
        "XREAD BLOCK 200 STREAMS a b 0 0",
        "XREADGROUP GROUP g me BLOCK 200 STREAMS a b > >",
        "BLMOVE a {a}b LEFT LEFT 0.2",
        "XREAD BLOCK 200 STREAMS a $",
        "XREADGROUP GROUP g me BLOCK 200 STREAMS a >",
    ] {
        assert!(client.call(wait).error().contains("did not run"), "{wait}");
    }
    assert_eq!(client.call("WAIT 1 200"), 0);
}

#[test]
fn the_time_behind_an_earlier_request_counts() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let (mut log, mut client) = (cluster.client(0), proxy.client());
    client.ok("DEL a");
    log.ok("MONITOR");
    relay.stall_if(|traffic| traffic.contains("INCR"));
    client.send_all(["INCR a", "BLPOP b 1000"]);
    assert!(client.is_silent_for(Duration::from_secs(1)));
    relay.resume();
    let line = std::iter::repeat_with(|| log.reply().text()).find(|line| line.contains("BLPOP"));
    let seconds: f64 = line.unwrap().rsplit('"').nth(1).unwrap().parse().unwrap();
    assert!((900.0..999.5).contains(&seconds), "{seconds}");
}
