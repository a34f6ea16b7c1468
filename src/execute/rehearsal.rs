//! Finds out what a cluster would refuse before clients are switched to it.
//!
//! Each command is prepared a second time, under the layout that is to come, and then dropped.

use std::time::Duration;

use dashmap::DashMap;
use prometheus::IntCounterVec;
use tokio::time::Instant;

use crate::metrics::Metrics;
use crate::resp::Reply;

/// A command that has not been sent for so long is taken to be out of use.
const MEMORY: Duration = Duration::from_secs(600);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

struct Objection {
    error: String,
    logged_at: Instant,
    seen_at: Instant,
}

pub struct Objections {
    counts: IntCounterVec,
    by_command: DashMap<String, Objection>,
}

impl Objections {
    pub fn new(metrics: &Metrics) -> Self {
        let help = "Commands that were served, and that the cluster would refuse after a switch.";
        let counts = metrics.counters_by("would_refuse_total", help, "command", &["exec"]);
        Self { counts, by_command: DashMap::new() }
    }

    pub fn note(&self, command: &str, error: &Reply) {
        self.counts.with_label_values(&[command]).inc();
        let now = Instant::now();
        if let Some(mut known) = self.by_command.get_mut(command)
            && known.logged_at.elapsed() < LOG_INTERVAL
        {
            return known.seen_at = now;
        }
        let error = error.text();
        tracing::warn!("{command} was served, but would be refused after a switch: {error}");
        self.by_command.insert(command.into(), Objection { error, logged_at: now, seen_at: now });
    }

    /// Each command with its error.
    pub fn recent(&self) -> Vec<(String, String)> {
        let recent = self.by_command.iter().filter(|it| it.seen_at.elapsed() < MEMORY);
        recent.map(|it| (it.key().clone(), it.error.clone())).collect()
    }

    /// For when another layout is to come.
    pub fn forget(&self) {
        self.by_command.clear();
    }
}
