//! What a move asks of the nodes, and what its client waits for.

use super::gate::{DELIVER, Gated};
use super::{assert_nothing_is_left, ledgers, scratch_keys};
use crate::support::*;

#[test]
fn no_client_sees_what_is_yet_to_be_cleared_up() {
    let both = Differential::start();
    let (gated, mut pair) = (Gated::start(&both.cluster), both.connect(Protocol::Resp2));
    pair.check("RPUSH a x");
    let command = "LMOVE a b LEFT LEFT";
    assert_eq!(gated.run_up_to(DELIVER + 1, command).reply(), pair.oracle.call(command));
    pair.check_script("DBSIZE\nRANDOMKEY\nLPOP b\nDBSIZE\nRANDOMKEY\nFLUSHDB");
    gated.open();
    assert_nothing_is_left(&both.cluster);
    pair.check_data();
}

#[test]
fn wait_confirms_a_move_only_when_it_is_cleared_up() {
    let plan = ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() };
    let cluster = Cluster::with_plan(plan);
    let gated = Gated::start(&cluster);
    cluster.client_for("a").ok("RPUSH a x");
    let mut mover = gated.run_up_to(DELIVER + 1, "LMOVE a b LEFT LEFT");
    assert_eq!(mover.reply(), "x");
    assert_eq!(mover.call("WAIT 1 200"), 0);
    gated.open();
    assert_eq!(mover.call("WAIT 1 0"), 1);
    assert_eq!(scratch_keys(&cluster), [""; 0]);
}

#[test]
fn a_proxy_that_is_told_to_stop_clears_up_first() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    cluster.client_for("a").ok("RPUSH a x");
    let mut mover = gated.run_up_to(DELIVER + 1, "LMOVE a b LEFT LEFT");
    assert_eq!(mover.reply(), "x");
    gated.proxy.signal(libc::SIGTERM);
    mover.replies_until_closed();
    gated.advance(1);
    gated.open();
    assert!(gated.proxy.wait_for_exit().success());
    assert_eq!(scratch_keys(&cluster), [""; 0]);
}

#[test]
fn the_intent_is_kept_on_the_sources_node_and_cleared_after_the_reply() {
    let cluster = Cluster::start();
    let gated = Gated::start(&cluster);
    gated.proxy.client().ok("RPUSH a x");
    let mut mover = gated.run_up_to(DELIVER + 1, "LMOVE a b LEFT LEFT");
    assert_eq!(mover.reply(), "x");
    assert_eq!(cluster.owner_of_key(&ledgers(&cluster)[0]), cluster.owner_of_key("a"));
    gated.open();
    assert_nothing_is_left(&cluster);
}
