//! Tells operators and clients what was not atomic, and what was refused.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus::{IntCounter, IntCounterVec, IntGauge};

use super::advice::suggest_pin;
use crate::config::CrossSlot;
use crate::execute::Context;
use crate::keyspace::{parse_stored, quoted, slot_of};
use crate::metrics::Metrics;
use crate::resp::Reply;

/// The least time between two log lines about one command.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct Report {
    emulations: Tally,
    refusals: Tally,
    pub copied_bytes: IntCounter,
    pub waiters: IntGauge,
    pub rescued_moves: IntCounter,
    pub stranded_moves: IntCounter,
}

impl Report {
    pub fn new(metrics: &Metrics) -> Self {
        let tally = |name, help| Tally {
            counts: metrics.counters(name, help, &["command"]),
            last_logged: Mutex::default(),
        };
        Self {
            emulations: tally(
                "cross_slot_emulations_total",
                "Commands with keys in several slots that ran in steps rather than atomically.",
            ),
            refusals: tally(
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

struct Tally {
    counts: IntCounterVec,
    last_logged: Mutex<HashMap<String, Instant>>,
}

impl Tally {
    /// Returns whether a log line is due.
    fn count(&self, command: &str) -> bool {
        self.counts.with_label_values(&[command]).inc();
        let mut last_logged = self.last_logged.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = last_logged.get(command).is_none_or(|last| last.elapsed() >= LOG_INTERVAL);
        if is_due {
            last_logged.insert(command.into(), Instant::now());
        }
        is_due
    }
}

/// The CROSSSLOT error for `command` on these stored keys, with the pin that would help. Counted.
pub fn refuse(context: &Context, command: &str, keys: &[&[u8]]) -> Reply {
    let keyspace = &context.settings().keyspace;
    let because = match keyspace.cross_slot {
        CrossSlot::Emulate => "",
        CrossSlot::Refuse => " (keyspace.cross_slot is refuse)",
    };
    let remedy = remedy(context, keys);
    if context.services().across.report.refusals.count(command) {
        let example = example(keys);
        tracing::warn!("{command} was refused across slots{because}, as on {example}: {remedy}");
    }
    Reply::error(format!(
        "CROSSSLOT Keys in request don't hash to the same slot. slotmux runs '{command}' only \
         within one slot{because}: {remedy}"
    ))
}

/// Counts and now and then logs a refusal that is worded elsewhere.
pub fn note_refusal(context: &Context, command: &str, why: &str) {
    if context.services().across.report.refusals.count(command) {
        tracing::warn!("{command} was refused: {why}");
    }
}

/// Counts and now and then logs that `command` ran on these stored keys without being atomic.
pub fn note_emulation(context: &Context, command: &str, keys: &[&[u8]]) {
    if context.services().across.report.emulations.count(command) {
        tracing::info!(
            "{command} ran across slots, as on {}, and so was not atomic; if it must be, {}",
            example(keys),
            remedy(context, keys)
        );
    }
}

/// How these stored keys could be brought into one slot.
pub fn remedy(context: &Context, keys: &[&[u8]]) -> String {
    match suggest_pin(context.names(), keys) {
        Some(pin) => format!("give the keys one hash tag, or {pin}"),
        None => "the keys are in different databases, which keyspace.pins keeps apart".into(),
    }
}

/// Two keys of different slots, by the names that clients know.
fn example(keys: &[&[u8]]) -> String {
    let mut keys = keys.iter().filter_map(|key| Some((slot_of(key), parse_stored(key)?.1)));
    let Some((slot, first)) = keys.next() else { return "no keys".into() };
    match keys.find(|(other, _)| *other != slot) {
        Some((_, second)) => format!("{} and {}", quoted(first), quoted(second)),
        None => quoted(first),
    }
}
