//! `--rate`, and what shows of a follower.

use super::*;
use crate::monitoring::browser::Page;

fn slow_import(scenario: impl Fn(&Proxy, &Slotmux, &Server)) {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let proxy = proxy_of(&source, &cluster, "");
    proxy.client().pipeline((0..20_000).map(|n| format!("SET key:{n} x")));
    let args = ["import", &source.address().to_string(), "--apply", "--follow", "--rate", "100"];
    let (began, follower) = (std::time::Instant::now(), tool(&cluster, "", &args));
    scenario(&proxy, &follower, &source);
    let most = 100 * (began.elapsed().as_secs() + 2);
    assert!(cluster.calls("restore") <= most, "{} keys", cluster.calls("restore"));
}

#[test]
fn progress_shows_in_the_output_and_the_metrics_at_a_limited_rate() {
    slow_import(|proxy, follower, _| {
        eventually("keys are copied", || proxy.metric("slotmux_follow_keys_done", &[]) > 100.0);
        assert_eq!(proxy.metric("slotmux_follow_keys", &[]), 20_000.0);
        assert_eq!(proxy.metric("slotmux_follow_stage", &[("stage", "copying")]), 1.0);
        assert!(proxy.metric("slotmux_follow_seconds_left", &[]) > 10.0);
        assert_eq!(proxy.metric("slotmux_serves_standalone", &[]), 1.0);
        assert_says(&follower.output(), "of 20000 keys");

        proxy.client().pipeline((0..5000).map(|n| format!("SET key:{n} y")));
        eventually("it lags", || proxy.metric("slotmux_follow_lag_seconds", &[]) > 0.2);
        assert!(proxy.metric("slotmux_follow_keys_behind", &[]) > 0.0);
    });
}

#[test]
fn a_frozen_follower_is_cut_off_so_that_the_source_keeps_nothing_for_it() {
    slow_import(|proxy, follower, source| {
        let trackers =
            || Client::of_server(source).ok("INFO clients").field("tracking_clients").unwrap();
        eventually("it runs", || proxy.metric("slotmux_follow_keys_done", &[]) > 0.0);
        assert_eq!(trackers(), "1");
        follower.signal(libc::SIGSTOP);
        eventually("its connection is ended", || trackers() == "0");
        follower.signal(libc::SIGCONT);
        eventually("it starts over", || follower.output().contains("Reading all keys again"));
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_status_page_shows_the_move() {
    slow_import(|proxy, _, _| {
        proxy.client().ok("MSETNX a 1 b 2");
        let mut page = Page::of(proxy);
        page.wait_for("#move-route", "import from the standalone server");
        page.wait_for("#follower", "Copying");
        page.wait_for("#follower", "of 20,00");
        page.wait_for("#would-refuse", "MSETNX");
    });
}

#[test]
fn a_run_without_follow_keeps_to_its_rate_too() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    Client::of_server(&source).pipeline((0..20_000).map(|n| format!("SET key:{n} x")));
    let args = ["import", &source.address().to_string(), "--apply", "--rate", "100"];
    let (began, _import) = (std::time::Instant::now(), tool(&cluster, "", &args));
    eventually("keys are copied", || cluster.calls("restore") >= 50);
    assert!(cluster.calls("restore") <= 100 * (began.elapsed().as_secs() + 2));
}
