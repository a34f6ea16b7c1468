//! `--rate`: a limit on the keys that are read in a second.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const SHORTEST_STEP: Duration = Duration::from_millis(100);
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub struct Pace {
    rate: Option<NonZeroU32>,
    admitted_at: Instant,
    free_at: Instant,
    /// How long the latest keys took. With far servers, small portions would stay below the rate.
    step: Duration,
}

impl Pace {
    pub fn new(rate: Option<NonZeroU32>) -> Self {
        Self { rate, admitted_at: Instant::now(), free_at: Instant::now(), step: SHORTEST_STEP }
    }

    /// The keys of one step, or `most`.
    pub fn portion(&self, most: usize) -> usize {
        let keys = |rate: NonZeroU32| (f64::from(rate.get()) * self.step.as_secs_f64()).ceil();
        self.rate.map_or(most, |rate| (keys(rate) as usize).min(most))
    }

    /// Waits until so many keys may be read.
    pub async fn admit(&mut self, keys: usize) {
        let Some(rate) = self.rate.filter(|_| keys > 0) else { return };
        self.step = self.admitted_at.elapsed().clamp(SHORTEST_STEP, LONGEST_STEP);
        self.admitted_at = self.free_at.max(Instant::now());
        let span = Duration::from_secs_f64(keys as f64 / f64::from(rate.get()));
        self.free_at = self.admitted_at + span;
        sleep_until(self.admitted_at).await;
    }
}
