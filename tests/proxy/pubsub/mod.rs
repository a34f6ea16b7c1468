//! Pub/sub, keyspace notifications and client-side caching.

mod after_writes;
mod channels;
mod cluster_events;
mod gaps;
mod key_events;
mod managed;
mod migrations;
mod redirect;
mod scale;
mod tracking;
mod users;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::support::*;

/// A frame as one line of words, whatever its protocol.
fn line(frame: &Value) -> String {
    match frame {
        Value::Array(items) | Value::Push(items) => {
            items.iter().map(line).collect::<Vec<_>>().join(" ")
        }
        Value::Integer(number) => number.to_string(),
        nil if nil.is_nil() => "nil".into(),
        Value::Error(text) => text.clone(),
        text => text.text(),
    }
}

#[track_caller]
fn next_line(client: &mut Client) -> String {
    line(&client.push())
}

/// The next frames, sorted: those that come from different nodes have no order.
#[track_caller]
fn next_lines(client: &mut Client, count: usize) -> Vec<String> {
    let mut lines: Vec<_> = (0..count).map(|_| next_line(client)).collect();
    lines.sort();
    lines
}

/// Sends a command such as `SUBSCRIBE a b` and reads its confirmations.
#[track_caller]
fn subscribe(client: &mut Client, command: &str) {
    client.send(command);
    let mut words = command.split(' ');
    let kind = words.next().unwrap().to_lowercase();
    for name in words {
        let confirmation = next_line(client);
        assert!(confirmation.starts_with(&format!("{kind} {name} ")), "{confirmation}");
    }
}

#[track_caller]
fn subscriber(proxy: &Proxy, command: &str) -> Client {
    let mut client = proxy.client();
    subscribe(&mut client, command);
    client
}

/// Ends the subscriptions that `command` stands for, and asserts that nothing was left to come.
#[track_caller]
fn assert_drained(client: &mut Client, command: &str) {
    client.send(command);
    let next = next_line(client);
    assert!(next.starts_with(&command.to_lowercase()), "one more frame came: {next}");
}

/// Sends a command that is answered with `frames` pushes to both sides, and compares them.
#[track_caller]
fn check_frames(pair: &mut Pair, command: impl Into<Command>, frames: usize) {
    pair.send(command);
    (0..frames).for_each(|_| drop(pair.check_push()));
}

/// Compares the next frames, in any order.
#[track_caller]
fn check_unordered(pair: &mut Pair, count: usize) {
    let sorted = |client: &mut Client| {
        let mut frames: Vec<_> = (0..count).map(|_| client.push()).collect();
        frames.sort();
        frames
    };
    let expected = sorted(&mut pair.oracle);
    assert_eq!(sorted(&mut pair.proxied), expected, "the proxy is on the left");
}

/// Masters 0 to 2 with replicas 3 to 5.
fn replicated_cluster() -> Cluster {
    let node_timeout = Duration::from_secs(3);
    Cluster::with_plan(ClusterPlan { replicas_per_master: 1, node_timeout, ..Default::default() })
}

/// The connections on a node that subscribe to something.
fn subscribers_on(cluster: &Cluster, node: usize) -> usize {
    cluster.client(node).ok("CLIENT LIST TYPE pubsub").text().lines().count()
}

/// Runs `step` with rising numbers during `event` and a little around it. Returns how often.
fn under_load(mut step: impl FnMut(usize) + Send, event: impl FnOnce()) -> usize {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (is_over, steps) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                step(steps.load(Relaxed));
                steps.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_micros(200));
            }
        });
        let go_on = || {
            let before = steps.load(Relaxed);
            eventually("the load runs", || steps.load(Relaxed) > before + 20);
        };
        go_on();
        event();
        go_on();
    });
    steps.into_inner()
}

fn told_of_gaps(proxy: &Proxy) -> f64 {
    proxy.metric("slotmux_clients_dropped_total", &[("reason", "missed_messages")])
}
