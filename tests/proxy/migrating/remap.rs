//! Keys that other `keyspace` settings stored.

use super::*;

/// Runs commands on the owners of their keys, as a client from before the pins would.
fn store(cluster: &Cluster, commands: impl IntoIterator<Item: Into<Command>>) {
    let commands: Vec<Command> = commands.into_iter().map(Into::into).collect();
    // The masters that do not own a key answer MOVED.
    for master in cluster.masters() {
        cluster.client(master).pipeline(&commands);
    }
}

fn pinned(cluster: &Cluster) -> Client {
    cluster.client_for("{jobs}")
}

#[test]
fn check_reports_hidden_keys_and_a_dry_run_changes_nothing() {
    let cluster = Cluster::start();
    store(&cluster, ["SET job:1 a", "SET other b", "SET __slotmux:2:{0ays}a c"]);
    let before = stored_names(&cluster);

    run(&cluster, NO_PINS, &["check"], 0);
    let check = run(&cluster, PINS, &["check"], 1);
    assert_says(&check, "keyspace.pins hides 2 keys");
    assert_says(&check, "slotmux remap");

    let plan = run(&cluster, PINS, &["remap"], 0);
    for line in ["Would move: 2 keys", "\"job:1\" in database 0", "\"a\" in database 2", "--apply"]
    {
        assert_says(&plan, line);
    }
    assert_eq!(stored_names(&cluster), before);

    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 0), "Moved: 2 keys");
    assert_eq!(stored_names(&cluster), ["__slotmux:{jobs}:0:job:1", "__slotmux:{q}:2:a", "other"]);
    run(&cluster, PINS, &["check"], 0);
    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 0), "Nothing to do");
}

#[test]
fn every_type_keeps_its_value_and_time_to_live_as_a_pin_is_added_renamed_and_removed() {
    let cluster = Cluster::start();
    store(&cluster, samples());
    let before = stored_names(&cluster);
    for settings in [PINS, &PINS.replace("jobs", "renamed"), NO_PINS] {
        let output = run(&cluster, settings, &["remap", "--apply", "--force"], 0);
        assert_says(&output, &format!("Moved: {SAMPLE_KEYS} keys"));
        assert_has_samples(&mut Proxy::with_config(&cluster, settings).client());
    }
    assert_eq!(stored_names(&cluster), before);
}

#[test]
fn a_different_value_under_the_new_name_is_a_conflict_and_both_stay() {
    let cluster = Cluster::start();
    let many = || (0..1200).map(|n| format!("member-{n}"));
    let fill = |command: &str, last: &str| Command::new(command).args(many()).args(["x", last]);
    store(&cluster, ["SET job:text old", "SET job:type old", "SET job:free 1"]);
    store(&cluster, [fill("HSET job:hash", "old"), fill("SADD job:set", "old")]);
    pinned(&cluster).pipeline([
        Command::new("SET __slotmux:{jobs}:0:job:text new"),
        Command::new("SADD __slotmux:{jobs}:0:job:type old"),
        fill("HSET __slotmux:{jobs}:0:job:hash", "new"),
        fill("SADD __slotmux:{jobs}:0:job:set", "new"),
    ]);
    assert_says(&run(&cluster, PINS, &["remap"], 0), "unless the values are the same: 4 keys");

    let output = run(&cluster, PINS, &["remap", "--apply"], 1);
    for line in ["Moved: 1 key\n", "both kept: 4 keys", "\"job:text\" in database 0"] {
        assert_says(&output, line);
    }
    assert_eq!(cluster.client_for("job:text").call("GET job:text"), "old");
    assert_eq!(pinned(&cluster).call("GET __slotmux:{jobs}:0:job:text"), "new");
    assert_eq!(stored_names(&cluster).len(), 9);
}

#[test]
fn a_run_that_stopped_between_copying_and_deleting_is_finished_by_the_next() {
    let cluster = Cluster::start();
    store(&cluster, samples());
    cluster.on_every_node("ACL SETUSER limited on >pw ~* &* +@all -eval");
    let limited = format!("{{{PINS}, cluster: {{username: limited, password: pw}}}}");
    assert_says(&run(&cluster, &limited, &["remap", "--apply"], 1), "NOPERM");
    assert!(stored_names(&cluster).len() > SAMPLE_KEYS);

    let output = run(&cluster, PINS, &["remap", "--apply"], 0);
    assert_says(&output, &format!("Moved: {SAMPLE_KEYS} keys"));
    assert_eq!(stored_names(&cluster).len(), SAMPLE_KEYS);
    assert_has_samples(&mut Proxy::with_config(&cluster, PINS).client());
}

#[test]
fn killing_it_again_and_again_loses_nothing() {
    const KEYS: usize = 6000;
    let cluster = Cluster::start();
    store(&cluster, (0..KEYS).map(|n| format!("SET job:{n} {n}")));
    let moved = || pinned(&cluster).ok("KEYS __slotmux:{jobs}*").items().len();
    for _ in 0..4 {
        let (before, run) = (moved(), launcher(&cluster, PINS, &["remap", "--apply"]).run());
        eventually("it has made progress", || moved() > before || !run.is_running());
        run.kill();
    }
    run(&cluster, PINS, &["remap", "--apply"], 0);
    let values =
        pinned(&cluster).pipeline((0..KEYS).map(|n| format!("GET __slotmux:{{jobs}}:0:job:{n}")));
    assert!(values.iter().enumerate().all(|(n, value)| value.text() == n.to_string()));
    assert_eq!(stored_names(&cluster).len(), KEYS);
}

#[test]
fn a_lost_reply_to_restore_is_no_conflict() {
    let cluster = Cluster::start();
    store(&cluster, ["SET job:1 a"]);
    let relay = cluster.put_behind_relay(cluster.owner_of_key("{jobs}"));
    relay.drop_reply_to("RESTORE");
    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 0), "Moved: 1 key");
    assert_eq!(stored_names(&cluster), ["__slotmux:{jobs}:0:job:1"]);
}

#[test]
fn a_write_to_the_old_name_during_the_move_is_kept() {
    let cluster = Cluster::start();
    let target = cluster.owner_of_key("{jobs}");
    let mut names = (0..).map(|n| format!("job:{n}"));
    let key = names.find(|name| cluster.owner_of_key(name) != target).unwrap();
    cluster.client_for(&key).ok(["SET", &key, "first"]);
    pinned(&cluster).ok("CLIENT PAUSE 120000 WRITE");
    let remap = launcher(&cluster, PINS, &["remap", "--apply"]).run();
    eventually("the key has been dumped", || cluster.calls("dump") == 1);
    cluster.client_for(&key).ok(["SET", &key, "second"]);
    pinned(&cluster).ok("CLIENT UNPAUSE");

    assert_eq!(remap.wait_for_exit().code(), Some(1));
    assert_says(&remap.output(), "Written to while being moved");
    assert_eq!(cluster.client_for(&key).call(["GET", &key]), "second");
}

#[test]
fn a_full_shard_stops_the_run_and_the_keys_stay() {
    let cluster = Cluster::start();
    store(&cluster, ["SET job:1 a"]);
    pinned(&cluster).ok("CONFIG SET maxmemory 1");
    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 1), "OOM");
    assert_eq!(stored_names(&cluster), ["job:1"]);
}

#[test]
fn a_run_during_a_migration_asks_to_be_repeated() {
    let cluster = Cluster::start();
    let migration = cluster.begin_migration(slot_of("a"), 0);
    assert_says(&run(&cluster, PINS, &["remap", "--apply"], 1), "run it again");
    migration.finish();
    run(&cluster, PINS, &["remap", "--apply"], 0);
}

#[test]
fn keys_of_a_database_that_is_no_longer_offered_are_reported_and_left() {
    let cluster = Cluster::start();
    store(&cluster, ["SET __slotmux:9:{0ays}a 1"]);
    let settings = "keyspace: {databases: 4}";
    assert_says(&run(&cluster, settings, &["check"], 1), "keyspace.databases hides 1 key,");
    assert_says(&run(&cluster, settings, &["remap", "--apply"], 1), "\"a\" in database 9");
    assert_eq!(stored_names(&cluster), ["__slotmux:9:{0ays}a"]);
}
