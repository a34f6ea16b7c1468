//! What copies and the cache have in common for one key: when to try, and what came of it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::spreader::Spreader;
use super::status::Obstacle;
use super::validity::{State, Validity};
use crate::keyspace::Slot;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Entry {
    pub spreader: Rc<Spreader>,
    pub key: Arc<[u8]>,
    pub slot: Slot,
    obstacle: RefCell<Option<Obstacle>>,
    /// The reads that the current validity must yet spread to make up for its cost.
    debt: Cell<usize>,
    /// Validities in a row that ended before they had paid for themselves.
    losses: Cell<u32>,
    paused_until: Cell<Instant>,
}

impl Entry {
    pub fn new(spreader: &Rc<Spreader>, key: Arc<[u8]>, slot: Slot) -> Self {
        Self {
            spreader: spreader.clone(),
            key,
            slot,
            obstacle: RefCell::new(Some(Obstacle::NoSuitableRead)),
            debt: Cell::new(0),
            losses: Cell::new(0),
            paused_until: Cell::new(Instant::now()),
        }
    }

    /// `None` while the key is being left alone.
    pub fn begin_validity(&self, now: Instant) -> Option<Rc<Validity>> {
        (now >= self.paused_until.get())
            .then(|| Validity::begin(&self.spreader, &self.key, self.slot))
    }

    pub fn owe(&self, reads: usize) {
        self.debt.set(reads);
    }

    /// Counts a read that was spread.
    pub fn repay(&self) {
        self.debt.set(self.debt.get().saturating_sub(1));
        if self.debt.get() == 0 {
            self.losses.set(0);
        }
    }

    /// Takes stock of a validity that is given up. One loss may be chance; each further one doubles
    /// a pause, until a key that changes too often costs no more than one that never does.
    pub fn end_validity(&self, state: State, now: Instant) {
        let is_changed = state == State::Changed;
        if is_changed {
            self.spreader.registry.counters.invalidations.inc();
        }
        let is_loss = is_changed && self.debt.get() > 0;
        let losses = if is_loss { (self.losses.get() + 1).min(16) } else { 0 };
        self.losses.set(losses);
        if losses > 1 {
            let pause = (FIRST_PAUSE * (1 << (losses - 2))).min(LONGEST_PAUSE);
            self.paused_until.set(self.paused_until.get().max(now + pause));
        }
    }

    pub fn succeed(&self) {
        self.spreader.count_fill("stored");
        self.obstacle.take();
    }

    pub fn note(&self, obstacle: Obstacle) {
        match obstacle {
            Obstacle::TooLarge => self.spreader.count_fill("too_large"),
            Obstacle::NoRoom => self.spreader.count_fill("no_room"),
            Obstacle::Failed(_) => self.spreader.count_fill("failed"),
            _ => {}
        }
        self.obstacle.replace(Some(obstacle));
    }

    /// Leaves the key alone for a while.
    pub fn give_up(&self, obstacle: Obstacle) {
        self.note(obstacle);
        self.paused_until.set(Instant::now() + LONGEST_PAUSE);
    }

    /// Why the latest attempt came to nothing, if it did.
    pub fn obstacle(&self) -> Option<Obstacle> {
        match self.losses.get() {
            0..4 => self.obstacle.borrow().clone(),
            _ => Some(Obstacle::ChangesTooOften),
        }
    }
}
