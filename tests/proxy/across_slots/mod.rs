//! Commands whose keys are in several slots. Keys `b`, `c` and `a` live on nodes 0, 1 and 2.

mod blocking;
mod cost;
mod gate;
mod gather;
mod hardened;
mod interrupted_moves;
mod late_moves;
mod memory;
mod moves;
mod random;
mod refusals;
mod streams;

use crate::support::*;

/// The keys on the nodes themselves that match a pattern.
fn stored_keys(cluster: &Cluster, pattern: &str) -> Vec<String> {
    let keys_on = |node| cluster.client(node).ok(["KEYS", pattern]).texts();
    cluster.masters().into_iter().flat_map(keys_on).collect()
}

fn scratch_keys(cluster: &Cluster) -> Vec<String> {
    [stored_keys(cluster, "__slotmux:across:*"), ledgers(cluster)].concat()
}

fn ledgers(cluster: &Cluster) -> Vec<String> {
    stored_keys(cluster, "__slotmux:moves:*")
}

/// Starts a proxy, and waits until it has dealt with every intent.
fn rescue(cluster: &Cluster) -> Proxy {
    let proxy = Proxy::start(cluster);
    eventually("the ledgers are empty", || ledgers(cluster).is_empty());
    proxy
}

/// A reply does not wait for a move's clearing up when that is slow.
#[track_caller]
fn assert_nothing_is_left(cluster: &Cluster) {
    eventually("no scratch key is left", || scratch_keys(cluster).is_empty());
}

#[track_caller]
fn wait_for_waiters(proxy: &Proxy, count: usize) {
    proxy.wait_for_metric("slotmux_cross_slot_waiters", &[], count as u64);
}

/// A new client that is blocked in `command`, as the proxy's `number`th waiter.
#[track_caller]
fn blocked(proxy: &Proxy, number: usize, command: &str) -> Client {
    wait_for_waiters(proxy, number - 1);
    let mut client = proxy.client();
    client.send(command);
    wait_for_waiters(proxy, number);
    client
}
