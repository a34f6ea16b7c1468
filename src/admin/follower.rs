//! The metrics of a move: where clients are served from, and how far a follower has come.

use prometheus::{Gauge, IntGauge, IntGaugeVec};

use crate::execute::Services;
use crate::fleet::Progress;
use crate::metrics::Metrics;

type Reading = fn(&Progress) -> u64;

const STAGES: [&str; 3] = ["copying", "comparing", "following"];
const FIGURES: [(&str, &str, Reading); 5] = [
    ("keys", "Keys at the follower's origin when its latest pass began.", |it| it.keys_total),
    ("keys_done", "Keys that this pass has dealt with.", |it| it.keys_done),
    ("seconds_left", "The time that this pass is expected to take.", |it| {
        it.seconds_left.unwrap_or(0)
    }),
    ("keys_behind", "Changed keys that wait to be copied.", |it| it.keys_behind),
    ("keys_left_out", "Keys that cannot be copied, up to 1,000.", |it| it.keys_left_out),
];

pub struct FollowerGauges {
    is_standalone: IntGauge,
    switches: IntGauge,
    stage: IntGaugeVec,
    lag: Gauge,
    figures: [(IntGauge, Reading); FIGURES.len()],
}

impl FollowerGauges {
    pub fn register(metrics: &Metrics) -> Self {
        Self {
            is_standalone: metrics
                .gauge("serves_standalone", "Whether clients are served from a standalone server."),
            switches: metrics
                .gauge("switches", "Times that this process has changed where it serves from."),
            stage: metrics.gauges(
                "follow_stage",
                "1 for the stage that a running follower is in.",
                &["stage"],
            ),
            lag: metrics.fractional_gauge(
                "follow_lag_seconds",
                "For how long the oldest changed key has waited to be copied.",
            ),
            figures: FIGURES
                .map(|(name, help, read)| (metrics.gauge(&format!("follow_{name}"), help), read)),
        }
    }

    pub fn show(&self, services: &Services) {
        let progress = services.fleet.follower.lock().clone().unwrap_or_default();
        self.is_standalone.set(services.discovery.view().is_standalone.into());
        self.switches.set(services.settings.borrow().in_force.switches as i64);
        for stage in STAGES {
            self.stage.with_label_values(&[stage]).set((progress.stage == stage).into());
        }
        self.lag.set(progress.lag_ms as f64 / 1000.0);
        self.figures.iter().for_each(|(gauge, read)| gauge.set(read(&progress) as i64));
    }
}
