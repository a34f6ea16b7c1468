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

pub struct Gate {
    /// That of the switch, and whether the atomic keys are changing. Either closes the gate.
    causes: Cell<(Position, bool)>,
    position: Cell<Position>,
    moved: Notify,
    /// The operations that have passed and not ended.
    running: Cell<usize>,
}

impl Default for Gate {
    fn default() -> Self {
        let (position, moved, running) = Default::default();
        Self { causes: Cell::new((Position::Starting, true)), position, moved, running }
    }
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
        self.set_causes(position, self.is_held());
    }

    pub fn is_held(&self) -> bool {
        self.causes.get().1
    }

    pub fn set_held(&self, is_held: bool) {
        self.set_causes(self.causes.get().0, is_held);
    }

    fn set_causes(&self, position: Position, is_held: bool) {
        self.causes.set((position, is_held));
        let is_closed = is_held && position == Position::Open;
        self.position.set(if is_closed { Position::Switching } else { position });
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
        let reason = match self.causes.get().0 {
            Position::Open => "the proxy is putting keyspace.atomic in force",
            Position::Starting => "the proxy cannot read whether the keys were switched elsewhere",
            _ => "the proxy cannot learn the outcome of a switch",
        };
        result.map_err(|_| Failure::HoldExpired { hold, reason: reason.into() })
    }
}
