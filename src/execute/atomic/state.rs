//! What the workers share for atomic keys.

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use tokio::sync::Notify;

use super::commit::turns::Turns;
use crate::execute::log_limit::LogLimit;
use crate::metrics::Metrics;

pub struct State {
    pub(super) turns: Turns,
    pub(super) sweep_is_due: Notify,
    pub(super) log_limit: LogLimit,
    pub in_force: IntGauge,
    pub(super) transactions: IntCounterVec,
    pub(super) waits: IntCounter,
    pub(super) reruns: IntCounterVec,
    pub(super) rescues: IntCounterVec,
    pub(super) copied_bytes: IntCounter,
    pub(super) slow_scripts: IntCounter,
    /// The latest log line about one.
    pub slow_script: parking_lot::Mutex<Option<String>>,
}

impl State {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            turns: Turns::default(),
            sweep_is_due: Notify::new(),
            log_limit: LogLimit::default(),
            in_force: metrics.gauge(
                "atomic_in_force",
                "Whether this proxy has keyspace.atomic, and all others have it too.",
            ),
            transactions: metrics.counters_by(
                "atomic_transactions_total",
                "Commands on atomic keys that locked their slots.",
                "command",
                &["exec"],
            ),
            waits: metrics.counter(
                "atomic_waits_total",
                "Commands on atomic keys that had to wait for a lock.",
            ),
            reruns: metrics.counters_by(
                "atomic_reruns_total",
                "Runs that were thrown away: a script needed more keys, or a lock was lost.",
                "reason",
                &["keys", "locks"],
            ),
            rescues: metrics.counters_by(
                "atomic_rescues_total",
                "Transactions that were left halfway and that this proxy completed or stopped.",
                "outcome",
                &["completed", "stopped"],
            ),
            copied_bytes: metrics.counter(
                "atomic_copied_bytes_total",
                "Bytes of values that were copied for scripts and commands on atomic keys.",
            ),
            slow_script: Default::default(),
            slow_scripts: metrics.counter(
                "atomic_slow_scripts_total",
                "Scripts on atomic keys that ran several times or copied much. A group is faster.",
            ),
        }
    }

    /// Has all slots searched for what a transaction has left behind.
    pub fn ask_for_sweep(&self) {
        self.sweep_is_due.notify_one();
    }
}
