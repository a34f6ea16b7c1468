//! Keeps a proxy that has been out of touch from serving a copy that the others have left.
//!
//! A switch needs the consent of every proxy that is connected. One that was not learns of it from
//! a record, so a new connection waits until that has been read.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// A proxy that cannot read the record serves on, as any outage of its slots would stop it otherwise.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Assurance {
    /// `None` if nobody reads the record, as in a command-line tool.
    until: Mutex<Option<Instant>>,
    is_outdated: AtomicBool,
    wanted: Notify,
    given: Notify,
}

impl Assurance {
    /// The record is read again before the next connection is made.
    pub fn doubt(&self) {
        self.until.lock().iter_mut().for_each(|until| *until = Instant::now());
    }

    pub async fn confirm(&self) {
        let given = self.given.notified();
        if self.until.lock().is_some_and(|until| until <= Instant::now()) {
            self.wanted.notify_one();
            let _ = timeout(PATIENCE, given).await;
        }
    }

    /// Completes when someone waits for the record to be read.
    pub async fn wanted(&self) {
        self.wanted.notified().await;
    }

    pub fn give(&self, span: Duration) {
        *self.until.lock() = Some(Instant::now() + span);
        self.given.notify_waiters();
    }

    /// Whether the others have switched, so that the requests under way must not run.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn set_outdated(&self, is_outdated: bool) {
        self.is_outdated.store(is_outdated, Relaxed);
    }
}
