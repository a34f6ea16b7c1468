//! Whether a node has room for more connections, as far as all workers together know.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::dialer::FULL;
use super::{DialError, info_field};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long waiters open no connection to a node that was short of room.
const CROWDED_FOR: Duration = Duration::from_secs(1);
/// The same for a node that does not say how full it is, which they would only fill again.
const UNREPORTED_CROWDED_FOR: Duration = Duration::from_secs(60);
/// A node tells how full it is only on a connection, so this is how far waiters can overshoot.
const WAITERS_DIALS: usize = 4;

pub(super) struct Capacity {
    state: Mutex<State>,
    dials: Semaphore,
}

#[derive(Default)]
struct State {
    /// Since the node turned a connection away: the time of the next dial, and the pause before it.
    next_dial: Option<(Instant, Duration)>,
    refused_at: Option<Instant>,
    crowded_until: Option<Instant>,
    is_reported: bool,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { state: Mutex::default(), dials: Semaphore::new(WAITERS_DIALS) }
    }
}

impl Capacity {
    /// A full node is dialled once after each pause. The other dials fail as that one did.
    pub fn admit_dial(&self) -> Result<(), DialError> {
        let (mut state, now) = (self.lock(), Instant::now());
        let Some((next, pause)) = &mut state.next_dial else { return Ok(()) };
        if now < *next {
            return Err(DialError::Refused { command: "HELLO", error: format!("{FULL} reached") });
        }
        *pause = (*pause * 2).min(LONGEST_PAUSE);
        *next = now + *pause;
        Ok(())
    }

    pub fn note_failure(&self, error: &DialError) {
        let (mut state, now) = (self.lock(), Instant::now());
        if error.is_full() {
            state.next_dial.get_or_insert((now + FIRST_PAUSE, FIRST_PAUSE));
            let time = if state.is_reported { CROWDED_FOR } else { UNREPORTED_CROWDED_FOR };
            (state.refused_at, state.crowded_until) = (Some(now), Some(now + time));
        } else {
            state.next_dial = None;
        }
    }

    /// Takes the INFO of a new connection. The last quarter of a node's room is not for waiters.
    pub fn note_success(&self, info: &str) {
        let number = |name| info_field(info, name).and_then(|it| it.parse::<usize>().ok());
        let used = ["connected_clients", "cluster_connections"].into_iter().filter_map(number);
        let (used, most, mut state) = (used.sum::<usize>(), number("maxclients"), self.lock());
        (state.next_dial, state.is_reported) = (None, most.is_some());
        if most.is_some_and(|most| used > most - most / 4) {
            state.crowded_until = Some(Instant::now() + CROWDED_FOR);
        }
    }

    /// It has just turned a connection away.
    pub fn is_full(&self) -> bool {
        self.lock().refused_at.is_some_and(|at| at.elapsed() < CROWDED_FOR)
    }

    pub fn is_crowded(&self) -> bool {
        self.lock().crowded_until.is_some_and(|until| Instant::now() < until)
    }

    /// Whether the node says how many connections it takes.
    pub fn is_reported(&self) -> bool {
        self.lock().is_reported
    }

    /// To be held while a waiter dials. `None` if it should do without a connection.
    pub fn admit_waiter(&self) -> Option<SemaphorePermit<'_>> {
        self.dials.try_acquire().ok().filter(|_| !self.is_crowded())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
