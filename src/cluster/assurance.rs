//! Keeps a proxy that has been out of touch from serving a copy that the others have left.
//!
//! A switch needs the consent of every proxy that is connected. One that was not learns of it from
//! a record, so a new connection is not used until that has been read.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    /// When the latest reading began, and until when it holds. `None` while nobody reads the record:
    /// in a command-line tool, and in a proxy that takes part in a switch.
    reading: Option<(Instant, Instant)>,
    doubted_at: Option<Instant>,
}

#[derive(Default)]
pub struct Assurance {
    state: Mutex<State>,
    /// A switch is to be expected. Otherwise a proxy that cannot read the record serves on, as any
    /// outage of its slots would stop it.
    is_wary: AtomicBool,
    is_outdated: AtomicBool,
    wanted: Notify,
    given: Notify,
}

impl Assurance {
    /// The record is read again before the next connection is used.
    pub fn doubt(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.reading.iter_mut().for_each(|(_, until)| *until = now);
        state.doubted_at = Some(now);
    }

    /// Whether no switch can have been made without this proxy by `moment`.
    pub fn holds_at(&self, moment: Instant) -> bool {
        self.state.lock().reading.is_none_or(|(began, until)| began >= moment || until > moment)
    }

    /// Returns whether a connection that was made before the call may be used.
    pub async fn confirm(&self) -> bool {
        let asked = Instant::now();
        let reading = async {
            loop {
                let given = self.given.notified();
                if self.holds_at(asked) {
                    return;
                }
                self.wanted.notify_one();
                given.await;
            }
        };
        let is_read = timeout(PATIENCE, reading).await.is_ok();
        (is_read || !self.is_wary()) && !self.is_outdated()
    }

    /// Completes when someone waits for the record to be read.
    pub async fn wanted(&self) {
        self.wanted.notified().await;
    }

    /// After a reading. Its reply may have been on its way for long, so its beginning counts.
    pub fn give(&self, began: Instant, span: Duration) {
        let mut state = self.state.lock();
        let is_doubted = state.doubted_at.is_some_and(|at| at > began);
        state.reading = Some((began, if is_doubted { began } else { began + span }));
        self.given.notify_waiters();
    }

    /// Lets all connections pass until the next reading.
    pub fn suspend(&self) {
        self.state.lock().reading = None;
        self.given.notify_waiters();
    }

    pub fn is_wary(&self) -> bool {
        self.is_wary.load(Relaxed)
    }

    pub fn set_wary(&self, is_wary: bool) {
        self.is_wary.store(is_wary, Relaxed);
    }

    /// Whether the others have switched, so that the requests under way must not run.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn set_outdated(&self, is_outdated: bool) {
        self.is_outdated.store(is_outdated, Relaxed);
    }
}
