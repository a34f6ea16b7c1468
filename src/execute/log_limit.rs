//! Keeps a frequent command from filling the log.

use std::time::{Duration, Instant};

use dashmap::DashMap;

const INTERVAL: Duration = Duration::from_secs(60);

/// Allows one line a minute about each command.
#[derive(Default)]
pub struct LogLimit(DashMap<String, Instant>);

impl LogLimit {
    pub fn admits(&self, command: &str) -> bool {
        let is_due = self.0.get(command).is_none_or(|at| at.elapsed() >= INTERVAL);
        if is_due {
            self.0.insert(command.into(), Instant::now());
        }
        is_due
    }

    pub fn reset(&self) {
        self.0.clear();
    }
}
