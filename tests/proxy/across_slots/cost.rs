//! What a move asks of the nodes, and what its client waits for.

use super::gate::{DELIVER, Gated};
use super::{assert_nothing_is_left, ledgers};
use crate::support::*;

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
