//! Proxies that start after a switch or in the middle of one, or that were cut off from it.

use std::time::Duration;

use super::steps::{Step, Tour};
use super::writers::Writers;
use super::*;

fn stop(proxy: Proxy) {
    proxy.signal(libc::SIGTERM);
    proxy.wait_for_exit();
}

/// Checks that the two serve from the same copy, and stops the second.
#[track_caller]
fn assert_joins(proxy: &Proxy, late: Proxy, warning: &str) {
    Writers::start([proxy, &late]).finish_without_errors([proxy, &late]);
    assert_says(&late.log(), warning);
    stop(late);
}

#[test]
fn settings_that_are_outdated_or_early_give_way_to_the_record() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    stage.switch_with(stage.import(PINS));
    assert_joins(&proxy, stage.proxy(""), "update them");

    let follower = stage.follow(OTHER_PINS, &["remap"]);
    let early = stage.cluster_proxy(OTHER_PINS);
    let writers = Writers::start([&proxy, &early]);
    stage.switch_with(follower);
    writers.finish_without_errors([&proxy, &early]);
    assert_joins(&proxy, early, "they apply after the switch");
    assert_joins(&proxy, stage.cluster_proxy(PINS), "update them");
    assert_joins(&proxy, stage.proxy(PINS), "update them");

    let follower = stage.export();
    assert_joins(&proxy, stage.proxy(PINS), "they apply after the switch");
    stage.switch_with(follower);
    assert_joins(&proxy, stage.cluster_proxy(PINS), "update them");
    assert_joins(&proxy, stage.cluster_proxy(OTHER_PINS), "update them");
}

#[test]
fn a_proxy_that_starts_in_the_middle_of_a_switch_takes_part() {
    let mut tour = Tour::new(Stage::new(), 0);
    for step in [Step::Paused, Step::Committed] {
        let run = tour.hold_at(step);
        let launcher = Proxy::launcher(&tour.stage.cluster).config(format!("{QUICK}{PINS}"));
        let late = launcher.args(["--source", &tour.stage.address()]).spawn();
        let mut client = late.client();
        client.send("INCR job:late:count");
        assert!(client.is_silent_for(Duration::from_millis(300)));
        tour.release();
        tour.complete(run);
        assert_eq!(client.reply(), 1);
        assert_eq!(tour.proxies[0].client().ok("GETDEL job:late:count"), "1");
        stop(late);
    }
}

/// A proxy with `source`, whose only way to the cluster is stalled until it has been sent a write.
fn assert_waits_for_cluster(stage: &Stage, proxy: &Proxy) {
    let relay = Relay::to(stage.cluster.address(0));
    relay.stall();
    let launcher = Launcher::new().seed(relay.address()).config(format!("{QUICK}{PINS}"));
    let late = launcher.args(["--source", &stage.address()]).spawn();
    let mut client = late.client();
    client.send("INCR job:late:count");
    eventually("it has read the server's record", || late.log().contains("has recorded"));
    assert!(client.is_silent_for(Duration::from_millis(200)));
    relay.resume();
    assert_eq!(client.reply(), 1);
    assert_eq!(proxy.client().ok("GET job:late:count"), "1");
    stop(late);
}

#[test]
fn a_proxy_that_starts_while_an_end_is_down_never_serves_the_old_copy() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    stage.switch_with(stage.import(PINS));
    stage.switch_with(stage.follow(OTHER_PINS, &["remap"]));
    assert_waits_for_cluster(&stage, &proxy);
    stage.source.kill();
    assert_joins(&proxy, stage.proxy(PINS), "update them");
}

#[test]
fn the_target_of_an_export_is_not_served_from_before_the_switch() {
    let stage = Stage::new();
    let proxy = stage.cluster_proxy(PINS);
    let _follower = stage.export();
    assert_waits_for_cluster(&stage, &proxy);
}

/// Cuts `away` off, switches without it, and lets it come back with writes waiting.
fn switch_without(stage: &Stage, follower: Slotmux, relays: &[&Relay], proxies: [&Proxy; 2]) {
    let [proxy, away] = proxies;
    let ending = format!(
        ":{}",
        serde_json::from_str::<serde_json::Value>(&away.http_get("/fleet").body).unwrap()["id"]
            .as_str()
            .unwrap()
    );
    let mut subscriber = away.client();
    subscriber.ok("SUBSCRIBE news");
    let mut clients = [(); 4].map(|()| away.client());
    let is_its = move |it: &Traffic| memchr::memmem::find(it.opening, ending.as_bytes()).is_some();
    for relay in relays {
        relay.stall_if(is_its.clone());
        relay.cut_connections();
    }
    eventually("it has noticed", || away.log().contains("WARN"));
    clients.iter_mut().for_each(|client| client.send("INCR job:away:count"));
    stage.switch_with(follower);
    relays.iter().for_each(|relay| relay.resume());
    let acknowledged = clients.iter_mut().map(Client::reply).filter(|it| !it.is_error()).count();
    let total = proxy.client().ok("INCRBY job:away:count 0");
    assert_eq!(total, acknowledged as i64);
    subscriber.replies_until_closed();
    assert_says(&away.log(), "out of touch");
    Writers::start(proxies).finish_without_errors(proxies);
}

#[test]
fn a_proxy_that_was_cut_off_from_an_import_writes_nothing_to_the_source() {
    let stage = Stage::new();
    let nodes = [0, 1, 2].map(|node| stage.cluster.put_behind_relay(node));
    let (proxy, source) = (stage.proxy(PINS), Relay::to(stage.source.address()));
    let launcher = Launcher::new().seed(nodes[0].address()).config(format!("{QUICK}{PINS}"));
    let away = launcher.args(["--source", &source.address().to_string()]).workers(2).start();
    let relays = Vec::from_iter(nodes.iter().chain([&source]));
    switch_without(&stage, stage.import(PINS), &relays, [&proxy, &away]);
}

#[test]
fn a_proxy_that_was_cut_off_from_a_remap_writes_no_old_names() {
    let stage = Stage::new();
    let nodes = [0, 1, 2].map(|node| stage.cluster.put_behind_relay(node));
    let launcher = Launcher::new().seed(nodes[0].address()).config(format!("{QUICK}{PINS}"));
    let (proxy, away) = (stage.cluster_proxy(PINS), launcher.workers(2).start());
    let follower = stage.follow(OTHER_PINS, &["remap"]);
    switch_without(&stage, follower, &nodes.each_ref(), [&proxy, &away]);
}

#[test]
fn a_reload_after_a_switch_changes_nothing() {
    let stage = Stage::new();
    let source = format!("source: '{}'\n", stage.address());
    let outdated = format!("{QUICK}{source}{PINS}");
    let proxy = Proxy::launcher(&stage.cluster).config(&outdated).workers(2).start();
    let other = stage.proxy(PINS);
    let (writers, mut reloads) = (Writers::start([&proxy, &other]), 0);
    stage.go_round(|switch| {
        switch();
        for settings in [&outdated, &format!("{QUICK}{OTHER_PINS}")] {
            std::fs::write(proxy.config_path(), settings).unwrap();
            proxy.signal(libc::SIGHUP);
            reloads += 1;
            proxy.wait_for_metric("slotmux_reloads_total", &[("result", "ok")], reloads);
            writers.wait_for_progress();
        }
    });
    writers.finish_without_errors([&proxy, &other]);
}
