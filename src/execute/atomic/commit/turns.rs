//! The order in which the clients of one proxy ask for a lock. Only the first asks the node, and the
//! next starts as soon as it has unlocked.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::keyspace::Slot;

struct Line {
    first: Arc<Semaphore>,
    /// How many have had their turn.
    served: AtomicU64,
}

impl Default for Line {
    fn default() -> Self {
        Self { first: Arc::new(Semaphore::new(1)), served: AtomicU64::new(0) }
    }
}

/// Turns only save requests: the locks do not rely on them.
#[derive(Default)]
pub struct Turns(DashMap<Slot, Arc<Line>>);

pub type Turn = OwnedSemaphorePermit;

impl Turns {
    pub fn take_if_free(&self, slot: Slot) -> Option<Turn> {
        let line = self.0.entry(slot).or_default();
        let turn = line.first.clone().try_acquire_owned().ok()?;
        line.served.fetch_add(1, Relaxed);
        Some(turn)
    }

    /// `None` if one client has had the turn for all of `patience`. Its line is given up then, so
    /// that the next can overtake it.
    pub async fn take(&self, slot: Slot, patience: Duration) -> Option<Turn> {
        let line = self.0.entry(slot).or_default().clone();
        let mut turn = pin!(line.first.clone().acquire_owned());
        loop {
            let served = line.served.load(Relaxed);
            match timeout(patience, &mut turn).await {
                Ok(turn) => {
                    line.served.fetch_add(1, Relaxed);
                    return turn.ok();
                }
                Err(_) if line.served.load(Relaxed) == served => {
                    self.0.remove_if(&slot, |_, present| Arc::ptr_eq(present, &line));
                    line.first.close();
                }
                Err(_) => {}
            }
        }
    }
}
