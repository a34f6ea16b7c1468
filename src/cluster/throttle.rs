//! Slows a thread's requests down to what the proxy has memory for.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};

/// How many large replies are read at once on connections other than links.
const INTAKE_SHARES: usize = 8;
/// How long such a reply waits for memory before it is read anyway.
const LONGEST_INTAKE_WAIT: Duration = Duration::from_millis(500);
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

/// Whether the proxy has memory for so many more bytes.
type MemoryCheck = Box<dyn Fn(usize) -> bool>;

pub(super) struct Throttle {
    pub sending: Cell<Sending>,
    /// The links' windows need another look.
    pub changed: Notify,
    /// The bytes of replies that one link may have on their way.
    pub reply_room: Cell<usize>,
    pub has_memory: RefCell<MemoryCheck>,
    intake: Semaphore,
}

impl Throttle {
    pub fn new() -> Self {
        Self {
            sending: Cell::default(),
            changed: Notify::new(),
            reply_room: Cell::new(usize::MAX),
            has_memory: RefCell::new(Box::new(|_| true)),
            intake: Semaphore::new(INTAKE_SHARES),
        }
    }

    /// Leases have no window, and one push can answer them all. So their large replies stay on the
    /// node until it is their turn.
    pub async fn turn_to_receive(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        let shares = bytes.div_ceil((self.reply_room.get() / INTAKE_SHARES).max(1));
        let turn = self.intake.acquire_many(shares.min(INTAKE_SHARES) as u32).await;
        let began = Instant::now();
        while self.sending.get() == Sending::Paused
            || !self.has_memory.borrow()(bytes) && began.elapsed() < LONGEST_INTAKE_WAIT
        {
            sleep(POLL_PERIOD).await;
        }
        turn.ok()
    }
}
