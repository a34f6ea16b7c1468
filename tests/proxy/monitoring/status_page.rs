//! The status page in a real browser.

use std::time::Duration;

use super::browser::Page;
use super::json_at;
use super::load::{HOT_KEY, with_loaded_proxy};
use crate::support::*;

const QUICK: &str = "cluster: {health_poll: 100ms, refresh: 200ms, hold: 5m}";

/// Its nodes never declare each other failed.
fn patient_cluster(masters: usize, replicas_per_master: usize) -> Cluster {
    let node_timeout = Duration::from_secs(600);
    Cluster::with_plan(ClusterPlan {
        masters,
        replicas_per_master,
        node_timeout,
        ..Default::default()
    })
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_atomic_keys_and_the_group_for_a_slow_script() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "keyspace: {atomic: all}");
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    let mut client = proxy.client();
    client.ok(Command::new("SET queue:mail:jobs")
        .arg(Vec::from_iter((0..400_000).map(|_| fastrand::u8(..)))));
    client.ok("EVAL return(redis.call('strlen',KEYS[1])+redis.call('incr',KEYS[2])) 2 queue:mail:jobs queue:mail:count");
    let mut page = Page::of(&proxy);
    page.wait_for("#atomic", "Waits for a lock");
    page.wait_for("#atomic", "queue:*:");
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_the_cluster_and_key_names_as_they_were_written() {
    with_loaded_proxy(|cluster, proxy| {
        let mut page = Page::of(proxy);
        page.wait_for("#hot-keys tr:has(.nodes) code", HOT_KEY);
        assert_eq!(page.eval("document.images.length"), 0);
        assert_eq!(page.eval("document.querySelectorAll('#slot-map path').length"), 3);
        for node in cluster.running_nodes() {
            page.wait_for("#shards", &cluster.address(node).to_string());
        }
        page.wait_for("#events", "the cluster is up");

        let long = "x".repeat(300);
        let names = [
            "商品:1001",
            "user:José",
            r"App\Models\User",
            &format!("{long}:1"),
            &format!("{long}:2"),
        ];
        let mut client = proxy.client();
        for name in names {
            client.ok(["SETRANGE", name, "200000", "x"]);
            client.ok(["GET", name]);
        }
        let end = format!("…[174 bytes cut]…{}", &long[..62]);
        for name in [names[0], names[1], names[2], &format!("{end}:1"), &format!("{end}:2")] {
            page.wait_for("#large-replies code", name);
        }
        assert!(proxy.http_get("/hotkeys").body.contains(r#""key": "user:Jos\\xc3\\xa9""#));

        assert!(client.call(["EVAL", "return 1", "2", "cart:José", "cart:b"]).is_error());
        page.wait_for("#cross-slot tr:has(.bad) code", "cart:José\ncart:b");
        page.wait_for("#cross-slot tr:has(.bad)", r#"{name: cart, prefixes: ["cart:"]}"#);
        page.wait_for("#cross-slot", "SUNION Emulated");
        let all = page.text("body");
        assert!(!all.contains("NaN") && !all.contains("undefined"), "{all}");

        page.set_width(375);
        let overflows = "it => it.scrollWidth > it.clientWidth";
        let wide = format!("[...document.querySelectorAll('html, .table')].filter({overflows})");
        let names = format!("{wide}.map(it => it.id || it.tagName).join()");
        assert_eq!(page.eval(&names), "", "nothing is off the side of a phone");
        let bottom = "document.querySelector('#summary').getBoundingClientRect().bottom";
        assert_eq!(page.eval(&format!("{bottom} < innerHeight")), true);
    });
}

#[test]
#[ignore = "needs chromium"]
fn a_selected_name_stays_selected_while_its_row_changes_and_moves() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut page, mut client) = (Page::of(&proxy), proxy.client());
    client.call("MSETNX a 1 b 2");
    page.wait_for("#cross-slot code", "a");
    page.eval("getSelection().selectAllChildren(document.querySelector('#cross-slot code'))");

    client.pipeline(["MSETNX a 1 b 2"].into_iter().chain(["EVAL 1 2 c b"; 3]));
    page.wait_for("#cross-slot td:nth-child(3)", "3\n2");
    assert_eq!(page.eval("getSelection().toString().trim()"), "a");
}

#[test]
#[ignore = "needs chromium"]
fn the_page_says_why_the_cluster_is_out_of_reach() {
    let closed = Port::reserve().unwrap();
    let proxy = Launcher::new().seed(closed.address()).spawn();
    Page::of(&proxy).wait_for_cause("bad", "Cannot reach the cluster through");
}

#[test]
#[ignore = "needs chromium"]
fn a_dead_master_shows_before_the_cluster_has_noticed() {
    let cluster = patient_cluster(3, 0);
    let proxy = Proxy::with_config(&cluster, QUICK);
    let (mut page, mut client) = (Page::of(&proxy), proxy.client());
    cluster.server(0).kill();
    client.send("GET b");
    page.wait_for_cause("bad", &format!("Master {} does not answer", cluster.address(0)));
    page.wait_for("#causes", "Requests are held");
    page.wait_for("#cluster-size", "2 masters, 0 replicas, 1 node down, 5,461 slots lost (0–5460)");
}

#[test]
#[ignore = "needs chromium"]
fn a_lost_shard_is_marked_though_the_cluster_reports_ok() {
    let server_args = ["--cluster-require-full-coverage", "no"].map(String::from).into();
    let node_timeout = Duration::from_secs(2);
    let cluster =
        Cluster::with_plan(ClusterPlan { server_args, node_timeout, ..Default::default() });
    let proxy = Proxy::with_config(&cluster, "cluster: {health_poll: 0s, refresh: 200ms}");
    cluster.server(0).kill();
    let mut page = Page::of(&proxy);
    page.wait_for_cause("bad", &format!("Master {} has failed", cluster.address(0)));
    let lost = "document.querySelector('#slot-map .lost')?.getAttribute('d')";
    eventually("the map marks the slots", || page.eval(lost) == "M0 0H5461V1H0Z");
    proxy.wait_for_metric("slotmux_cluster_slots_lost", &[], 5461);
    assert_eq!(proxy.metric("slotmux_cluster_up", &[]), 0.0);
}

#[test]
#[ignore = "needs chromium"]
fn a_full_master_a_lost_replica_and_a_full_proxy_are_named() {
    let cluster = patient_cluster(1, 1);
    let proxy = Proxy::with_config(&cluster, &format!("{{{QUICK}, clients: {{max: 1}}}}"));
    let (mut page, master) = (Page::of(&proxy), cluster.address(0));
    page.wait_for("#state .good", "Serving");

    cluster.server(1).kill();
    cluster.client(0).ok("CONFIG SET maxmemory 1 maxmemory-policy allkeys-lru");
    page.wait_for_cause("warn", &format!("No replica to take over from: {master}"));
    page.wait_for_cause("warn", &format!("At maxmemory and evicting keys: {master}"));

    cluster.client(0).ok("CONFIG SET maxmemory-policy noeviction");
    let _only_client = proxy.client();
    page.wait_for_cause("bad", &format!("At maxmemory and refusing writes: {master}"));
    page.wait_for_cause("bad", "New clients are refused: clients.max is 1");
}

#[test]
#[ignore = "needs chromium"]
fn the_page_of_a_frozen_proxy_is_stale_until_it_thaws() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut page = Page::of(&proxy);
    page.wait_for("#cluster-size", "3 masters");
    // The page must notice without waiting for a request to fail.
    page.eval("AbortSignal.timeout = () => undefined");
    proxy.signal(libc::SIGSTOP);
    page.wait_for_cause("bad", "No news from the proxy for");
    assert_eq!(page.text("body:has(main.stale) #state"), "Stale");
    proxy.signal(libc::SIGCONT);
    page.wait_for("body:not(:has(main.stale)) #causes", "No replica");
}

#[test]
#[ignore = "needs chromium"]
fn shards_keep_their_colours_through_a_failover_and_a_reshard() {
    let mut cluster = patient_cluster(3, 0);
    let heir = cluster.add_replica(0);
    let proxy = Proxy::with_config(&cluster, QUICK);
    let mut page = Page::of(&proxy);
    let colours = |page: &mut Page, nodes: [usize; 3]| {
        let path = |node| format!("#slot-map [data-key=\"{}\"]", cluster.address(node));
        nodes.map(|it| {
            page.eval(&format!("document.querySelector('{}').getAttribute('fill')", path(it)))
        })
    };
    page.wait_for("#cluster-size", "3 masters, 1 replica");
    let before = colours(&mut page, [0, 1, 2]);

    let (from, to) = (cluster.address(0), cluster.address(2));
    for slot in 0..3 {
        cluster.move_slot(slot, 2);
        let line = format!("\"{} slot", slot + 1);
        eventually("the proxy has seen it", || proxy.http_get("/topology").body.contains(&line));
    }
    page.wait_for("#events", &format!("3 slots moved from {from} to {to}"));
    assert_eq!(page.text("#events").matches("moved").count(), 1);
    assert_eq!(colours(&mut page, [0, 1, 2]), before);

    eventually("the replica has seen it too", || {
        cluster.client(heir).ok("CLUSTER NODES").text().contains(" 3-5460")
    });
    cluster.server(0).kill();
    cluster.client(heir).ok("CLUSTER FAILOVER TAKEOVER");
    page.wait_for("#cluster-size", "3 masters, 0 replicas, 1 node down");
    page.wait_for("#dead-nodes", &from.to_string());
    page.wait_for("#events", &format!("{} became a master", cluster.address(heir)));
    assert_eq!(colours(&mut page, [heir, 1, 2]), before);
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_the_fleet_its_rates_and_who_disagrees() {
    let cluster = Cluster::start();
    let settings = "hot_keys: {threshold: 1000000, fleet_threshold: 20}";
    let [shown, busy] = [(); 2].map(|()| Proxy::with_config(&cluster, settings));
    let (mut page, mut clients) = (Page::of(&shown), [shown.client(), busy.client()]);
    page.wait_for("#fleet-size", "2 proxies");
    assert_eq!(page.text("#fleet").matches(env!("CARGO_PKG_VERSION")).count(), 2);
    assert_eq!(page.text("#fleet").matches("(this one)").count(), 1);

    eventually("the key has a higher rate in the fleet than here", || {
        clients[0].pipeline(["GET a"; 10]);
        clients[1].pipeline(["GET a"; 200]);
        let reads = page.text("#hot-keys td:nth-child(2)").replace(',', "");
        let rates =
            reads.split_once("fleet ").map(|(here, all)| [here, all].map(str::parse::<u32>));
        matches!(rates, Some([Ok(here), Ok(all)]) if here < all)
    });

    let other = Proxy::with_config(&cluster, "keyspace: {databases: 4}");
    page.wait_for_cause("bad", "Other pins or databases");
    let id = json_at(&other, "/fleet")["id"].as_str().unwrap().to_owned();
    page.wait_for(&format!("#fleet [data-key='{id}']:first-child .bad"), "databases=4");
}

#[test]
fn the_page_may_load_nothing_from_elsewhere() {
    let cluster = Cluster::start();
    let page = Proxy::start(&cluster).http_get("/");
    assert!(page.head.contains("content-security-policy: default-src 'none';"), "{}", page.head);
    assert!(!page.body.contains("//"), "{}", page.body);
}
