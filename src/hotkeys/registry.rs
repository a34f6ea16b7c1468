//! What the workers share about hot keys.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Once};
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};

use super::ranking::{HotKey, LargeReplies, Load, TICK, rank};
use super::sketch::Rates;
use super::status::Status;
use super::totals;
use super::writes::Writes;
use crate::cluster::{Account, Accounts, Topology};
use crate::config::{HotKeyMode, LiveSettings, Settings};
use crate::fleet::Fleet;
use crate::metrics::Metrics;
use crate::net::Budget;

pub struct Registry {
    settings: LiveSettings,
    pub(super) mode: HotKeyMode,
    pub(super) fleet: Arc<Fleet>,
    /// Present in the modes that spread reads.
    pub(super) writes: Option<Arc<Writes>>,
    pub(super) cache_bytes: AtomicUsize,
    /// The dumps that are held to make copies from.
    pub(super) dumps: Arc<Account>,
    pub(super) budget: Arc<Budget>,
    /// What the large copies take on each master.
    pub(super) copies: Accounts,
    pub(super) tracking_warning: Once,
    pub(super) counters: Counters,
    pub(super) findings: Mutex<Findings>,
}

#[derive(Default)]
pub(super) struct Findings {
    pub workers: Vec<WorkerFindings>,
    pub hot: Arc<[HotKey]>,
    ranked_at: Option<Instant>,
    pub topology: Arc<Topology>,
    pub large_replies: LargeReplies,
}

#[derive(Default)]
pub(super) struct WorkerFindings {
    rates: Vec<(Arc<[u8]>, Rates)>,
    is_busy: bool,
    pub handled: Vec<Handled>,
}

/// What one worker does about one key.
pub(super) struct Handled {
    pub key: Arc<[u8]>,
    pub reads_per_second: f32,
    pub status: Status,
}

pub(super) struct Counters {
    keys: IntGaugeVec,
    pub reads: IntCounterVec,
    pub invalidations: IntCounter,
    pub fills: IntCounterVec,
    pub copy_misses: IntCounter,
    pub cache_bytes: IntGauge,
    pub large_replies: IntCounter,
    pub combined: IntCounter,
}

impl Registry {
    pub fn new(
        settings: LiveSettings,
        budget: Arc<Budget>,
        fleet: Arc<Fleet>,
        metrics: &Metrics,
    ) -> Arc<Self> {
        let mode = settings.borrow().hot_keys.mode;
        Arc::new(Self {
            settings,
            mode,
            fleet,
            writes: matches!(mode, HotKeyMode::Copies | HotKeyMode::Cache).then(Writes::new),
            cache_bytes: AtomicUsize::new(0),
            dumps: Arc::default(),
            budget,
            copies: Accounts::default(),
            tracking_warning: Once::new(),
            counters: Counters::new(metrics),
            findings: Mutex::default(),
        })
    }

    pub(super) fn is_on(&self) -> bool {
        self.mode != HotKeyMode::Off
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Returns the new worker's number.
    pub(super) fn join(&self) -> usize {
        let workers = &mut self.findings.lock().workers;
        workers.push(WorkerFindings::default());
        workers.len() - 1
    }

    /// Takes in one worker's rates, and returns the keys that are hot for the whole process.
    pub(super) fn merge(
        &self,
        worker: usize,
        rates: Vec<(Arc<[u8]>, Rates)>,
        is_busy: bool,
        topology: Arc<Topology>,
    ) -> Arc<[HotKey]> {
        let mut findings = self.findings.lock();
        (findings.workers[worker].rates, findings.workers[worker].is_busy) = (rates, is_busy);
        findings.topology = topology;
        if findings.ranked_at.is_none_or(|ranked_at| ranked_at.elapsed() > TICK / 2) {
            self.rank(&mut findings);
        }
        findings.hot.clone()
    }

    pub(super) fn rank(&self, findings: &mut Findings) {
        let (settings, now) = (&self.settings().hot_keys, Instant::now());
        let rates = findings.workers.iter().flat_map(|worker| worker.rates.iter().cloned());
        let here = Load::sum(rates, settings.threshold as f32);
        if findings.workers.iter().any(|worker| worker.is_busy) {
            totals::offer(&self.fleet, &here, settings.fleet_threshold);
        }
        let in_fleet = totals::read(&self.fleet, settings.fleet_threshold);
        findings.hot = rank(&findings.hot, &here, &in_fleet, now).into();
        findings.ranked_at = Some(now);
        let count = |kind, is_of_kind: fn(&HotKey) -> bool| {
            let keys = findings.hot.iter().filter(|hot| is_of_kind(hot)).count();
            self.counters.keys.with_label_values(&[kind]).set(keys as i64);
        };
        count("read", HotKey::is_read_hot);
        count("write", HotKey::is_write_hot);
    }
}

impl Counters {
    fn new(metrics: &Metrics) -> Self {
        let keys = metrics.gauges(
            "hot_keys",
            "Keys that are read, or written, more often than hot_keys.threshold or fleet_threshold.",
            &["kind"],
        );
        ["read", "write"].iter().for_each(|kind| keys.with_label_values(&[kind]).set(0));
        Self {
            keys,
            reads: metrics.counters_by(
                "hot_key_reads_total",
                "Reads of hot keys that could be spread, by what answered them.",
                "source",
                &["owner", "copy", "cache"],
            ),
            invalidations: metrics.counter(
                "hot_key_invalidations_total",
                "Times that a hot key's copies or cached replies were given up as outdated.",
            ),
            fills: metrics.counters_by(
                "hot_key_fills_total",
                "Attempts to make or renew a copy of a hot key, or to cache a reply.",
                "outcome",
                &["stored", "outdated", "too_large", "no_room", "failed"],
            ),
            copy_misses: metrics.counter(
                "hot_key_copy_misses_total",
                "Reads that went on to the owner because a copy was gone or did not answer.",
            ),
            combined: metrics.counter(
                "hot_key_combined_requests_total",
                "Requests that needed no command of their own, because of hot_keys.combine.",
            ),
            cache_bytes: metrics.gauge("hot_key_cache_bytes", "Bytes in the hot-key cache."),
            large_replies: metrics.counter("large_replies_total", "Replies of 128 KiB or more."),
        }
    }
}
