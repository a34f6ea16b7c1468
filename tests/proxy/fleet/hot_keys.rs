//! Keys that are hot only through all proxies together.

use std::time::Duration;

use super::*;

/// No proxy can find a key hot by itself.
fn start(cluster: &Cluster, mode: &str) -> Proxy {
    let hot_keys = format!("{{mode: {mode}, threshold: 1000000, fleet_threshold: 200}}");
    Proxy::with_config(cluster, &format!("hot_keys: {hot_keys}"))
}

/// What `/hotkeys` says of the key `a`; null if it is not listed.
pub fn row(proxy: &Proxy) -> Json {
    let keys = page(proxy, "/hotkeys")["keys"].clone();
    keys.as_array().unwrap().iter().find(|row| row["key"] == "a").cloned().unwrap_or_default()
}

/// At most 160 requests a second through each client.
pub fn load(clients: &mut [Client], request: &str) -> Vec<Value> {
    std::thread::sleep(Duration::from_millis(100));
    clients.iter_mut().flat_map(|client| client.pipeline([request; 16])).collect()
}

#[test]
fn a_key_that_is_hot_in_total_is_cached_by_those_that_read_it_and_reported_by_all() {
    let cluster = Cluster::start();
    let proxies = [(); 6].map(|()| start(&cluster, "cache"));
    let (idle, busy) = proxies.split_first().unwrap();
    let mut clients = Vec::from_iter(busy.iter().map(Proxy::client));
    clients[0].ok("SET a 1");
    let wait_until_cached = |clients: &mut [Client], value: &str| {
        eventually("under a tenth of the reads reach the owner", || {
            let before = cluster.calls("get");
            let replies = Vec::from_iter((0..5).flat_map(|_| load(clients, "GET a")));
            replies.iter().all(|it| *it == value)
                && (cluster.calls("get") - before) * 10 < replies.len() as u64
        });
    };
    wait_until_cached(&mut clients, "1");
    eventually("both rates are given, also by a proxy that has no part in them", || {
        load(&mut clients, "GET a");
        let (ours, theirs) = (row(&busy[0]), row(idle));
        let rate = |row: &Json, field: &str| row[field].as_u64().unwrap_or(0);
        ours["action"] == "cache"
            && rate(&ours, "fleet_reads_per_second") > 2 * rate(&ours, "reads_per_second")
            && (theirs["action"] == "none" && theirs["reads_per_second"] == 0)
            && rate(&theirs, "fleet_reads_per_second") >= 200
    });

    assert_eq!(clients[0].pipeline(["FLUSHALL", "SET a 2", "GET a"]), ["OK", "OK", "2"]);
    wait_until_cached(&mut clients, "2");
    eventually("the key cools off", || proxies.iter().all(|proxy| row(proxy).is_null()));
}

#[test]
fn a_key_can_be_hot_in_total_by_its_writes() {
    let cluster = Cluster::start();
    let proxies = [(); 5].map(|()| start(&cluster, "detect"));
    let mut clients = proxies.each_ref().map(Proxy::client);
    eventually("every proxy finds it hot", || {
        load(&mut clients, "INCR a");
        proxies.iter().all(|it| it.metric("slotmux_hot_keys", &[("kind", "write")]) == 1.0)
    });
    assert_eq!(row(&proxies[0])["fleet_reads_per_second"], 0);
}

#[test]
fn a_proxy_that_is_alone_writes_no_rates() {
    let cluster = Cluster::start();
    let proxy = start(&cluster, "cache");
    let mut clients = [(); 4].map(|()| proxy.client());
    eventually("it has looked for others several times", || {
        load(&mut clients, "GET a");
        assert_eq!(cluster.client(0).ok("KEYS __slotmux:*rates*").texts(), [""; 0]);
        cluster.calls("zrange") > 5
    });
    assert_eq!(row(&proxy), Json::Null);
}
