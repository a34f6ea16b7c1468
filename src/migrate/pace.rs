//! `--rate`: a limit on the keys that are read in a second.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

pub struct Pace {
    rate: Option<NonZeroU32>,
    free_at: Instant,
}

impl Pace {
    pub fn new(rate: Option<NonZeroU32>) -> Self {
        Self { rate, free_at: Instant::now() }
    }

    /// The keys of a tenth of a second, or `most`.
    pub fn portion(&self, most: usize) -> usize {
        self.rate.map_or(most, |rate| (rate.get() as usize).div_ceil(10).min(most))
    }

    /// Waits until so many keys may be read.
    pub async fn admit(&mut self, keys: usize) {
        let Some(rate) = self.rate else { return };
        let start = self.free_at.max(Instant::now());
        self.free_at = start + Duration::from_secs_f64(keys as f64 / f64::from(rate.get()));
        sleep_until(start).await;
    }
}
