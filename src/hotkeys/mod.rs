//! Hot keys: finding them, and taking their reads off their owner. Keys here are stored names.
//!
//! ```text
//!                                 totals (fleet)
//!                                      ▲▼
//! observe ──► Sketch (worker) ──► ranking (process) ──► HotSet (worker) ──► Cache or Copies
//!                                                                                 │
//! key_written ──► Writes (process) ──► Validity ◄── the owner's invalidations     │
//!                                          ▲──────────── checked before each read ┘
//! ```

mod cache;
mod combiner;
mod copies;
mod copy;
mod entry;
mod hot_set;
mod lane;
mod ranking;
mod registry;
mod report;
mod sketch;
mod spreader;
mod status;
mod totals;
mod validity;
mod writes;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cluster::{Cluster, Effect, Gateway};
use crate::command::{Command, KeyAccess, Kind, Wide};
use crate::config::HotKeyMode;
use crate::keyspace::{Slot, parse_stored};
use crate::resp::Request;
use combiner::Combiner;
use hot_set::HotSet;
use ranking::{MAX_KEY, TICK};
use sketch::{Sketch, Smoothing};
use spreader::Spreader;

pub use registry::Registry;
pub use status::HotRead;

/// Replies from this size on are passed to [`HotKeys::observe_large_reply`].
pub const LARGE_REPLY: usize = 128 * 1024;

/// Samples per second of a key at the threshold: enough to know its rate within about a fifth.
const SAMPLES_AT_THRESHOLD: u32 = 32;
/// A worker samples more thinly than a low threshold calls for, rather than exceed this rate.
const SAMPLES_PER_SECOND: u32 = 4096;
const LONGEST_STRIDE: u32 = 32;

/// One worker's part.
pub struct HotKeys {
    /// Keys to pass over before the next sample.
    countdown: Cell<u32>,
    /// The mean distance between samples.
    stride: Cell<u32>,
    /// The keys that this period's samples stand for.
    observed: Cell<u32>,
    sketch: RefCell<Sketch>,
    registry: Arc<Registry>,
    /// Present in the modes that spread reads.
    hot_set: Option<HotSet>,
    pub combiner: Combiner,
}

impl HotKeys {
    pub fn start(registry: Arc<Registry>, cluster: Rc<Cluster>) -> Rc<Self> {
        let hot_keys = Rc::new(Self {
            countdown: Cell::new(0),
            stride: Cell::new(1),
            observed: Cell::new(0),
            sketch: RefCell::new(Sketch::new(fastrand::u64(..))),
            combiner: Combiner::new(registry.clone(), cluster.reactor.clone()),
            hot_set: Spreader::new(&registry, &cluster).map(HotSet::new),
            registry,
        });
        if hot_keys.registry.mode != HotKeyMode::Off {
            hot_keys.tune(TICK);
            tokio::task::spawn_local(hot_keys.clone().keep_ranking(cluster));
        }
        hot_keys
    }

    /// Called for every key of every request.
    #[inline]
    pub fn observe(&self, key: &[u8], effect: Effect) {
        let (left, is_due) = self.countdown.get().overflowing_sub(1);
        self.countdown.set(left);
        if is_due {
            self.sample(key, effect);
        }
    }

    pub fn observe_large_reply(&self, key: &[u8], bytes: usize) {
        self.registry.counters.large_replies.inc();
        if self.registry.mode != HotKeyMode::Off && key.len() <= MAX_KEY {
            self.registry.findings.lock().large_replies.record(key, bytes, Instant::now());
        }
    }

    /// Whether the mode is `copies` or `cache`. If not, the methods below need not be called.
    #[inline]
    pub fn spreads(&self) -> bool {
        self.hot_set.is_some()
    }

    /// Offers a pure read whose only key, `key`, is its first argument, as in a one-key part of an
    /// MGET. The caller has no write in flight on the slot, and sends none until it has the reply.
    pub fn read(
        self: &Rc<Self>,
        gateway: &Rc<Gateway>,
        command: &'static Command,
        request: Request<'_>,
        key: &[u8],
        slot: Slot,
    ) -> HotRead {
        match &self.hot_set {
            // Only the original knows what a user's ACL allows.
            Some(hot_set) if gateway.profile.user.is_none() => {
                hot_set.read(gateway, command, request, key, slot)
            }
            _ => HotRead::Owner,
        }
    }

    /// A write to the key has ended, or its outcome is unknown. Called before its client is told.
    pub fn key_written(&self, key: &[u8]) {
        self.registry.writes.iter().for_each(|writes| writes.key_written(key));
    }

    /// A node has answered a request on the slot, and so may have shown a change whose
    /// invalidation is still on its way. Called before the client is told.
    pub fn slot_answered(&self, slot: Slot) {
        self.hot_set.iter().for_each(|hot_set| hot_set.spreader.note_answer(slot));
    }

    /// Like [`Self::key_written`], for all that a prepared request may have changed.
    pub fn written_by(&self, command: &Command, request: Request<'_>) {
        let Some(writes) = &self.registry.writes else { return };
        if command.has_sole_key() {
            return writes.key_written(request.arg(1));
        }
        let mut keys = Vec::new();
        command.find_keys(request, &mut keys);
        keys.retain(|key| key.access != KeyAccess::Read);
        keys.iter().for_each(|key| writes.key_written(request.arg(key.index)));
        if matches!(command.kind, Kind::Script(_) | Kind::Wide(Wide::FlushDb | Wide::FlushAll)) {
            writes.anything_written();
        }
    }

    #[cold]
    fn sample(&self, key: &[u8], effect: Effect) {
        if self.registry.mode == HotKeyMode::Off {
            return;
        }
        // A fixed distance could keep missing a key in a repeating pipeline.
        let stride = self.stride.get();
        self.countdown.set(fastrand::u32(..2 * stride - 1));
        self.observed.set(self.observed.get().saturating_add(stride));
        // A pinned script declares keys of the proxy's own.
        if key.len() <= MAX_KEY && parse_stored(key).is_some() {
            self.sketch.borrow_mut().add(key, effect, stride as f32);
        }
    }

    async fn keep_ranking(self: Rc<Self>, cluster: Rc<Cluster>) {
        let (worker, mut last_tick, mut load) = (self.registry.join(), Instant::now(), 0.0);
        loop {
            tokio::time::sleep(TICK).await;
            let period = last_tick.elapsed();
            last_tick += period;
            let smoothing = Smoothing::over(period);
            let rates = self.sketch.borrow_mut().settle(smoothing);
            load = smoothing.apply(load, self.observed.get() as f32);
            let (is_busy, topology) = (load >= totals::LEAST_LOAD, cluster.view().topology.clone());
            let hot = self.registry.merge(worker, rates, is_busy, topology);
            if let Some(hot_set) = &self.hot_set {
                let handled = hot_set.update(&hot, smoothing);
                self.registry.findings.lock().workers[worker].handled = handled;
            }
            self.combiner.update(&hot);
            self.tune(period);
        }
    }

    /// Fits the sampling to the threshold and to the load of the period that has just ended.
    fn tune(&self, period: Duration) {
        let settings = self.registry.settings();
        let (threshold, load) =
            (settings.hot_keys.threshold, self.observed.take() as f32 / period.as_secs_f32());
        let share = totals::least_share(&self.registry.fleet, settings.hot_keys.fleet_threshold);
        let least = share.map_or(threshold, |share| threshold.min(4 * share as u32));
        let stride = (least / SAMPLES_AT_THRESHOLD).max(load as u32 / SAMPLES_PER_SECOND);
        self.stride.set(stride.clamp(1, LONGEST_STRIDE));
        // Low enough to list a key that is cooling off and is divided among all workers, and for the
        // fleet any key that has had more than two samples.
        let workers = settings.workers as f32;
        let for_fleet = share.map(|share| (share / workers).max(4.0 * self.stride.get() as f32));
        let floor = threshold as f32 / (3.0 * workers);
        self.sketch.borrow_mut().floor = floor.min(for_fleet.unwrap_or(floor));
    }
}
