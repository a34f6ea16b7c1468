//! Adds up rates over all proxies.
//!
//! Each second has a sorted set. Early in that second, a busy proxy adds its own rates to it, and
//! half-way through reads the largest totals. So a proxy's cost does not depend on the others.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::records::{Moment, Problem, Records, command, key};

const SECOND: Moment = 1000;
/// The part of a second in which rates are added, and the moment at which they are read.
const ADDING: Moment = 300;
const READING: Moment = 500;
const MOST_ADDED: usize = 16;
const MOST_READ: usize = 128;
const OFFER_LIFETIME: Duration = Duration::from_secs(1);
const TOTALS_LIFETIME: Duration = Duration::from_millis(1500);

/// A name, and how often something happens to it in a second.
pub type Rate = (Vec<u8>, f32);

#[derive(Default)]
pub struct Sums {
    offer: Mutex<Option<(Instant, Vec<Rate>)>>,
    offered: Notify,
    totals: Mutex<Option<(Instant, Arc<[Rate]>)>>,
}

impl Sums {
    /// Has the largest of these rates added, and the totals read, for the next second.
    pub fn offer(&self, mut rates: Vec<Rate>) {
        rates.sort_unstable_by(|(_, left), (_, right)| right.total_cmp(left));
        rates.truncate(MOST_ADDED);
        *self.offer.lock() = Some((Instant::now(), rates));
        self.offered.notify_one();
    }

    /// The largest totals, if they are current.
    pub fn latest(&self) -> Option<Arc<[Rate]>> {
        let (at, totals) = self.totals.lock().clone()?;
        (at.elapsed() < TOTALS_LIFETIME).then_some(totals)
    }

    fn current_offer(&self) -> Option<Vec<Rate>> {
        let (at, rates) = self.offer.lock().clone()?;
        (at.elapsed() < OFFER_LIFETIME).then_some(rates)
    }

    pub(super) async fn keep_adding_up(&self, records: &Records, is_alone: impl Fn() -> bool) {
        let phase = fastrand::i64(0..ADDING);
        loop {
            if self.current_offer().is_none() || is_alone() {
                self.offered.notified().await;
            } else if self.add_and_read(records, phase).await.is_err() {
                // The upkeep of the own entry meets the same problem, and reports it.
                sleep(OFFER_LIFETIME).await;
            }
        }
    }

    async fn add_and_read(&self, records: &Records, phase: Moment) -> Result<(), Problem> {
        let now = records.now().await?;
        let start = (now - phase).div_euclid(SECOND) * SECOND + SECOND;
        let until = |moment: Moment, now: Moment| {
            sleep(Duration::from_millis((moment - now).clamp(0, 2 * SECOND) as u64))
        };
        until(start + phase, now).await;
        let key = key(&name(start));
        let add = |(name, rate): Rate| command!["ZADD", key, "INCR", rate.round() as i64, name];
        let mut commands = Vec::from_iter(self.current_offer().into_iter().flatten().map(add));
        if !commands.is_empty() {
            commands.push(command!["PEXPIREAT", key, start + 3 * SECOND]);
            // A proxy that may not write can still read what the others have added.
            let _ = records.call(&commands).await;
        }
        until(start + READING, records.now().await?).await;
        self.read_second(records, start).await
    }

    /// Reads the latest second that is complete.
    pub(super) async fn read(&self, records: &Records) -> Result<(), Problem> {
        self.read_second(records, records.now().await? - READING).await
    }

    async fn read_second(&self, records: &Records, moment: Moment) -> Result<(), Problem> {
        let totals = records.scored(&name(moment), &format!("0 {} REV", MOST_READ - 1)).await?;
        let totals =
            totals.iter().filter_map(|(name, it)| Some((name.as_bytes()?.into(), *it as f32)));
        *self.totals.lock() = Some((Instant::now(), totals.collect()));
        Ok(())
    }
}

fn name(moment: Moment) -> String {
    format!("rates:{}", moment / SECOND)
}
