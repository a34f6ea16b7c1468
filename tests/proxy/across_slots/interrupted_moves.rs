//! Moves that another proxy finishes.

use super::gate::{DELIVER, Gated, STEPS, TAKE};
use super::{rescue, scratch_keys};
use crate::support::*;

/// How to fill the source `S`, the move to `D`, how to read either, and what the two hold before
/// and after the move.
struct Kind {
    fill: &'static str,
    command: &'static str,
    read: &'static str,
    before: [&'static str; 2],
    after: [&'static str; 2],
}

const LIST: Kind = Kind {
    fill: "RPUSH S 1 2",
    command: "LMOVE S D LEFT RIGHT",
    read: "LRANGE K 0 -1",
    before: ["1 2", ""],
    after: ["2", "1"],
};
const SET: Kind = Kind { fill: "SADD S 1 2", command: "SMOVE S D 1", read: "SMEMBERS K", ..LIST };
const KEY: Kind = Kind { command: "RENAME S D", after: ["", "1 2"], ..LIST };

/// One move, on keys of its own.
struct Case<'a> {
    kind: &'a Kind,
    step: usize,
    gated: Gated,
    mover: Client,
}

impl<'a> Case<'a> {
    fn stopped_before(cluster: &Cluster, kind: &'a Kind, step: usize) -> Self {
        let gated = Gated::start(cluster);
        gated.proxy.client().ok(spell(kind.fill, step));
        let mover = gated.run_up_to(step, &spell(kind.command, step));
        Self { kind, step, gated, mover }
    }

    fn contents(&self, client: &mut Client) -> [String; 2] {
        let read = |key| spell(&self.kind.read.replace(" K", key), self.step);
        [" S", " D"].map(|key| client.ok(read(key)).texts().join(" "))
    }
}

fn spell(template: &str, step: usize) -> String {
    template.replace(" S", &format!(" {{a}}{step}")).replace(" D", &format!(" {{b}}{step}"))
}

#[track_caller]
fn assert_only_expiring_notes_are_left(cluster: &Cluster) {
    for key in scratch_keys(cluster) {
        assert!(key.contains("}permit:") || key.contains("}ticket:"), "{key}");
        assert_ne!(cluster.client_for(&key).call(["TTL", &key]), -1, "{key}");
    }
}

fn kill_at_every_step(kind: &Kind) {
    let cluster = Cluster::start();
    let cases: Vec<_> = (0..STEPS)
        .map(|step| Case::stopped_before(&cluster, kind, step))
        .inspect(|case| case.gated.proxy.kill())
        .collect();
    let rescuer = rescue(&cluster);
    let mut client = rescuer.client();
    for case in &cases {
        let expected = if case.step > TAKE { kind.after } else { kind.before };
        assert_eq!(case.contents(&mut client), expected, "killed before step {}", case.step);
    }
    assert_only_expiring_notes_are_left(&cluster);

    // What the dead proxies had sent arrives after all, and brings back nothing that was consumed.
    client.ok(Command::new("DEL").args((0..STEPS).map(|step| format!("{{b}}{step}"))));
    for case in &cases {
        case.gated.open();
        let source = if case.step > TAKE { kind.after[0] } else { kind.before[0] };
        assert_eq!(case.contents(&mut client), [source, ""], "step {} came late", case.step);
    }
}

#[test]
fn lmove_survives_a_kill_at_every_step() {
    kill_at_every_step(&LIST);
}

#[test]
fn brpoplpush_survives_a_kill_at_every_step() {
    kill_at_every_step(&Kind { command: "BRPOPLPUSH S D 0", after: ["1", "2"], ..LIST });
}

#[test]
fn smove_survives_a_kill_at_every_step() {
    kill_at_every_step(&SET);
}

#[test]
fn rename_survives_a_kill_at_every_step() {
    kill_at_every_step(&KEY);
}

#[test]
fn renamenx_survives_a_kill_at_every_step() {
    kill_at_every_step(&Kind { command: "RENAMENX S D", ..KEY });
}

#[test]
fn a_refused_move_survives_a_kill_at_every_later_step() {
    let cluster = Cluster::start();
    for step in DELIVER..STEPS {
        let case = Case::stopped_before(&cluster, &LIST, DELIVER);
        let (source, destination) = (format!("{{a}}{DELIVER}"), format!("{{b}}{DELIVER}"));
        cluster.client_for("b").ok(["SET", &destination, "taken"]);
        case.gated.advance(step - DELIVER);
        case.gated.proxy.kill();
        let rescuer = rescue(&cluster);
        let mut client = rescuer.client();
        assert_eq!(client.call(["LRANGE", &source, "0", "-1"]).texts(), ["1", "2"], "step {step}");
        assert_eq!(client.call(["DEL", &source, &destination]), 2);
        assert_only_expiring_notes_are_left(&cluster);
    }
}

#[test]
fn a_slow_mover_and_its_rescuer_deliver_once_and_the_client_gets_its_reply() {
    let cluster = Cluster::start();
    let cases: Vec<_> =
        (0..STEPS).map(|step| Case::stopped_before(&cluster, &LIST, step)).collect();
    let rescuer = rescue(&cluster);
    cases.iter().for_each(|case| case.gated.open());
    for mut case in cases {
        assert_eq!(case.mover.reply(), "1", "step {}", case.step);
        assert_eq!(case.contents(&mut rescuer.client()), LIST.after, "step {}", case.step);
    }
}

#[test]
fn a_move_is_finished_after_all_of_its_keys_have_migrated() {
    let cluster = Cluster::start();
    let case = Case::stopped_before(&cluster, &KEY, DELIVER);
    case.gated.proxy.kill();
    for key in scratch_keys(&cluster) {
        cluster.move_slot(slot_of(&key), 1);
    }
    let rescuer = rescue(&cluster);
    assert_eq!(case.contents(&mut rescuer.client()), KEY.after);
    rescuer.wait_for_metric("slotmux_cross_slot_rescued_moves_total", &[], 1);
}

#[test]
fn a_move_is_finished_after_both_of_its_masters_have_failed_over() {
    let cluster = Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..Default::default() });
    let case = Case::stopped_before(&cluster, &LIST, DELIVER);
    case.gated.proxy.kill();
    for key in ["a", "b"] {
        cluster.failover(cluster.replicas_of(cluster.owner_of_key(key))[0]);
    }
    assert_eq!(case.contents(&mut rescue(&cluster).client()), LIST.after);
}

#[test]
fn a_move_in_the_documented_format_is_finished_and_one_of_another_version_is_left() {
    let cluster = Cluster::start();
    let ledger = String::from_utf8(slotmux::keyspace::own_key(15360, "moves", b"")).unwrap();
    let mut node = cluster.client_for("a");
    for start in ["1", "2 none", "3 none"] {
        let (version, id) = (&start[..1], start[..1].repeat(32));
        let intent = Command::from(format!("{start} LMOVE a b LEFT LEFT")).encode();
        node.ok(Command::from(["HSET", &ledger, &id]).arg(intent));
        node.ok(format!("RPUSH __slotmux:across:{{0ays}}staged:{id} version{version}"));
    }
    let rescuer = Proxy::start(&cluster);
    rescuer.wait_for_metric("slotmux_cross_slot_rescued_moves_total", &[], 2);
    assert_eq!(rescuer.client().call("SORT b ALPHA").texts(), ["version1", "version2"]);
    assert_eq!(node.call(["HKEYS", &ledger]).texts(), ["3".repeat(32)]);
}
