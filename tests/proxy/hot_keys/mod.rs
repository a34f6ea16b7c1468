//! Hot keys: detection, copies, the cache, and what they promise.

mod cache;
mod coherence;
mod combining;
mod copies;
mod deaf_relay;
mod detection;
mod late_news;
mod limited_nodes;
mod random;

use serde_json::Value as Json;

use crate::support::*;

const SPREADING_MODES: [&str; 2] = ["copies", "cache"];
const BATCH: usize = 60;

/// Every key is hot from its first read, and time alone outdates nothing within a test.
fn eager(mode: &str) -> String {
    format!("hot_keys: {{mode: {mode}, always: ['*'], max_staleness: 1h}}")
}

fn report(proxy: &Proxy) -> Json {
    serde_json::from_str(&proxy.http_get("/hotkeys").body).unwrap()
}

/// What `/hotkeys` says about a key; null if it is not listed.
fn row(proxy: &Proxy, key: &str) -> Json {
    let report = report(proxy);
    let row = report["keys"].as_array().unwrap().iter().find(|row| row["key"] == key);
    row.cloned().unwrap_or_default()
}

/// Sends a read many times in one pipeline. The replies must agree.
#[track_caller]
fn read_batch(client: &mut Client, read: impl Into<Command>) -> Value {
    let read = read.into();
    let mut replies = client.pipeline([&read; BATCH]);
    replies.dedup();
    assert_eq!(replies.len(), 1, "{read:?} gave {replies:?}");
    replies.remove(0)
}

/// Repeats a read until the key's owner serves at most a third of a batch, and returns the reply.
#[track_caller]
fn spread(cluster: &Cluster, client: &mut Client, key: &str, read: impl Into<Command>) -> Value {
    let (read, owner) = (read.into(), cluster.owner_of_key(key));
    let calls = || cluster.calls_on(owner, &read.word(0).to_lowercase());
    wait_for(&format!("{read:?} is spread"), || {
        let before = calls();
        let reply = client.pipeline([&read; BATCH]).pop();
        reply.filter(|_| calls() - before <= BATCH as u64 / 3)
    })
}

/// Keeps reading until `/hotkeys` gives a reason that contains `words` for leaving the key alone.
#[track_caller]
fn wait_for_reason(proxy: &Proxy, key: &str, words: &str, mut load: impl FnMut()) {
    eventually(&format!("the reason for {key} says {words:?}"), || {
        load();
        row(proxy, key)["reason"].as_str().is_some_and(|reason| reason.contains(words))
    });
}

/// The names of the copies that a node holds.
fn copies_on(cluster: &Cluster, node: usize) -> Vec<String> {
    cluster.client(node).ok("KEYS *:__slotmux:*").texts()
}

/// Returns how many there were. A copy in a slot that is moving may escape.
fn delete_copies(cluster: &Cluster) -> usize {
    let delete_on = |node| {
        let deletions = copies_on(cluster, node).into_iter().map(|name| ["DEL".into(), name]);
        cluster.client(node).pipeline(deletions).iter().filter(|reply| **reply == 1).count()
    };
    cluster.running_nodes().into_iter().map(delete_on).sum()
}
