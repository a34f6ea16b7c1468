//! Moves and gathers that go on after others have written their keys.

use std::thread;
use std::time::Duration;

use super::gate::{DELIVER, Gated};
use super::{assert_nothing_is_left, ledgers, rescue, stored_keys};
use crate::support::*;

/// Longer than a command may take before it counts as held up, even on a loaded machine.
const HELD_UP: Duration = Duration::from_millis(2500);

/// What is done before a move from `S` to `D`, the move, what is done after its interruption, what
/// the two keys hold in the end, and what is stranded.
type Case = (&'static str, &'static str, &'static str, [&'static str; 2], &'static str);

const RESCUED: [Case; 13] = [
    ("SET S old", "RENAME S D", "SET D new", ["", "new"], "old"),
    ("SET S old; SET D was", "RENAME S D", "SET D new", ["", "new"], "old"),
    ("SET S old; SET D was", "RENAME S D", "UNLINK D", ["", ""], "old"),
    ("SET S old; SET D was", "RENAME S D", "EXPIRE D 1000", ["", "was"], "old"),
    ("SET S old; SET D was", "RENAME S D", "SET D was", ["old", "was"], ""),
    ("SET S old; SET D was", "RENAME S D", "SET S new", ["new", "was"], "old"),
    ("SET S old", "RENAME S D", "SET S new", ["new", "old"], ""),
    ("SET S old", "RENAMENX S D", "SET D new; DEL S", ["", "new"], "old"),
    ("RPUSH S 1 2; RPUSH D 0", "LMOVE S D LEFT RIGHT", "RPUSH D 3", ["2", "0 3 1"], ""),
    ("RPUSH S 1 2; RPUSH D 0", "LMOVE S D LEFT RIGHT", "DEL D", ["1 2", ""], ""),
    ("RPUSH S 1 2", "LMOVE S D LEFT RIGHT", "SET D new; DEL S", ["", "new"], "1"),
    ("SADD S 1; SADD D 1 2", "SMOVE S D 1", "SREM D 1", ["1", "2"], ""),
    ("SADD S 1; SADD D 2", "SMOVE S D 1", "DEL D", ["1", ""], ""),
];

fn spell(template: &str, number: usize) -> Vec<String> {
    let word = |word| match word {
        "S" => format!("{{a}}{number}"),
        "D" => format!("{{b}}{number}"),
        _ => String::from(word),
    };
    template.split("; ").map(|it| Vec::from_iter(it.split(' ').map(word)).join(" ")).collect()
}

fn content(client: &mut Client, key: &str) -> String {
    match client.ok(["TYPE", key]).text().as_str() {
        "none" => String::new(),
        "string" => client.ok(["GET", key]).text(),
        "list" => client.ok(["LRANGE", key, "0", "-1"]).texts().join(" "),
        _ => client.ok(["SMEMBERS", key]).texts().join(" "),
    }
}

fn contents(client: &mut Client, number: usize) -> [String; 2] {
    ["a", "b"].map(|tag| content(client, &format!("{{{tag}}}{number}")))
}

fn stranded(cluster: &Cluster) -> Vec<String> {
    let keys = stored_keys(cluster, "*stranded*");
    let mut values: Vec<_> =
        keys.iter().map(|key| content(&mut cluster.client_for(key), key)).collect();
    values.sort();
    values
}

/// Each case's command is stopped just before it writes its destination, and then the others write.
fn interrupt(
    cluster: &Cluster,
    cases: &[Case],
    step: usize,
    start: impl Fn() -> Gated,
) -> Vec<(Gated, Client)> {
    let mut stopped = Vec::new();
    let direct = |command: String| {
        let key = command.split(' ').nth(1).unwrap().to_string();
        cluster.client_for(key).ok(command);
    };
    for (number, (before, command, after, ..)) in cases.iter().enumerate() {
        let gated = start();
        spell(before, number).into_iter().for_each(direct);
        let mover = gated.run_up_to(step, &spell(command, number)[0]);
        spell(after, number).into_iter().for_each(direct);
        stopped.push((gated, mover));
    }
    stopped
}

#[track_caller]
fn assert_ends(cluster: &Cluster, proxy: &Proxy, cases: &[Case]) {
    for (number, case) in cases.iter().enumerate() {
        assert_eq!(contents(&mut proxy.client(), number), case.3, "{case:?}");
    }
    let mut expected: Vec<_> =
        cases.iter().map(|case| case.4).filter(|it| !it.is_empty()).collect();
    expected.sort();
    assert_eq!(stranded(cluster), expected);
}

#[test]
fn a_rescuer_undoes_no_later_write() {
    let cluster = Cluster::start();
    let stopped = interrupt(&cluster, &RESCUED, DELIVER, || Gated::start(&cluster));
    stopped.iter().for_each(|(gated, _)| gated.proxy.kill());
    let rescuer = rescue(&cluster);
    assert_ends(&cluster, &rescuer, &RESCUED);
    for key in stored_keys(&cluster, "*stranded*") {
        eventually("the log names the key", || rescuer.log().contains(&key));
    }
    stopped.iter().for_each(|(gated, _)| gated.open());
    assert_ends(&cluster, &rescuer, &RESCUED);
}

#[test]
fn the_delivery_of_a_dead_proxy_undoes_no_later_write() {
    let cluster = Cluster::start();
    let cases = &RESCUED[..5];
    for (gated, _) in interrupt(&cluster, cases, DELIVER, || Gated::start(&cluster)) {
        gated.proxy.kill();
        gated.open();
    }
    assert_ends(&cluster, &rescue(&cluster), cases);
}

#[test]
fn a_slow_command_yields_to_a_later_write() {
    let moves: [Case; 4] = [
        ("SET S old", "RENAME S D", "SET D new", ["old", "new"], ""),
        ("SET S old; SET D was", "RENAME S D", "SET D was", ["old", "was"], ""),
        ("SET S old", "RENAME S D", "SET D new; DEL D", ["old", ""], ""),
        ("SET S old; SET D was", "RENAME S D", "GET D", ["", "old"], ""),
    ];
    let gathers: [Case; 4] = [
        ("SET S old", "COPY S D REPLACE", "SET D new", ["old", "new"], ""),
        ("SADD S 1; SADD D 2", "SUNIONSTORE D S", "DEL D", ["1", ""], ""),
        ("SADD S 1; SADD D 1", "SINTERSTORE D D S", "SADD D 2", ["1", "1 2"], ""),
        ("SADD S 1; SADD D 2", "SUNIONSTORE D S", "SCARD D", ["1", "1"], ""),
    ];
    for (cases, step) in [(moves, DELIVER), (gathers, 0)] {
        let cluster = Cluster::start();
        let mut stopped = interrupt(&cluster, &cases, step, || Gated::start(&cluster));
        thread::sleep(HELD_UP);
        for (number, (gated, client)) in stopped.iter_mut().enumerate() {
            gated.open();
            let reply = client.reply();
            assert_eq!(reply.is_error(), number < 3, "{:?}: {reply:?}", cases[number]);
            assert!(number == 3 || reply.error().contains("did not run"), "{reply:?}");
        }
        assert_ends(&cluster, &stopped[0].0.proxy, &cases);
        assert_nothing_is_left(&cluster);
    }
}

#[test]
fn a_slow_rename_yields_on_nodes_without_watch_too() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER default -watch -memory");
    let cases: [Case; 2] = [
        ("SET S old; SET D was", "RENAME S D", "SET D new", ["old", "new"], ""),
        ("SET S old; SET D was", "RENAME S D", "GET D", ["", "old"], ""),
    ];
    let mut stopped = interrupt(&cluster, &cases, DELIVER, || Gated::start(&cluster));
    thread::sleep(HELD_UP);
    stopped.iter().for_each(|(gated, _)| gated.open());
    assert!(stopped[0].1.reply().error().contains("did not run"));
    assert_eq!(stopped[1].1.reply(), "OK");
    assert_ends(&cluster, &stopped[0].0.proxy, &cases);
}

#[test]
fn a_move_whose_hold_expires_changes_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 300ms}");
    let mut client = proxy.client();
    client.pipeline(["RPUSH a x", "EXPIREAT a 4000000000"]);
    let _migration = cluster.begin_migration(slot_of("b"), 1);
    for command in ["RENAME a b", "RENAMENX a b", "LMOVE a b LEFT LEFT"] {
        let reply = client.call(command);
        assert!(reply.error().contains("did not run"), "{command}: {reply:?}");
        assert_eq!(client.call("EXPIRETIME a"), 4_000_000_000, "{command}");
        assert_nothing_is_left(&cluster);
    }
}

#[test]
fn a_move_that_a_migration_stops_halfway_is_called_off() {
    let cluster = Cluster::start();
    let gated = Gated::launch(&cluster, Proxy::launcher(&cluster), "hold: 100ms");
    let mut client = gated.proxy.client();
    client.pipeline(["SET a old EXAT 4000000000"]);
    let mut mover = gated.run_up_to(DELIVER, "RENAME a b");
    let migration = cluster.begin_migration(slot_of("b"), 1);
    gated.open();
    let reply = mover.reply();
    assert!(reply.error().contains("did not run"), "{reply:?}");
    migration.finish();
    assert_eq!(client.pipeline(["EXPIRETIME a", "EXISTS b"]), [4_000_000_000, 0]);
}

#[test]
fn commands_at_their_usual_speed_share_a_destination() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    thread::scope(|scope| {
        for number in 0..3 {
            let mut client = proxy.client();
            scope.spawn(move || {
                for _ in 0..20 {
                    client.ok(format!("SET {{a}}{number} x"));
                    client.ok(format!("COPY {{a}}{number} b REPLACE"));
                    client.ok(format!("RENAME {{a}}{number} b"));
                }
            });
        }
    });
    assert_eq!(stored_keys(&cluster, "{a}*"), [""; 0]);
    assert_eq!(proxy.client().call("GET b"), "x");
}

#[test]
#[ignore = "needs the previous release"]
fn moves_that_the_previous_release_left_are_finished_safely() {
    let cases: [Case; 4] = [
        ("SET S old", "RENAME S D", "SET D new", ["", "new"], "old"),
        ("SET S old", "RENAME S D", "GET D", ["", "old"], ""),
        ("RPUSH S 1 2", "LMOVE S D LEFT RIGHT", "RPUSH D 3", ["2", "3 1"], ""),
        ("SADD S 1 2", "SMOVE S D 1", "SET D new", ["1 2", "new"], ""),
    ];
    let cluster = Cluster::start();
    let released = || Gated::launch(&cluster, Launcher::released().seed(cluster.address(0)), "");
    let stopped = interrupt(&cluster, &cases, DELIVER, released);
    stopped.iter().for_each(|(gated, _)| gated.proxy.kill());
    let rescuer = rescue(&cluster);
    stopped.iter().for_each(|(gated, _)| gated.open());
    assert_ends(&cluster, &rescuer, &cases);
}

#[test]
#[ignore = "needs the previous release"]
fn the_previous_release_leaves_a_newer_move_alone() {
    let cluster = Cluster::start();
    let cases = &RESCUED[..1];
    interrupt(&cluster, cases, DELIVER, || Gated::start(&cluster))[0].0.proxy.kill();
    let reads = cluster.calls("hmget");
    let released = Launcher::released().seed(cluster.address(0)).start();
    eventually("its rescuer has read the intent", || cluster.calls("hmget") > reads);
    released.client().ok("GET a");
    assert_eq!(ledgers(&cluster).len(), 1);
    assert_ends(&cluster, &rescue(&cluster), cases);
}
