//! One round: clients work while events strike, and then the data is read back and checked.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;

use super::atomic::{CLIENTS, Library, Transactions};
use super::clients::Stage;
use super::history::{Action, History, as_logged};
use super::listeners::KINDS;
use super::nemesis::{Event, Nemesis};
use super::workloads::{CAST, Keys, SHELF_PREFIX, on_shelf};
use crate::faults::Bus;
use crate::support::*;

/// A move that a killed proxy left unfinished is finished by another within a minute.
const RESCUE_TIME: Duration = Duration::from_secs(75);
/// A subscriber that has not heard the end after this long has gone deaf.
const FAREWELL_TIME: Duration = Duration::from_secs(20);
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
        let (library, mut transactions) = (&Library::new(seed), Vec::new());
        stage.dead_proxies.lock().unwrap().clear();
        stage.is_over.store(false, Relaxed);
        thread::scope(|scope| {
            let clients = (0..CAST.len()).map(|client| {
                let rng = rng.fork();
                scope.spawn(move || stage.play(client, keys, rng))
            });
            let clients: Vec<_> = clients.collect();
            let listeners = KINDS.iter().flat_map(|&kind| [(kind, 0), (kind, 1)]);
            let listeners = listeners.map(|(kind, place)| {
                let rng = rng.fork();
                scope.spawn(move || stage.listen(kind, place, keys, rng))
            });
            let listeners: Vec<_> = listeners.collect();
            let transactors = Vec::from_iter((0..CLIENTS.len()).map(|client| {
                let rng = rng.fork();
                scope.spawn(move || library.play(stage, client, rng))
            }));
            // The atomic keys have few slots, which should get a third of the events.
            let busy_slots =
                keys.all().iter().map(slot_of).chain(library.slots().repeat(7)).collect();
            let mut nemesis = Nemesis {
                cluster,
                bus,
                stage,
                history: &mut history,
                rng,
                busy_slots,
                moved_slots: 0,
            };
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
            transactions.extend(transactors.into_iter().flat_map(|it| it.join().unwrap()));
            let deadline = Instant::now() + FAREWELL_TIME;
            while !listeners.iter().all(|it| it.is_finished()) && Instant::now() < deadline {
                stage.bid_farewell(keys);
                thread::sleep(Duration::from_millis(100));
            }
            history.subscriptions =
                listeners.into_iter().flat_map(|it| it.join().unwrap()).collect();
        });
        self.let_rescuers_finish();
        history.transactions =
            Transactions::read_back(transactions, &self.stage.proxies.read().unwrap()[0]);
        history.remains = self.contents(&keys.all());
        self.read_back_overwritten(&mut history);
        let mut client = self.stage.proxies.read().unwrap()[0].client();
        let names = client.ok(format!("KEYS *:{seed}:*")).texts();
        client.ok(Command::new("DEL").args(names));
        Round { history, unplanned_failovers }
    }

    /// Returns when no move is left that could still land.
    fn let_rescuers_finish(&self) {
        let deadline = Instant::now() + RESCUE_TIME;
        loop {
            let ledgers_on = |node| self.cluster.client(node).ok("KEYS __slotmux:moves*").texts();
            let ledgers: Vec<_> = self.cluster.masters().into_iter().flat_map(ledgers_on).collect();
            if ledgers.is_empty() {
                return;
            }
            assert!(Instant::now() < deadline, "moves were never finished: {ledgers:?}");
            // A proxy that starts looks for unfinished moves at once.
            self.stage.replace_proxy(&self.cluster, 1, |_| {});
            thread::sleep(Duration::from_secs(2));
        }
    }

    fn read_back_overwritten(&self, history: &mut History) {
        let mut by_slot = BTreeMap::<u16, Vec<&String>>::new();
        for write in history.operations.iter().filter(|it| it.action == Action::Overwrite) {
            by_slot.entry(slot_of(&write.keys[0])).or_default().push(&write.keys[0]);
        }
        for keys in by_slot.into_values() {
            let values = self.cluster.client_for(keys[0]).ok(Command::new("MGET").args(&keys));
            for (key, value) in keys.into_iter().zip(values.items()).filter(|it| !it.1.is_nil()) {
                history.remains.insert(key.clone(), vec![value.text()]);
            }
        }
    }

    fn contents(&self, keys: &[String]) -> BTreeMap<String, Vec<String>> {
        let read = |key: &String| {
            let mut node = self.cluster.client_for(key);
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
        keys.iter().map(|key| (key.clone(), read(key))).collect()
    }
}
