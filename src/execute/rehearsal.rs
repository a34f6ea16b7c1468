//! Finds out what a cluster would refuse before clients are switched to it.
//!
//! Each command is prepared a second time, under the layout that is to come, and then dropped.

use std::time::Duration;

use dashmap::DashMap;
use prometheus::IntCounterVec;
use tokio::time::Instant;

use super::log_limit::LogLimit;
use crate::metrics::Metrics;
use crate::resp::Reply;

/// A command that has not been sent for so long is taken to be out of use.
const MEMORY: Duration = Duration::from_secs(600);

struct Objection {
    error: String,
    seen_at: Instant,
}

pub struct Objections {
    counts: IntCounterVec,
    by_command: DashMap<String, Objection>,
    log_limit: LogLimit,
}

impl Objections {
    pub fn new(metrics: &Metrics) -> Self {
        let help = "Commands that were served, and that the cluster would refuse after a switch.";
        let counts = metrics.counters_by("would_refuse_total", help, "command", &["exec"]);
        Self { counts, by_command: DashMap::new(), log_limit: LogLimit::default() }
    }

    pub fn note(&self, command: &str, error: &Reply) {
        self.counts.with_label_values(&[command]).inc();
        let seen_at = Instant::now();
        if self.log_limit.admits(command) {
            let error = error.text();
            tracing::warn!("{command} was served, but would be refused after a switch: {error}");
            self.by_command.insert(command.into(), Objection { error, seen_at });
        } else if let Some(mut known) = self.by_command.get_mut(command) {
            known.seen_at = seen_at;
        }
    }

    /// Each command with its error.
    pub fn recent(&self) -> Vec<(String, String)> {
        let recent = self.by_command.iter().filter(|it| it.seen_at.elapsed() < MEMORY);
        recent.map(|it| (it.key().clone(), it.error.clone())).collect()
    }

    /// For when another layout is to come.
    pub fn forget(&self) {
        self.by_command.clear();
        self.log_limit.reset();
    }
}
