//! What calls a switch off, and what must not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::writers::Writers;
use super::*;

/// Runs a switch that must be called off while `write` is called again and again.
fn switch_beside(stage: &Stage, mut write: impl FnMut() + Send) -> String {
    let stop = AtomicBool::new(false);
    write();
    let run = std::thread::scope(|scope| {
        scope.spawn(|| {
            let end = std::time::Instant::now() + PATIENCE;
            while !stop.load(Relaxed) && std::time::Instant::now() < end {
                write();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let run = stage.start_switch(&[]);
        run.wait_for_exit();
        stop.store(true, Relaxed);
        run
    });
    assert_says(&run.output(), "called off");
    run.output()
}

#[test]
fn a_client_that_writes_to_the_source_directly() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    let (writers, follower) = (Writers::start([&proxy]), stage.import(PINS));
    let (mut steady, mut count) = (Client::of_server(&stage.source), 0);
    let output = switch_beside(&stage, || count = steady.ok("INCR direct").integer());
    assert_says(&output, &format!("a client at {}", steady.local_address()));
    drop(steady);
    let reconnecting = || count = Client::of_server(&stage.source).ok("INCR direct").integer();
    let output = switch_beside(&stage, reconnecting);
    assert!(output.contains("has just changed") || output.contains("still writes"), "{output}");
    stage.switch_with(follower);
    assert_eq!(proxy.client().ok("GET direct"), count.to_string());
    writers.finish_without_errors([&proxy]);
}

#[test]
fn commands_that_would_be_refused_and_a_denied_client_list_need_force() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    let follower = stage.import(PINS);
    proxy.client().ok(["EVAL", "return 1", "2", "a", "b"]);
    let output = stage.switch(&[], 1);
    ["eval: ", "CROSSSLOT", "--force"].into_iter().for_each(|it| assert_says(&output, it));
    Client::of_server(&stage.source).ok("ACL SETUSER default -client|list");
    assert_says(&stage.switch(&[], 1), "denies CLIENT LIST");
    stage.switch(&["--force"], 0);
    assert!(follower.wait_for_exit().success());
    assert_says(proxy.client().call(["EVAL", "return 1", "2", "a", "b"]).error(), "CROSSSLOT");
}

#[test]
fn a_refusal_that_atomic_keys_have_mended_is_forgotten() {
    let stage = Stage::new();
    let (proxy, script) = (stage.proxy(""), ["EVAL", "return 1", "2", "a", "b"]);
    let follower = stage.import("");
    proxy.client().ok(script);
    assert_says(&stage.switch(&[], 1), "keyspace.atomic");
    std::fs::write(proxy.config_path(), format!("{QUICK}keyspace: {{atomic: all}}")).unwrap();
    proxy.signal(libc::SIGHUP);
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    proxy.client().ok(script);
    stage.switch_with(follower);
    assert_eq!(proxy.client().ok(script), 1);
}

#[test]
fn the_pause_ends_at_its_limit() {
    let stage = Stage::new();
    let proxies = [(); 3].map(|()| stage.proxy(PINS));
    let [first, second, third] = &proxies;
    let (writers, follower) = (Writers::start([first, second]), stage.import(PINS));
    assert_says(&stage.switch(&["--max-pause", "1ms"], 1), "--max-pause");

    second.signal(libc::SIGSTOP);
    let switch = stage.start_switch(&["--max-pause", "500ms"]);
    stage.wait_for_answers("armed", 2);
    third.signal(libc::SIGSTOP);
    second.signal(libc::SIGCONT);
    assert_eq!(switch.wait_for_exit().code(), Some(1));
    assert_says(&switch.output(), "--max-pause");
    writers.wait_for_progress();
    third.signal(libc::SIGCONT);
    stage.switch_with(follower);
    writers.finish_without_errors(&proxies);
}

#[test]
fn one_follower_runs_and_two_switches_make_one() {
    let stage = Stage::new();
    let proxy = stage.proxy(PINS);
    let (writers, follower) = (Writers::start([&proxy]), stage.import(PINS));
    for settings in [PINS, OTHER_PINS] {
        let second = stage.start_follower(settings, &["import", &stage.address()]);
        assert_eq!(second.wait_for_exit().code(), Some(1));
        assert_says(&second.output(), "a follower is running");
    }
    proxy.signal(libc::SIGSTOP);
    let switches = [(); 2].map(|()| stage.start_switch(&[]));
    eventually("both have seen the follower", || switches.iter().all(|it| !it.output().is_empty()));
    proxy.signal(libc::SIGCONT);
    for switch in &switches {
        assert!(switch.wait_for_exit().success(), "{}", switch.output());
    }
    assert!(follower.wait_for_exit().success());
    writers.finish_without_errors([&proxy]);
}

#[test]
#[ignore = "needs the previous release"]
fn a_released_proxy() {
    let stage = Stage::new();
    let proxy = stage.cluster_proxy(PINS);
    let follower = stage.follow(OTHER_PINS, &["remap"]);
    let released = Launcher::released().seed(stage.cluster.address(0)).config(PINS).start();
    let writers = Writers::start([&proxy, &released]);
    assert_says(&stage.switch(&["--force"], 1), "too old to switch");
    // Also when a flush or an eviction has deleted its claim.
    let mut master = stage.cluster.client(0);
    let keys = master.ok("KEYS __slotmux:keyspace:*}").texts();
    master.ok(Command::new("DEL").args(keys));
    assert_says(&stage.switch(&["--force"], 1), "too old to switch");
    writers.finish_without_errors([&proxy, &released]);
    assert!(follower.is_running());
}

#[test]
fn a_slot_that_migrates_does_not() {
    let stage = Stage::new();
    let proxies = [(); 2].map(|()| stage.proxy(PINS));
    let (writers, cluster) = (Writers::start(&proxies), &stage.cluster);
    let next_master = |slot| (cluster.owner(slot) + 1) % 3;
    let follower = stage.import(PINS);
    // Both places of the record end up on one master.
    cluster.move_slot(0, 2);
    let slot = slot_of("jobs");
    let mut migration = cluster.begin_migration(slot, next_master(slot));
    let keys = cluster.client(cluster.owner(slot)).ok(format!("CLUSTER GETKEYSINSLOT {slot} 6"));
    migration.migrate_keys(keys.texts());
    writers.wait_for_progress();
    stage.switch_with(follower);
    let follower = stage.follow(OTHER_PINS, &["remap"]);
    writers.wait_for_progress();
    migration.finish();
    stage.switch_with(follower);
    writers.finish_without_errors(&proxies);
}

#[test]
fn nodes_with_delay_do_not() {
    let stage = Stage::new();
    let relays = [0, 1, 2].map(|node| stage.cluster.put_behind_relay(node));
    let proxies = [(); 2].map(|()| stage.proxy(PINS));
    relays.iter().for_each(|relay| relay.slow_down(Duration::from_millis(20)));
    let (writers, mut subscriber) = (Writers::start(&proxies), proxies[1].client());
    subscriber.ok("SUBSCRIBE news");
    stage.go_round(|switch| switch());
    writers.finish_without_errors(&proxies);
    proxies[0].client().ok("PUBLISH news last");
    assert_eq!(subscriber.reply().texts(), ["message", "news", "last"]);
}

#[test]
fn a_slow_master_of_slot_0_does_not_make_the_copy_start_over() {
    let stage = Stage::new();
    let _proxy = stage.proxy(PINS);
    let follower = stage.import(PINS);
    eventually("the proxy knows of it", || _proxy.http_get("/fleet").body.contains("following"));
    stage.cluster.client(0).ok("CLIENT PAUSE 900");
    stage.cluster.client(0).ok("PING");
    stage.switch(&[], 0);
    assert!(!follower.output().contains("again"), "{}", follower.output());
}
