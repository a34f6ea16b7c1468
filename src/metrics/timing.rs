//! Request counts, errors and latencies that cost a few plain stores to record.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use prometheus::core::{Collector, Desc};
use prometheus::proto::{Bucket, Counter, Histogram, LabelPair, Metric, MetricFamily, MetricType};

/// Bucket `n` holds durations below `64 << n` microseconds; the last has no bound.
const BUCKETS: usize = 20;
const FIRST_BOUND_BITS: u32 = 6;

/// Written by one thread only, so it needs no locked instruction, and read by any.
#[derive(Default)]
pub struct Timing {
    errors: AtomicU64,
    micros: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
}

impl Timing {
    #[inline]
    pub fn record(&self, micros: u64, is_error: bool) {
        self.record_many(micros, 1);
        if is_error {
            add(&self.errors, 1);
        }
    }

    /// Records requests that succeeded, and that each took `micros`.
    #[inline]
    pub fn record_many(&self, micros: u64, count: u64) {
        let bucket = u64::BITS - (micros >> FIRST_BOUND_BITS).leading_zeros();
        add(&self.buckets[(bucket as usize).min(BUCKETS - 1)], count);
        add(&self.micros, micros * count);
    }

    pub fn requests(&self) -> u64 {
        self.buckets.iter().map(|bucket| bucket.load(Relaxed)).sum()
    }

    pub fn errors(&self) -> u64 {
        self.errors.load(Relaxed)
    }

    pub fn micros(&self) -> u64 {
        self.micros.load(Relaxed)
    }

    /// Each bucket that is not empty: the microseconds that it spans, and its count.
    pub fn spread(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let buckets = self.buckets.iter().zip(FIRST_BOUND_BITS..).map(|(count, bits)| {
            let start = if bits == FIRST_BOUND_BITS { 0 } else { 1 << (bits - 1) };
            (start..1 << bits, count.load(Relaxed))
        });
        buckets.filter(|(_, count)| *count > 0)
    }

    /// In microseconds, taking the durations in a bucket to be evenly spread.
    pub fn percentile(&self, percent: f64) -> f64 {
        let mut rank = self.requests() as f64 * percent / 100.0;
        for (span, count) in self.spread() {
            if rank <= count as f64 {
                return span.start as f64 + (span.end - span.start) as f64 * rank / count as f64;
            }
            rank -= count as f64;
        }
        0.0
    }

    fn deduct(&self, earlier: &Self) {
        for (now, then) in self.counters().zip(earlier.counters()) {
            now.store(now.load(Relaxed).saturating_sub(then.load(Relaxed)), Relaxed);
        }
    }

    fn counters(&self) -> impl Iterator<Item = &AtomicU64> {
        [&self.errors, &self.micros].into_iter().chain(&self.buckets)
    }

    fn absorb(&self, other: &Self) {
        for (sum, part) in self.counters().zip(other.counters()) {
            add(sum, part.load(Relaxed));
        }
    }

    fn histogram(&self) -> Histogram {
        let mut below = 0;
        let buckets = self.buckets[..BUCKETS - 1].iter().zip(FIRST_BOUND_BITS..);
        let buckets = buckets.map(|(count, bits)| {
            below += count.load(Relaxed);
            let mut bucket = Bucket::default();
            bucket.set_cumulative_count(below);
            bucket.set_upper_bound(f64::from(1u32 << bits) / 1e6);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(self.requests());
        histogram.set_sample_sum(self.micros() as f64 / 1e6);
        histogram
    }
}

#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

type Members = Vec<(String, Weak<Timing>)>;

/// Exports the timings of all threads, summed by label. A label goes when its timings are dropped.
#[derive(Clone)]
pub struct Timings {
    label: &'static str,
    /// Requests, errors and durations.
    descriptions: [Desc; 3],
    members: Arc<Mutex<Members>>,
    at_reset: Arc<Mutex<BTreeMap<String, Timing>>>,
}

impl Timings {
    pub(super) fn new(prefix: &str, label: &'static str, whose: &str) -> Self {
        let descriptions = [
            ("requests_total", format!("Requests {whose}.")),
            ("errors_total", format!("Requests {whose} that ended in an error.")),
            ("request_duration_seconds", format!("Time taken by requests {whose}.")),
        ]
        .map(|(name, help)| {
            Desc::new(format!("{prefix}_{name}"), help, vec![label.into()], HashMap::new())
                .expect("the metric's name and label are valid")
        });
        Self { label, descriptions, members: Arc::default(), at_reset: Arc::default() }
    }

    /// A timing for the calling thread alone to write.
    pub fn create(&self, label: String) -> Arc<Timing> {
        let timing = Arc::<Timing>::default();
        let mut members = self.members.lock();
        members.retain(|(_, member)| member.strong_count() > 0);
        members.push((label, Arc::downgrade(&timing)));
        timing
    }

    pub(super) fn reset(&self) {
        *self.at_reset.lock() = self.totals();
    }

    /// The totals of the labels that have had requests since the last reset.
    pub fn since_reset(&self) -> BTreeMap<String, Timing> {
        let at_reset = self.at_reset.lock();
        let mut totals = self.totals();
        totals.retain(|label, timing| {
            at_reset.get(label).inspect(|earlier| timing.deduct(earlier));
            timing.requests() > 0
        });
        totals
    }

    pub fn requests(&self) -> u64 {
        self.totals().values().map(Timing::requests).sum()
    }

    pub fn totals(&self) -> BTreeMap<String, Timing> {
        let mut totals = BTreeMap::<_, Timing>::new();
        for (label, member) in self.members.lock().iter() {
            if let Some(timing) = member.upgrade() {
                totals.entry(label.clone()).or_default().absorb(&timing);
            }
        }
        totals
    }
}

impl Collector for Timings {
    fn desc(&self) -> Vec<&Desc> {
        self.descriptions.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let totals = self.totals();
        let family = |description: &Desc, kind, fill: &dyn Fn(&mut Metric, &Timing)| {
            let metrics = totals.iter().map(|(value, timing)| {
                let mut label = LabelPair::default();
                label.set_name(self.label.into());
                label.set_value(value.clone());
                let mut metric = Metric::from_label(vec![label]);
                fill(&mut metric, timing);
                metric
            });
            let mut family = MetricFamily::default();
            family.set_name(description.fq_name.clone());
            family.set_help(description.help.clone());
            family.set_field_type(kind);
            family.set_metric(metrics.collect());
            family
        };
        let count = |metric: &mut Metric, value: u64| {
            let mut counter = Counter::default();
            counter.set_value(value as f64);
            metric.set_counter(counter);
        };
        let [requests, errors, durations] = &self.descriptions;
        vec![
            family(requests, MetricType::COUNTER, &|metric, total| count(metric, total.requests())),
            family(errors, MetricType::COUNTER, &|metric, total| count(metric, total.errors())),
            family(durations, MetricType::HISTOGRAM, &|metric, total| {
                metric.set_histogram(total.histogram());
            }),
        ]
    }
}
