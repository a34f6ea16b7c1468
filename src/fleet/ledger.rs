//! The record of switches, and how its readers agree on the outcome of one.
//!
//! ```text
//!               ┌─► Committed ─┐
//!  Preparing ───┤              ├─► Final     each step by compare-and-set
//!               └─► Aborted ───┘
//! ```
//!
//! The record is kept in two slots, and on the standalone server if one takes part. An outcome is
//! offered to each place in that order, and whatever a place already holds is passed on instead.
//! So any process can finish what another began, and one place may lose its write in a failover.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::home::Decisions;
use super::records::{Problem, Records, command, key, unavailable};
use crate::cluster::Dialer;
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::Reply;

pub(super) const NAME: &str = "switch";
const VERSION: u32 = 1;
const SECOND_SLOT: Slot = SLOT_COUNT as Slot - 1;
/// Proxies that have switched write a flushed record back well within this time.
const WRITE_BACK_TIME: Duration = Duration::from_secs(2);
/// How long one place is waited for before another's word will do.
const HEAD_START: Duration = Duration::from_millis(300);

/// Writes ARGV[3] if its serial and rank are higher, or with ARGV[4] only over the same serial.
/// Returns what the key then holds. The first write of a script lets the others pass `maxmemory`.
const OFFER: &str = "local old = redis.call('HMGET', KEYS[1], 'serial', 'rank', 'record') \
    local serial, known = tonumber(ARGV[1]), tonumber(old[1]) or 0 \
    if serial == known and tonumber(ARGV[2]) > tonumber(old[2]) or serial > known and ARGV[4] == '' then \
      redis.call('HDEL', KEYS[1], 'record') \
      redis.call('HSET', KEYS[1], 'serial', ARGV[1], 'rank', ARGV[2], 'record', ARGV[3]) \
      return ARGV[3] \
    end \
    return serial <= known and old[3]";

/// WAIT covers only what precedes a write of its own connection.
const TOUCH: &str = "redis.call('HDEL', KEYS[1], 'touched') \
    redis.call('HSET', KEYS[1], 'touched', '') redis.call('HDEL', KEYS[1], 'touched')";

pub fn record_key() -> Vec<u8> {
    key(NAME)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Preparing,
    Committed,
    Aborted,
    #[default]
    Final,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Grows with each attempt and each other change. Zero if there is no record.
    pub serial: i64,
    pub phase: Phase,
    /// Until the phase is final, these are the ones from before the attempt.
    pub decisions: Decisions,
    /// How long the proxies wait for an outcome before they abort.
    pub max_pause_ms: u64,
    /// Why the attempt was aborted.
    pub cause: String,
}

impl Record {
    /// The successor. Its serial is the time, so that it outranks records that have been lost.
    pub fn next(&self, now: i64, phase: Phase) -> Self {
        let (serial, decisions) = (now.max(self.serial + 1), self.decisions.clone());
        Self { version: VERSION, serial, phase, decisions, ..Self::default() }
    }

    pub fn committed(&self) -> Self {
        Self { phase: Phase::Committed, ..self.clone() }
    }

    pub fn aborted(&self, cause: impl Into<String>) -> Self {
        Self { phase: Phase::Aborted, cause: cause.into(), ..self.clone() }
    }

    /// Orders records from the oldest to the newest.
    pub fn age(&self) -> (i64, i64) {
        let rank = match self.phase {
            Phase::Preparing => 0,
            Phase::Committed | Phase::Aborted => 1,
            Phase::Final => 2,
        };
        (self.serial, rank)
    }

    pub(super) fn decode(field: &Reply) -> Result<Self, Problem> {
        let Some(text) = field.as_bytes() else { return Ok(Self::default()) };
        let record = serde_json::from_slice::<Self>(text).ok().filter(|it| it.version == VERSION);
        record.ok_or(Problem::Unreadable)
    }

    /// What follows from the outcome, if it has one.
    pub fn finalised(mut self) -> Self {
        if std::mem::take(&mut self.phase) == Phase::Committed {
            self.decisions.switch();
        }
        self
    }
}

/// The places of the record.
pub struct Ledger {
    pub first: Arc<Records>,
    second: Records,
    pub server: Option<Records>,
}

impl Ledger {
    pub fn new(first: Arc<Records>) -> Self {
        Self { second: first.in_slot(SECOND_SLOT), first, server: None }
    }

    pub fn set_server(&mut self, dialer: Option<Arc<Dialer>>) {
        self.server = dialer.map(Records::on_server);
    }

    pub async fn read_at(place: &Records) -> Result<Record, Problem> {
        let fields = place.call(&[command!["HMGET", place.key(NAME), "record"]]).await?;
        Record::decode(&fields.elements().next().unwrap_or(Reply::array(&[])))
    }

    /// For when the first place is late or has failed.
    pub async fn read_second(&self) -> Result<Record, Problem> {
        Self::read_at(&self.second).await
    }

    /// The newer record of the two slots, or that of the one which answers.
    pub async fn read_cluster(&self) -> Result<Record, Problem> {
        let (first, second) = (Self::read_at(&self.first), Self::read_at(&self.second));
        let (first, second) = (Box::pin(first), Box::pin(second));
        let (early, late) = futures_util::future::select(first, second).await.factor_first();
        let record = match early {
            Ok(early) => match tokio::time::timeout(HEAD_START, late).await {
                Ok(Ok(late)) if late.age() > early.age() => Ok(late),
                _ => Ok(early),
            },
            Err(_) => late.await,
        };
        self.second.hang_up();
        record
    }

    async fn offer(place: &Records, record: &Record, must_exist: bool) -> Result<Record, Problem> {
        let (serial, rank) = record.age();
        let body = serde_json::to_vec(record).map_err(unavailable)?;
        let condition = if must_exist { "exists" } else { "" };
        let offer = command!["EVAL", OFFER, 1, place.key(NAME), serial, rank, body, condition];
        Record::decode(&place.call(&[offer]).await?)
    }

    /// Writes a record that needs no agreement. Returns the newest that the first place has.
    pub async fn publish(&self, record: &Record) -> Result<Record, Problem> {
        let held = self.publish_in_cluster(record).await?;
        if let Some(server) = &self.server {
            Self::offer(server, &held, false).await?;
        }
        Ok(held)
    }

    pub async fn publish_in_cluster(&self, record: &Record) -> Result<Record, Problem> {
        let held = Self::offer(&self.first, record, false).await?;
        Self::offer(&self.second, &held, false).await
    }

    /// Writes a final record back wherever that can be done now.
    pub async fn restore(&self, record: &Record) {
        let places = [&*self.first, &self.second].into_iter().chain(&self.server);
        let offers =
            places.map(|it| tokio::time::timeout(HEAD_START, Self::offer(it, record, false)));
        futures_util::future::join_all(offers).await;
    }

    /// If one master has both slots, only its replicas can keep an outcome that it would lose.
    async fn secure_against_one_failover(&self) -> Result<(), Problem> {
        let replicas = self.second.replicas_shared_with(&self.first) as i64;
        if replicas == 0 {
            return Ok(());
        }
        let touch = command!["EVAL", TOUCH, 1, self.second.key(NAME)];
        let wait = command!["WAIT", replicas, HEAD_START.as_millis() as i64];
        match self.second.call(&[touch, wait]).await {
            Ok(_) | Err(Problem::Denied(_)) => Ok(()),
            Err(problem) => Err(problem),
        }
    }

    /// Ends an attempt with the outcome `wish`, unless it has another already, and returns the final
    /// record. After a failure the outcome is unknown, and this must be called again.
    pub async fn settle(&self, wish: &Record) -> Result<Record, Problem> {
        let mut held = Self::offer(&self.first, wish, true).await?;
        if held.serial < wish.serial {
            // The lost record may have said that the switch was made.
            held = wish.aborted("a flush, an eviction or a failover deleted its record");
            match &self.server {
                Some(server) => held = Self::offer(server, &held, false).await?,
                None => sleep(WRITE_BACK_TIME).await,
            }
            held = Self::offer(&self.first, &held, false).await?;
        }
        if held.phase != Phase::Final {
            held = Self::offer(&self.second, &held, false).await?;
            self.secure_against_one_failover().await?;
        }
        if let Some(server) = self.server.as_ref().filter(|_| held.phase == Phase::Committed) {
            held = Self::offer(server, &held, false).await?;
        }
        if held.serial == wish.serial {
            held = held.finalised();
            self.restore(&held).await;
        }
        Ok(held)
    }
}
