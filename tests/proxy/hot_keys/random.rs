//! Readers and writers of counters on several proxies, while copies vanish and slots move.
//!
//! A counter's value is its version. A read is held against the writes that were acknowledged
//! before it was sent, so no check depends on how fast anything runs.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::deaf_relay::DeafRelays;
use super::*;

const KEYS: [&str; 3] = ["a", "{c}:tagged", "hash"];
const STALENESS: Duration = Duration::from_secs(1);
/// Writers keep step with the readers, as a key that changes too often would not be spread.
const MOST_READS_BETWEEN_WRITES: u64 = 4000;
const MIGRATIONS: usize = 6;
/// The least that happens before each migration.
const SPREAD_READS: f64 = 1500.0;
const ROUND: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Promise {
    /// The key exists, and holds nothing that was not written.
    RealValue,
    /// A write that this proxy has acknowledged is seen.
    OwnProxy,
    /// A read sees the write before it in its pipeline.
    OwnPipeline,
    /// Any write is seen once its invalidation has arrived.
    Invalidation,
    /// Any write is seen after `max_staleness`.
    Staleness,
}

struct Write {
    acknowledged: Instant,
    /// `None` for a write straight to the cluster.
    proxy: Option<usize>,
    version: i64,
}

#[derive(Default)]
struct History {
    writes: [Mutex<Vec<Write>>; KEYS.len()],
    /// An example of each promise that was broken.
    broken: Mutex<BTreeMap<Promise, String>>,
    reads: AtomicU64,
    is_over: AtomicBool,
}

impl History {
    fn record(&self, key: usize, proxy: Option<usize>, version: i64) {
        let write = Write { acknowledged: Instant::now(), proxy, version };
        self.writes[key].lock().unwrap().push(write);
    }

    fn newest(&self, key: usize, counts: impl Fn(&Write) -> bool) -> i64 {
        let writes = self.writes[key].lock().unwrap();
        writes.iter().filter(|write| counts(write)).map(|write| write.version).max().unwrap_or(1)
    }

    fn let_reads_pass(&self, random: &mut Rng) {
        let goal = self.reads.load(SeqCst) + random.u64(..MOST_READS_BETWEEN_WRITES);
        eventually("the readers get on", || {
            self.reads.load(SeqCst) >= goal || self.is_over.load(SeqCst)
        });
    }

    fn require(&self, promise: Promise, is_kept: bool, example: impl FnOnce() -> String) {
        if !is_kept {
            self.broken.lock().unwrap().entry(promise).or_insert_with(example);
        }
    }
}

/// Ends the other threads when one ends, as it does if it panics.
struct Ending<'a>(&'a History);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn increment(key: usize) -> Command {
    match KEYS[key] {
        "hash" => "HINCRBY hash version 1".into(),
        key => ["INCR", key].into(),
    }
}

fn read(key: usize, random: &mut Rng) -> Command {
    match (KEYS[key], random.bool()) {
        ("hash", true) => "HGET hash version".into(),
        ("hash", false) => "HMGET hash none version".into(),
        (key, true) => ["GET", key].into(),
        (key, false) => ["MGET", "none", key].into(),
    }
}

fn version_in(reply: &Value) -> Option<i64> {
    match reply {
        Value::Array(items) => version_in(items.last()?),
        Value::Bulk(_) => reply.text().parse().ok(),
        _ => None,
    }
}

fn keep_reading(history: &History, proxy: usize, mut client: Client, mut random: Rng) {
    let _ending = Ending(history);
    let mut key = 0;
    while !history.is_over.load(SeqCst) {
        if random.u8(..16) == 0 {
            key = random.usize(..KEYS.len());
        }
        let sent = Instant::now();
        let mut floors = vec![
            (Promise::OwnProxy, history.newest(key, |write| write.proxy == Some(proxy))),
            (Promise::Staleness, history.newest(key, |it| it.acknowledged + STALENESS < sent)),
        ];
        // After a script, a slot's keys are not spread until the pending invalidations are in.
        if random.u8(..16) == 0 {
            floors.push((Promise::Invalidation, history.newest(key, |_| true)));
            let tag = String::from_utf8(slotmux::keyspace::tag_for_slot(slot_of(KEYS[key])).into());
            client.ok(["EVAL", "return 1", "1", &format!("{{{}}}", tag.unwrap())]);
        }
        let replies = client.pipeline((0..BATCH).map(|_| read(key, &mut random)));
        history.reads.fetch_add(replies.len() as u64, SeqCst);
        // Each of the three writers may have one write that is not yet recorded.
        let ceiling = history.newest(key, |_| true) + 3;
        for reply in replies {
            let version = version_in(&reply).filter(|version| *version <= ceiling);
            history.require(Promise::RealValue, version.is_some(), || format!("{reply:?}"));
            for &(promise, floor) in &floors {
                let example = || format!("{} was {reply:?} after {floor}", KEYS[key]);
                history.require(promise, version.is_none_or(|it| it >= floor), example);
            }
        }
    }
}

fn keep_writing(history: &History, proxy: usize, mut client: Client, mut random: Rng) {
    let _ending = Ending(history);
    while !history.is_over.load(SeqCst) {
        let key = random.usize(..KEYS.len());
        client.send_all([increment(key), read(key, &mut random)]);
        let version = client.reply().integer();
        history.record(key, Some(proxy), version);
        let reply = client.reply();
        let example = || format!("{} was {reply:?} after {version}", KEYS[key]);
        history.require(Promise::OwnPipeline, version_in(&reply) >= Some(version), example);
        history.let_reads_pass(&mut random);
    }
}

fn keep_writing_directly(history: &History, cluster: &Cluster, mut random: Rng) {
    let _ending = Ending(history);
    let mut nodes = [0, 1, 2].map(|node| cluster.client(node));
    while !history.is_over.load(SeqCst) {
        let key = random.usize(..KEYS.len());
        let mut reply = nodes[0].call(increment(key));
        while let Value::Error(redirect) = &reply {
            let is_target = |node: &usize| redirect.ends_with(&cluster.address(*node).to_string());
            let target = &mut nodes[(0..3).find(is_target).expect(redirect)];
            if redirect.starts_with("ASK") {
                target.ok("ASKING");
            }
            reply = target.call(increment(key));
        }
        history.record(key, None, reply.integer());
        history.let_reads_pass(&mut random);
    }
}

/// Runs until enough has happened and `is_enough` agrees, and returns the broken promises.
fn run(
    cluster: &Cluster,
    mode: &str,
    more_settings: &str,
    is_enough: impl Fn(&History) -> bool,
) -> BTreeMap<Promise, String> {
    let settings =
        format!("{more_settings}hot_keys: {{mode: {mode}, always: ['*'], max_staleness: 1s}}");
    let proxies = [0, 1].map(|_| Proxy::launcher(cluster).config(&settings).workers(2).start());
    let (history, mut random) = (&History::default(), Rng::with_seed(3));
    proxies[0].client().pipeline((0..KEYS.len()).map(increment));
    let source = [("source", if mode == "cache" { "cache" } else { "copy" })];
    thread::scope(|scope| {
        let _ending = Ending(history);
        for (number, proxy) in proxies.iter().enumerate() {
            for protocol in Protocol::BOTH {
                let (client, random) = (proxy.client().speaking(protocol), random.fork());
                scope.spawn(move || keep_reading(history, number, client, random));
            }
            let (client, random) = (proxy.client(), random.fork());
            scope.spawn(move || keep_writing(history, number, client, random));
        }
        let direct = random.fork();
        scope.spawn(|| keep_writing_directly(history, cluster, direct));

        let spread_reads = || -> f64 {
            proxies.iter().map(|it| it.metric("slotmux_hot_key_reads_total", &source)).sum()
        };
        for round in 0..MIGRATIONS {
            let (goal, began) = (spread_reads() + SPREAD_READS, Instant::now());
            eventually("more reads are spread", || {
                (began.elapsed() > ROUND && spread_reads() > goal) || history.is_over.load(SeqCst)
            });
            delete_copies(cluster);
            // In turn, a slot with a key and one with copies.
            let slot = match round % 2 {
                0 => slot_of(KEYS[random.usize(..KEYS.len())]),
                _ => cluster.slots_of(random.usize(..3))[0],
            };
            cluster.move_slot(slot, (cluster.owner(slot) + random.usize(1..3)) % 3);
        }
        eventually("the run has shown enough", || is_enough(history));
    });
    std::mem::take(&mut history.broken.lock().unwrap())
}

#[test]
fn every_promise_holds() {
    for mode in SPREADING_MODES {
        assert_eq!(run(&Cluster::start(), mode, "", |_| true), BTreeMap::new(), "{mode}");
    }
}

#[test]
fn without_invalidations_that_promise_breaks_and_no_other() {
    for mode in SPREADING_MODES {
        let cluster = Cluster::start();
        let relays = DeafRelays::before(&cluster);
        let has_failed = |history: &History| !history.broken.lock().unwrap().is_empty();
        let broken = run(&cluster, mode, &relays.settings(), has_failed);
        assert!(broken.keys().eq([&Promise::Invalidation]), "{mode}: {broken:?}");
    }
}
