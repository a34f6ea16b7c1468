//! One round: clients work while events strike, and then the data is read back and checked.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;

use super::checker::{Checker, Violation};
use super::clients::Stage;
use super::history::{History, as_logged};
use super::nemesis::{Event, Nemesis};
use super::workloads::{CAST, Keys, MOVING, SHELF_PREFIX, on_shelf};
use crate::faults::Bus;
use crate::support::*;

/// A move that a killed proxy left unfinished is finished by another within a minute.
const RESCUE_TIME: Duration = Duration::from_secs(75);
/// How much of each node's log is shown after a failure.
const LOG_LINES: usize = 40;

pub struct Arena {
    stage: Stage,
    cluster: Cluster,
    bus: Bus,
}

pub struct Round {
    pub history: History,
    pub unplanned_failovers: usize,
}

impl Drop for Arena {
    fn drop(&mut self) {
        let nodes = if thread::panicking() { self.cluster.running_nodes() } else { Vec::new() };
        for node in nodes {
            let log = self.cluster.server(node).log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
            eprintln!("--- log of node {} ---\n{tail}", self.cluster.address(node));
        }
    }
}

impl Arena {
    pub fn new(cluster: Cluster) -> Self {
        Self { stage: Stage::new(&cluster), cluster, bus: Bus::default() }
    }

    pub fn play(&mut self, seed: u64, events: &[Event], interval: Duration) -> Round {
        let Self { stage, cluster, bus } = self;
        let (stage, keys, mut rng) = (&*stage, Keys { round: seed }, Rng::with_seed(seed));
        let (mut history, mut unplanned_failovers) = (History::default(), 0);
        stage.dead_proxies.lock().unwrap().clear();
        stage.is_over.store(false, Relaxed);
        thread::scope(|scope| {
            let clients = (0..CAST.len()).map(|client| {
                let rng = rng.fork();
                scope.spawn(move || stage.play(client, keys, rng))
            });
            let clients: Vec<_> = clients.collect();
            let busy_slots = keys.all().iter().map(slot_of).collect();
            let mut nemesis =
                Nemesis { cluster, bus, stage, history: &mut history, rng, busy_slots };
            // The scope waits for the clients, so they must be stopped whatever happens.
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                stage.hurried(|| thread::sleep(interval));
                for &event in events {
                    println!("{} {event:?}", as_logged(Instant::now()));
                    unplanned_failovers += usize::from(!nemesis.unleash(event));
                    thread::sleep(interval);
                }
            }));
            stage.is_over.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
            history.operations = clients.into_iter().flat_map(|it| it.join().unwrap()).collect();
        });
        self.read_back(&mut history, &keys.all());
        let shelves = history.remains.iter().filter(|(key, _)| key.starts_with(SHELF_PREFIX));
        let shelved = shelves.flat_map(|(key, tokens)| tokens.iter().map(|it| on_shelf(key, it)));
        let clean_up = Command::new("DEL").args(keys.all()).args(shelved);
        self.stage.proxies.read().unwrap()[0].client().ok(clean_up);
        Round { history, unplanned_failovers }
    }

    fn read_back(&self, history: &mut History, keys: &[String]) {
        let deadline = Instant::now() + RESCUE_TIME;
        let owners: Vec<_> = keys.iter().map(|key| self.cluster.owner_of_key(key)).collect();
        loop {
            history.remains = self.contents(keys, &owners);
            // A move that is finished between two of the reads looks lost or doubled too.
            let may_heal = |(violation, evidence): &(Violation, String)| {
                matches!(violation, Violation::Lost | Violation::Doubled)
                    && MOVING.iter().any(|family| evidence.contains(family))
            };
            if !Checker::check(history).findings.iter().any(may_heal) || Instant::now() > deadline {
                return;
            }
            // A proxy that starts looks for unfinished moves at once.
            self.stage.replace_proxy(&self.cluster, 1);
            thread::sleep(Duration::from_secs(1));
        }
    }

    fn contents(&self, keys: &[String], owners: &[usize]) -> BTreeMap<String, Vec<String>> {
        let read = |key: &String, owner| {
            let mut node = self.cluster.client(owner);
            if key.starts_with(SHELF_PREFIX) {
                let names = node.ok(["KEYS", &on_shelf(key, "*")]).texts();
                let values = node.pipeline(names.iter().map(|name| ["GET", name]));
                return values.iter().filter(|it| !it.is_nil()).map(Value::text).collect();
            }
            match node.ok(["TYPE", key]).text().as_str() {
                "string" => vec![node.ok(["GET", key]).text()],
                "set" => node.ok(["SMEMBERS", key]).texts(),
                _ => node.ok(["LRANGE", key, "0", "-1"]).texts(),
            }
        };
        keys.iter().zip(owners).map(|(key, owner)| (key.clone(), read(key, *owner))).collect()
    }
}
