//! What the workers share for commands across slots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use dashmap::DashMap;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::lines::Lines;
use crate::advice::Ties;
use crate::cluster::{Account, Accounts};
use crate::execute::log_limit::LogLimit;
use crate::metrics::Metrics;

/// The destinations that one process watches, each on a connection. Further commands do without.
const MAX_WATCHES: usize = 32;
const TAGGED_BYTES: usize = 32 << 10;

pub struct State {
    pub(super) lines: Lines,
    /// Keys that clients keep together by hash tags. A pin on only some of them would part them.
    pub(super) tagged: Mutex<Ties>,
    pub(super) watches: Arc<Semaphore>,
    /// The memory that large work takes on each node, and that small work takes in the proxy.
    pub(super) nodes: Accounts,
    pub(super) small: Arc<Account>,
    /// How often large work has given its memory back.
    pub(super) vacated: AtomicU64,
    /// This proxy's moves that have ended in some way, and so may have left something behind.
    pub(super) ended_moves: AtomicU64,
    pub emulations: LoggedCounter,
    pub refusals: LoggedCounter,
    pub copied_bytes: IntCounter,
    pub waiters: IntGauge,
    pub rescued_moves: IntCounter,
    pub stranded_moves: IntCounter,
}

impl State {
    /// A new waiter's place in every line.
    pub fn next_waiter(&self) -> u64 {
        self.lines.next_number()
    }

    pub fn new(metrics: &Metrics) -> Self {
        let logged = |name, help| LoggedCounter {
            counts: metrics.counters(name, help, &["command"]),
            examples: DashMap::new(),
            log_limit: LogLimit::default(),
        };
        Self {
            lines: Lines::default(),
            tagged: Mutex::new(Ties::new(TAGGED_BYTES, |(), ()| {})),
            watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            nodes: Accounts::default(),
            small: Arc::default(),
            vacated: AtomicU64::new(0),
            ended_moves: AtomicU64::new(0),
            emulations: logged(
                "cross_slot_emulations_total",
                "Commands with keys in several slots that ran in steps rather than atomically.",
            ),
            refusals: logged(
                "cross_slot_refusals_total",
                "Commands with keys in several slots that were refused with CROSSSLOT.",
            ),
            copied_bytes: metrics.counter(
                "cross_slot_copied_bytes_total",
                "Bytes of values that emulated commands copied from one slot to another.",
            ),
            waiters: metrics.gauge(
                "cross_slot_waiters",
                "Clients that are blocked in a command with keys in several slots.",
            ),
            rescued_moves: metrics.counter(
                "cross_slot_rescued_moves_total",
                "Moves between slots that were left halfway and that this proxy finished.",
            ),
            stranded_moves: metrics.counter(
                "cross_slot_stranded_moves_total",
                "Moved or popped values that no key would take. The log says where they are.",
            ),
        }
    }
}

/// Counts by command, and keeps a recent example of each.
pub struct LoggedCounter {
    counts: IntCounterVec,
    examples: DashMap<String, Example>,
    log_limit: LogLimit,
}

#[derive(Clone, Serialize)]
pub struct Example {
    pub keys: Vec<String>,
    pub advice: String,
}

impl LoggedCounter {
    /// Calls `log` if a log line is due, and keeps the example that it returns.
    pub fn count(&self, command: &str, log: impl FnOnce() -> Example) {
        if self.log_limit.admits(command) {
            self.examples.insert(command.into(), log());
        }
        self.counts.with_label_values(&[command]).inc();
    }

    pub fn examples(&self) -> BTreeMap<String, Example> {
        self.examples.iter().map(|it| (it.key().clone(), it.value().clone())).collect()
    }
}
