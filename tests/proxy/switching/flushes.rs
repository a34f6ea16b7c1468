//! FLUSHALL deletes the records of a switch along with the keys.

use super::steps::{Step, Tour};
use super::writers::Writers;
use super::*;

fn fillers(proxy: &Proxy) -> usize {
    proxy.client().ok("KEYS job:*:filler").items().len()
}

fn flush_directly(stage: &Stage, at_server: bool) {
    match at_server {
        true => drop(Client::of_server(&stage.source).ok("FLUSHALL")),
        false => stage.cluster.on_every_node("FLUSHALL"),
    }
}

/// An import at one step, or with `SLOTMUX_TEST_ALL_STEPS` at all of them.
fn steps(usual: &[Step]) -> Vec<Step> {
    if std::env::var_os("SLOTMUX_TEST_ALL_STEPS").is_some() { &Step::ALL } else { usual }.into()
}

#[test]
fn a_flush_of_the_destination_before_the_commit_loses_nothing() {
    for switches in [0, 2] {
        for step in steps(&[Step::Paused]).into_iter().filter(|it| *it < Step::Committed) {
            println!("{step:?} after {switches} switches");
            let mut tour = Tour::new(Stage::new(), switches);
            let writers = Writers::start(&tour.proxies[..2]);
            let run = tour.hold_at(step);
            flush_directly(&tour.stage, switches == 2);
            tour.release();
            tour.complete(run);
            writers.finish_without_errors(&tour.proxies);
            assert_eq!(fillers(&tour.proxies[2]), 600);
        }
    }
}

/// Whether it comes before the switch or after it, all proxies must agree afterwards.
fn walk(usual: &[Step], flush: impl Fn(&Tour) -> Option<Client>) {
    let shift = std::env::var("SLOTMUX_TEST_ALL_STEPS").map_or(0, |it| it.parse().unwrap());
    let mut tour = Tour::new(Stage::new(), shift);
    for step in steps(usual) {
        println!("{step:?} in {}", tour.route());
        tour.proxies[0].client().ok("SET job:0:filler x");
        let run = tour.hold_at(step);
        let flusher = flush(&tour);
        tour.release();
        flusher.into_iter().for_each(|mut client| assert_eq!(client.reply(), "OK"));
        let writers = Writers::start(&tour.proxies);
        tour.complete(run);
        let late = tour.stage.proxy(PINS);
        writers.finish_without_errors(tour.proxies.iter().chain([&late]));
        assert_eq!(fillers(&late), 0);
        late.signal(libc::SIGTERM);
        late.wait_for_exit();
    }
}

#[test]
fn a_flush_through_a_proxy_stays_done() {
    walk(&[Step::Paused, Step::Armed, Step::Tidying], |tour| {
        let mut client = tour.proxies[0].client();
        client.send("FLUSHALL");
        Some(client)
    });
}

#[test]
fn a_flush_of_both_ends_leaves_the_proxies_together() {
    walk(&[Step::Committed, Step::Committed, Step::Paused], |tour| {
        [true, false].into_iter().for_each(|at_server| flush_directly(&tour.stage, at_server));
        None
    });
}

#[test]
fn a_flush_after_a_switch_sends_no_proxy_back() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    stage.go_round(|switch| {
        switch();
        proxy.client().ok("FLUSHALL");
        let late = stage.proxy(PINS);
        Writers::start([&proxy, &late]).finish_without_errors([&proxy, &late]);
        late.signal(libc::SIGTERM);
        late.wait_for_exit();
    });
}
