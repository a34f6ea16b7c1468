//! `clients.sentinel`. The applications' tests have real libraries find their server through it.

use crate::support::*;

#[test]
fn the_master_is_the_address_that_the_client_reached() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {sentinel: main, password: secret}");
    let port = proxy.address().port().to_string();
    let mut client = proxy.client();
    assert_eq!(client.ok("sentinel GET-MASTER-ADDR-BY-NAME main").texts(), ["127.0.0.1", &port]);
    assert!(client.call("GET a").error().starts_with("NOAUTH"));
    client.ok("AUTH secret");
    for protocol in Protocol::BOTH {
        client = client.speaking(protocol);
        let master = client.ok("SENTINEL MASTER main");
        assert_eq!(["name", "port", "flags"].map(|it| master.get(it)), ["main", &port, "master"]);
        assert_eq!(client.ok("SENTINEL MASTERS").items(), [master]);
        assert!(client.ok("SENTINEL REPLICAS main").items().is_empty());
        assert!(client.call("SENTINEL get-master-addr-by-name other").is_nil());
    }
    for (command, error) in [
        ("SENTINEL SLAVES other", "ERR No such master with that name"),
        ("SENTINEL MASTER", "ERR wrong number of arguments for 'sentinel|master' command"),
        ("SENTINEL", "ERR wrong number of arguments for 'sentinel' command"),
        ("SENTINEL FAILOVER main", "ERR slotmux: as a Sentinel, the proxy answers only MASTERS"),
    ] {
        assert!(client.call(command).error().starts_with(error), "{command}");
    }
}

#[test]
fn without_the_setting_the_command_is_unknown() {
    compare_script("SENTINEL MASTERS");
}
