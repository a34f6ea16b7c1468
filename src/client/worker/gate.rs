//! Holds a worker's clients while it is not settled where their keys are.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use crate::cluster::{Failure, Waited};
use crate::command::{Command, Kind, Local};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Position {
    /// The record of switches has not been read yet.
    #[default]
    Starting,
    Open,
    Switching,
}

#[derive(Default)]
pub struct Gate {
    position: Cell<Position>,
    moved: Notify,
    /// The operations that have passed and not ended.
    running: Cell<usize>,
}

/// Counts an operation as running.
pub struct Pass<'a>(&'a Gate);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.running.update(|count| count - 1);
    }
}

impl Gate {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.position.get() == Position::Open
    }

    pub fn set(&self, position: Position) {
        self.position.set(position);
        self.moved.notify_waiters();
    }

    pub fn has_running(&self) -> bool {
        self.running.get() > 0
    }

    /// A proxy that cannot reach its cluster at the start still answers what needs no keys.
    #[inline]
    pub fn holds(&self, command: &Command) -> bool {
        match (self.position.get(), command.kind) {
            (Position::Open, _) | (_, Kind::Local(Local::Ping | Local::Echo | Local::Quit)) => {
                false
            }
            (Position::Starting, Kind::Local(local)) => {
                matches!(local, Local::Exec | Local::Watch | Local::Subscription(_))
            }
            _ => true,
        }
    }

    /// Waits for up to `hold`.
    pub async fn pass(&self, command: &Command, hold: Duration) -> Result<Pass<'_>, Failure> {
        if self.holds(command) {
            Box::pin(self.wait(command, hold)).await?;
        }
        self.running.update(|count| count + 1);
        Ok(Pass(self))
    }

    async fn wait(&self, command: &Command, hold: Duration) -> Result<(), Failure> {
        let began = tokio::time::Instant::now();
        let opened = async {
            while self.holds(command) {
                self.moved.notified().await;
            }
        };
        let result = timeout(hold.saturating_sub(Waited::so_far()), opened).await;
        Waited::add(began.elapsed());
        let reason = match self.position.get() {
            Position::Starting => "the proxy cannot read whether the keys were switched elsewhere",
            _ => "the proxy cannot learn the outcome of a switch",
        };
        result.map_err(|_| Failure::HoldExpired { hold, reason: reason.into() })
    }
}
