//! Slows a thread's requests down to what the proxy has memory for.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::net::{Budget, Charge, Pressure};

/// How many large replies are read at once on connections other than links.
const INTAKE_SHARES: usize = 8;
/// How long such a reply holds up the next ones for want of memory, and again while it is read.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// After this long, it no longer waits for memory, but only for its turn and the end of a pause.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// What the links may send.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sending {
    #[default]
    Open,
    /// One request at a time on each, the oldest of any link first, so that few replies have to be
    /// kept until earlier ones have come.
    InOrder,
    Paused,
}

pub(super) struct Throttle {
    pub sending: Cell<Sending>,
    /// The links' windows need another look.
    pub changed: Notify,
    /// Only threads that serve clients have one.
    pub budget: OnceCell<Arc<Budget>>,
    intake: Semaphore,
}

impl Throttle {
    pub fn new() -> Self {
        Self {
            sending: Cell::default(),
            changed: Notify::new(),
            budget: OnceCell::new(),
            intake: Semaphore::new(INTAKE_SHARES),
        }
    }

    /// The bytes of replies that one link may have on their way.
    pub fn reply_room(&self) -> usize {
        self.budget.get().map_or(usize::MAX, |budget| budget.limit() / 16)
    }

    pub fn has_memory(&self, bytes: usize) -> bool {
        self.budget.get().is_none_or(|it| it.pressure_with(bytes as i64 / 2) == Pressure::None)
    }

    /// Counts a reply that has arrived in part. One huge value must not hold up everyone else.
    pub fn count_arriving(&self, bytes: usize) -> Option<Charge> {
        Some(self.budget.get()?.hold(bytes.min(self.reply_room())))
    }

    /// Leases have no window, and one push can answer them all. So their large replies stay on the
    /// node until it is their turn.
    pub async fn receive_in_turn<F: Future>(&self, bytes: usize, receive: F) -> F::Output {
        let (arrived, share) = (Instant::now(), (self.reply_room() / INTAKE_SHARES).max(1));
        let turn = self.intake.acquire_many(bytes.div_ceil(share).min(INTAKE_SHARES) as u32).await;
        let began = Instant::now();
        let waits_for_memory_until = (began + LONGEST_TURN).min(arrived + LONGEST_WAIT);
        while self.sending.get() == Sending::Paused && began.elapsed() < LONGEST_WAIT
            || !self.has_memory(bytes) && Instant::now() < waits_for_memory_until
        {
            sleep(POLL_PERIOD).await;
        }
        let (mut receive, _arriving) = (std::pin::pin!(receive), self.count_arriving(bytes));
        if let Ok(reply) = timeout(LONGEST_TURN, &mut receive).await {
            return reply;
        }
        drop(turn);
        receive.await
    }
}
