//! Clients that never retry, and write down all that happens to them.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::history::{Fate, Id, Operation, is_no_such_key};
use super::workloads::{CAST, Keys, Plan};
use crate::support::*;

/// How stale a hot key may be after a write through the other proxy.
pub const MAX_STALENESS: Duration = Duration::from_secs(1);

/// What the clients share with whoever disturbs them.
pub struct Stage {
    pub proxies: RwLock<Vec<Proxy>>,
    /// Kept for their logs, and so that nothing else takes their ports.
    pub dead_proxies: Mutex<Vec<Proxy>>,
    /// Clients pause between pipelines, except around the moments at which faults strike.
    is_hurried: AtomicBool,
    pub is_over: AtomicBool,
}

impl Stage {
    pub fn new(cluster: &Cluster) -> Self {
        let proxies = (0..2).map(|place| start_proxy(cluster, place)).collect();
        Self {
            proxies: RwLock::new(proxies),
            dead_proxies: Mutex::default(),
            is_hurried: false.into(),
            is_over: false.into(),
        }
    }

    /// Does something while the clients send as fast as they can.
    pub fn hurried<T>(&self, deed: impl FnOnce() -> T) -> T {
        self.is_hurried.store(true, Relaxed);
        thread::sleep(Duration::from_millis(40));
        let result = deed();
        self.is_hurried.store(false, Relaxed);
        result
    }

    /// `aim` waits for the moment at which to kill the old one.
    pub fn replace_proxy(&self, cluster: &Cluster, place: usize, aim: impl FnOnce(&Proxy)) {
        let successor = start_proxy(cluster, place);
        self.hurried(|| {
            aim(&self.proxies.read().unwrap()[place]);
            let victim = std::mem::replace(&mut self.proxies.write().unwrap()[place], successor);
            victim.kill();
            self.dead_proxies.lock().unwrap().push(victim);
        });
    }

    /// Plays the part of `CAST[client]` until the stage is over.
    pub fn play(&self, client: usize, keys: Keys, mut rng: Rng) -> Vec<Operation> {
        let (workload, mut operations) = (CAST[client], Vec::new());
        let keys = keys.of(workload, client);
        for connection in 0.. {
            let mut socket = self.proxies.read().unwrap()[(client + connection) % 2].client();
            let mut is_open = true;
            if rng.bool() {
                is_open = socket.try_call("HELLO 3").is_ok();
            }
            while is_open {
                if self.is_over.load(Relaxed) {
                    return operations;
                }
                let numbers = (operations.len()..).take(rng.usize(1..=workload.longest_pipeline()));
                let ids = numbers.map(|number| Id(client, number));
                let plans = ids.map(|id| (id, workload.plan(id, &keys, &mut rng))).collect();
                is_open = exchange(&mut socket, connection, plans, &mut operations);
                self.pause(&mut rng);
            }
        }
        operations
    }

    pub fn pause(&self, rng: &mut Rng) {
        for _ in 0..rng.u32(1..8) {
            if self.is_hurried.load(Relaxed) {
                return thread::sleep(Duration::from_millis(rng.u64(..8)));
            }
            thread::sleep(Duration::from_millis(35));
        }
    }
}

/// One proxy caches hot keys and has two workers; the other copies them.
fn start_proxy(cluster: &Cluster, place: usize) -> Proxy {
    let (mode, workers) = [("cache", 2), ("copies", 1)][place];
    let settings = format!(
        "cluster: {{hold: 50s, timeout: 40s}}\n\
         keyspace: {{atomic: [{{prefixes: ['{}']}}]}}\n\
         hot_keys: {{mode: {mode}, always: ['{}*'], max_staleness: {}ms}}",
        super::atomic::PREFIX,
        super::workloads::HOT_PREFIX,
        MAX_STALENESS.as_millis(),
    );
    let seed = cluster.address(cluster.running_nodes()[0]);
    let proxy = Launcher::new().seed(seed).config(settings).workers(workers).start();
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    proxy
}

/// Sends one pipeline and records its fate. Returns whether the connection is still usable.
fn exchange(
    socket: &mut Client,
    connection: usize,
    plans: Vec<(Id, Plan)>,
    operations: &mut Vec<Operation>,
) -> bool {
    let commands = plans.iter().flat_map(|(_, plan)| &plan.commands);
    let sent = Instant::now();
    let mut is_open =
        socket.try_send_raw(&commands.flat_map(Command::encode).collect::<Vec<_>>()).is_ok();
    for (id, Plan { action, keys, commands }) in plans {
        let fate = match is_open.then(|| read_fate(socket, commands.len())) {
            Some(Ok(fate)) => fate,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Fate::TimedOut,
            _ => Fate::Disconnected,
        };
        is_open = matches!(fate, Fate::Answered(_) | Fate::Failed(_));
        operations.push(Operation {
            id,
            connection,
            action,
            keys,
            time: sent..=Instant::now(),
            fate,
        });
    }
    is_open
}

fn read_fate(socket: &mut Client, commands: usize) -> io::Result<Fate> {
    let mut replies = (0..commands).map(|_| socket.try_reply()).collect::<io::Result<Vec<_>>>()?;
    let last = replies.pop().unwrap();
    let reply = replies.into_iter().find(|it| *it != "OK" && *it != "QUEUED").unwrap_or(last);
    let parts = match &reply {
        Value::Array(parts) => &parts[..],
        whole => std::slice::from_ref(whole),
    };
    Ok(match parts.iter().find(|part| part.is_error() && !is_no_such_key(part)) {
        Some(error) => Fate::Failed(error.error().into()),
        None => Fate::Answered(reply),
    })
}
