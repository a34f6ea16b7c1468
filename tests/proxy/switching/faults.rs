//! Each process is killed or frozen at each step of a switch.
//!
//! A test tries a few cases. With `SLOTMUX_TEST_ALL_STEPS` set to 0, 1 or 2 it tries all, and that
//! number decides which of them meet an import, a remap and an export.

use std::time::{Duration, Instant};

use super::steps::Step::{Armed, Committed, Copying, Paused, Tidying};
use super::steps::{LAST_SLOT, Run, Step, Tour};
use super::writers::Writers;
use super::*;

const KILL: i32 = libc::SIGKILL;
const FREEZE: i32 = libc::SIGSTOP;

#[derive(Clone, Copy, Debug)]
enum Victim {
    Follower,
    Switch,
    Proxy,
    MasterOf(u16),
}

fn walk(victim: Victim, usual: &[(Step, i32)]) {
    let shift = std::env::var("SLOTMUX_TEST_ALL_STEPS").ok().map(|it| it.parse().unwrap());
    let all = Vec::from_iter(Step::ALL.into_iter().flat_map(|it| [(it, KILL), (it, FREEZE)]));
    let stage = match victim {
        Victim::MasterOf(_) => Stage::with_replicas(),
        _ => Stage::new(),
    };
    let mut tour = Tour::new(stage, shift.unwrap_or(0));
    for &(step, signal) in if shift.is_some() { &all } else { usual } {
        println!("{victim:?} gets signal {signal} at {step:?} in {}", tour.route());
        let writers = Writers::start(&tour.proxies[..2]);
        let run = tour.hold_at(step);
        strike(&mut tour, &run, &writers, victim, signal);
        println!("{:#?}", tour.complete(run));
        let errors = writers.finish(&tour.proxies);
        let is_expected = |error: &String| match victim {
            Victim::Proxy => signal == KILL && error.starts_with("Err("),
            Victim::MasterOf(_) => error.contains("unknown"),
            _ => false,
        };
        assert!(errors.iter().all(is_expected), "{errors:?}");
    }
}

/// Releases the step too, and returns when the victim can run again.
fn strike(tour: &mut Tour, run: &Run, writers: &Writers, victim: Victim, signal: i32) {
    let (process, witness): (&Slotmux, _) = match victim {
        Victim::Follower => (&run.follower, &run.switch),
        Victim::Switch => (&run.switch, &run.follower),
        Victim::Proxy => (&tour.proxies[0], &run.switch),
        Victim::MasterOf(slot) => return strike_master(tour, writers, slot, signal),
    };
    match signal {
        KILL => process.kill(),
        _ if process.is_running() => process.signal(signal),
        _ => {}
    }
    tour.release();
    if signal == FREEZE && process.is_running() {
        // Long enough for its notice, its request or its entry to lapse.
        let end = Instant::now() + Duration::from_secs(8);
        eventually("the others have gone on", || !witness.is_running() || Instant::now() > end);
        process.signal(libc::SIGCONT);
    } else if matches!(victim, Victim::Proxy) {
        tour.proxies[0] = tour.stage.proxy(PINS);
    }
}

fn strike_master(tour: &Tour, writers: &Writers, slot: u16, signal: i32) {
    let cluster = &tour.stage.cluster;
    let (master, server) = (cluster.owner(slot), cluster.server(cluster.owner(slot)));
    cluster.wait_until_replicated(master);
    writers
        .forgive_around(|| if signal == KILL { server.kill() } else { server.freeze().unwrap() });
    tour.release();
    cluster.wait_until_known(cluster.owner(slot));
    // Requests that wait for the old master are given up before it can run them.
    writers.wait_for_progress();
    if signal == KILL { server.restart() } else { server.thaw() }.unwrap();
    cluster.client(master).ok("ACL SETUSER default +@all");
    eventually("the old master is a replica", || !cluster.masters().contains(&master));
    cluster.wait_until_in_sync(master);
    cluster.wait_until_known(master);
}

#[test]
fn the_follower_is_killed_or_frozen() {
    walk(Victim::Follower, &[(Committed, KILL), (Tidying, KILL), (Paused, FREEZE)]);
}

#[test]
fn slotmux_switch_is_killed_or_frozen() {
    walk(Victim::Switch, &[(Armed, KILL), (Paused, FREEZE), (Copying, KILL)]);
}

#[test]
fn a_proxy_is_killed_or_frozen() {
    walk(Victim::Proxy, &[(Paused, KILL), (Committed, FREEZE), (Committed, KILL)]);
}

#[test]
fn the_master_of_slot_0_is_killed_or_frozen() {
    walk(Victim::MasterOf(0), &[(Committed, KILL), (Paused, FREEZE)]);
}

#[test]
fn the_master_of_the_last_slot_is_killed_or_frozen() {
    walk(Victim::MasterOf(LAST_SLOT), &[(Copying, KILL), (Committed, KILL)]);
}

/// A frozen follower that is still connected would call a switch off.
fn freeze_and_disconnect(tour: &Tour, follower: &Slotmux) {
    follower.signal(FREEZE);
    for node in tour.stage.cluster.masters() {
        let mut node = tour.stage.cluster.client(node);
        for line in node.ok("CLIENT LIST").text().lines().filter(|it| it.contains("-follower")) {
            node.ok(["CLIENT", "KILL", "ID", &line.split(' ').next().unwrap()["id=".len()..]]);
        }
    }
    tour.release();
}

/// The notice of a later follower would end it before it could do harm.
fn thaw_alone(tour: &Tour, follower: &Slotmux) {
    eventually("the notice has lapsed", || {
        let now = tour.stage.cluster.client(0).ok("TIME").texts()[0].parse::<i64>().unwrap();
        tour.stage.board("notice")["until"].as_i64() < Some(now * 1000)
    });
    follower.signal(libc::SIGCONT);
    follower.wait_for_exit();
}

#[test]
fn a_follower_that_thaws_after_another_has_switched_writes_nothing() {
    let tour = Tour::new(Stage::new(), 0);
    let Run { follower: frozen, switch } = tour.hold_at(Armed);
    switch.kill();
    freeze_and_disconnect(&tour, &frozen);
    tour.stage.switch_with(tour.stage.import(PINS));
    let mut client = tour.proxies[0].client();
    assert_eq!(client.ok("DEL job:0:filler"), 1);
    thaw_alone(&tour, &frozen);
    assert_says(&frozen.output(), "by another process");
    assert_eq!(client.ok("EXISTS job:0:filler"), 0);
}

#[test]
fn a_follower_does_not_obey_a_request_to_the_one_before_it() {
    let tour = Tour::new(Stage::new(), 0);
    let (follower, mut node) = (tour.stage.import(PINS), tour.stage.cluster.client(0));
    let key = node.ok("KEYS __slotmux:keyspace:*switch").texts().remove(0);
    let request =
        r#"{"id":"a","follower":"b","until":99999999999999,"max_pause_ms":2000,"force":true}"#;
    node.ok(["HSET", &key, "request", request]);
    let renewed = || tour.stage.board("notice")["until"].as_i64().unwrap();
    let seen = renewed();
    eventually("it has read the request for a second", || renewed() > seen + 1000);
    assert_eq!(tour.stage.board("notice")["call"].as_i64(), None);
    assert!(!follower.output().contains("Comparing"), "{}", follower.output());
    tour.stage.switch_with(follower);
}

#[test]
fn a_clean_up_that_thaws_after_the_way_back_deletes_nothing() {
    let tour = Tour::new(Stage::new(), 1);
    let frozen = tour.hold_at(Tidying).follower;
    freeze_and_disconnect(&tour, &frozen);
    tour.stage.switch_with(tour.stage.follow(PINS, &["remap"]));
    thaw_alone(&tour, &frozen);
    assert_eq!(tour.proxies[0].client().ok("KEYS job:*").items().len(), 600);
}
