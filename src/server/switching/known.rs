//! What this proxy knows of the record of switches, and how it reads that from its places.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::timeout;

use crate::cluster::{Dialer, Identity};
use crate::fleet::{Answer, Board, Fleet, Home, Ledger, Phase, Problem, Record};

/// The time between two readings: in an attempt, with outdated settings, and after a failure.
pub const QUICK: Duration = Duration::from_millis(5);
pub const WATCHFUL: Duration = Duration::from_millis(500);
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long the first slot is waited for before the second is asked too.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long the cluster or the standalone server is waited for when the other has answered.
const STRAGGLER: Duration = Duration::from_millis(600);

pub struct Known {
    fleet: Arc<Fleet>,
    pub ledger: Ledger,
    /// The newest that has been read.
    pub record: Record,
}

impl Known {
    pub fn new(fleet: Arc<Fleet>, server: Option<Arc<Dialer>>) -> Self {
        let mut ledger = Ledger::new(fleet.records.clone());
        ledger.set_server(server);
        Self { fleet, ledger, record: Record::default() }
    }

    /// Returns whether the place that held it is behind.
    pub fn learn(&mut self, record: Record) -> bool {
        let is_behind = record.age() < self.record.age();
        if !is_behind {
            self.fleet.has_record.store(record.serial > 0, Relaxed);
            self.record = record;
        }
        is_behind
    }

    /// The record, with the rest of the board unless only the second slot has answered.
    async fn read_board(&self) -> Result<(Record, Option<Board>), Problem> {
        let mut first =
            pin!(async { self.ledger.first.board().await.map(|it| (it.record.clone(), Some(it))) });
        let second = async { Ok((self.ledger.read_second().await?, None)) };
        match timeout(HEAD_START, &mut first).await {
            Ok(Err(Problem::Unavailable(_))) => second.await,
            Ok(board) => board,
            Err(_) => tokio::select! {
                board = first => board,
                Ok::<_, Problem>(board) = second => Ok(board),
            },
        }
    }

    /// Reads all places, and writes the record back where it has been lost.
    pub async fn read(&mut self, home: &Home) -> Result<Option<Board>, Problem> {
        let (of_cluster, of_server) = match &self.ledger.server {
            Some(server) => either_or_both(self.read_board(), Ledger::read_at(server)).await,
            None => (self.read_board().await, Err(Problem::Unavailable(String::new()))),
        };
        let (of_cluster, board) = match (of_cluster, &of_server) {
            (Ok((record, board)), _) => (Some(record), board),
            (Err(_), Ok(_)) if home.server().is_some() => (None, None),
            (Err(_), Err(denial @ Problem::Denied(_))) => return Err(denial.clone()),
            (Err(problem), _) => return Err(problem),
        };
        let mut is_lost = of_cluster.is_some_and(|it| self.learn(it));
        // Nothing is written to a source before the first attempt to leave it.
        is_lost |= of_server.is_ok_and(|it| self.learn(it))
            && self.record.decisions.home.as_ref() == Some(home);
        if is_lost && self.record.phase == Phase::Final {
            self.write_back(home).await;
        }
        Ok(board)
    }

    async fn write_back(&mut self, home: &Home) {
        let is_home = self.record.decisions.home.as_ref() == Some(home);
        let server = self.ledger.server.take_if(|_| !is_home);
        self.ledger.restore(&self.record).await;
        self.ledger.server = self.ledger.server.take().or(server);
    }

    /// The time between two readings in an attempt. A large fleet must not flood the record's master.
    pub fn quick(&self) -> Duration {
        QUICK + Duration::from_micros(50) * self.fleet.size() as u32
    }

    pub async fn answer(&self, serial: i64, answer: Answer) -> Result<(), Problem> {
        self.ledger.first.answer(serial, &Identity::own().id, &answer).await
    }
}

/// Waits for both, but not for long once one has succeeded.
async fn either_or_both<A, B>(
    one: impl Future<Output = Result<A, Problem>>,
    other: impl Future<Output = Result<B, Problem>>,
) -> (Result<A, Problem>, Result<B, Problem>) {
    async fn late<T>(
        is_needed: bool,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let patience = if is_needed { Duration::MAX } else { STRAGGLER };
        timeout(patience, work).await.unwrap_or(Err(Problem::Unavailable(String::new())))
    }
    match select(pin!(one), pin!(other)).await {
        Either::Left((one, other)) => {
            let other = late(one.is_err(), other).await;
            (one, other)
        }
        Either::Right((other, one)) => (late(other.is_err(), one).await, other),
    }
}
