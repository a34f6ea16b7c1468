//! What a move asks of the nodes, and what its client waits for.

use super::gate::{DELIVER, Gated};
use super::{assert_nothing_is_left, ledgers};
use crate::support::*;

#[test]
fn scripts_go_by_digest_where_the_nodes_allow_it() {
    let both = Differential::with_config(
        "keyspace: {pins: [{name: p, prefixes: ['pin:']}, {name: g, groups: ['group:*:']}]}",
    );
    let mut pair = both.connect(Protocol::Resp2);
    let mut move_ten = |database, source, destination| {
        pair.check(format!("SELECT {database}"));
        for number in 0..10 {
            pair.check(format!("RPUSH {source} {number}"));
            pair.check(format!("LMOVE {source} {destination} LEFT RIGHT"));
        }
        pair.check_data();
    };
    move_ten(1, "a", "b");
    let [by_body, by_digest] = ["eval", "evalsha"].map(|it| both.cluster.calls(it));
    assert!(by_body < 15 && by_digest >= 27, "{by_body} EVAL, {by_digest} EVALSHA");
    both.cluster.on_every_node("SCRIPT FLUSH");
    move_ten(1, "a", "b");
    move_ten(0, "pin:1", "group:1:a");
    both.cluster.on_every_node("ACL SETUSER default -evalsha");
    move_ten(1, "a", "b");
    assert_nothing_is_left(&both.cluster);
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
