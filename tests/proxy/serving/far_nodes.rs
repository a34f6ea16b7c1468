//! A client may have more requests in flight when the nodes are far away.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::support::*;

const REQUESTS: i64 = 10_000;
const USUAL_WINDOW: usize = 128;

/// The most requests of a long pipeline that were on their way to a far node and back at once.
fn most_in_flight(config: &str) -> usize {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(cluster.owner_of_key("a"));
    relay.slow_down(Duration::from_millis(5));
    let proxy = Proxy::with_config(&cluster, config);
    let most = Arc::new(AtomicUsize::new(0));
    let seen = most.clone();
    // None of the requests in one read has been answered yet.
    relay.stall_if(move |traffic| {
        seen.fetch_max(memchr::memmem::find_iter(traffic.bytes, "INCR").count(), Relaxed);
        false
    });
    let replies = proxy.client().pipeline((0..REQUESTS).map(|_| "INCR a"));
    assert!(replies.iter().map(Value::integer).eq(1..=REQUESTS));
    most.load(Relaxed)
}

#[test]
fn the_window_grows_with_the_round_trip() {
    let most = most_in_flight("clients: {memory_limit: 2gb}");
    assert!(most > 2 * USUAL_WINDOW, "{most}");
}

#[test]
fn the_window_stays_narrow_when_memory_is_scarce() {
    let most = most_in_flight("clients: {memory_limit: 32mb}");
    assert!((1..=USUAL_WINDOW).contains(&most), "{most}");
}
