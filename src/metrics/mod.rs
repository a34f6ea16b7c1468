//! The process's metrics. Each module registers its own here.
//!
//! What is counted per request goes into a [`Timing`], which only one thread writes. Rarer events
//! use the `prometheus` crate's shared counters.

mod errors;
mod timing;

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

pub use errors::Errors;
pub use timing::{Timing, Timings};

pub struct Metrics {
    registry: Registry,
    /// Clients' requests, by command.
    pub commands: Timings,
    /// Requests to nodes, by address.
    pub nodes: Timings,
    pub errors: Errors,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            registry: Registry::new(),
            commands: Timings::new("slotmux", "command", "from clients"),
            nodes: Timings::new("slotmux_node", "node", "sent to nodes"),
            errors: Errors::default(),
        };
        metrics.add(metrics.commands.clone());
        metrics.add(metrics.nodes.clone());
        metrics
    }
}

impl Metrics {
    /// Starts afresh what INFO and LATENCY report. Prometheus's counters go on.
    pub fn reset_statistics(&self) {
        self.commands.reset();
        self.errors.reset();
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.register(IntCounter::with_opts(options(name, help)))
    }

    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.register(IntCounterVec::new(options(name, help), labels))
    }

    /// Counters by one label whose values are known. They start at zero, so that rates can be
    /// taken from the first event on.
    pub fn counters_by(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: &[&str],
    ) -> IntCounterVec {
        let counters = self.counters(name, help, &[label]);
        values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
        counters
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.register(IntGauge::with_opts(options(name, help)))
    }

    pub fn fractional_gauge(&self, name: &str, help: &str) -> prometheus::Gauge {
        self.register(prometheus::Gauge::with_opts(options(name, help)))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
        self.register(IntGaugeVec::new(options(name, help), labels))
    }

    /// Panics on an invalid or repeated name, which is a mistake in the code.
    fn register<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("the metric's name and labels are valid");
        self.add(metric.clone());
        metric
    }

    pub fn add(&self, collector: impl Collector + 'static) {
        self.registry.register(Box::new(collector)).expect("each metric is registered once");
    }

    /// Everything, in Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// `name` gets the prefix `slotmux_`.
fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("slotmux")
}
