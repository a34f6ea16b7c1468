//! What the clients asked and were told, what was done to the cluster, and what was left in it.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Instant, SystemTime};

use super::atomic::Transactions;
use super::listeners::Kind;
use crate::support::*;

#[derive(Clone, Default)]
pub struct History {
    /// Each client's operations are in the order in which it sent them.
    pub operations: Vec<Operation>,
    pub subscriptions: Vec<Subscription>,
    /// Those on atomic keys.
    pub transactions: Transactions,
    /// How often a proxy was killed or frozen while it held a lock.
    pub stopped_lock_holders: usize,
    pub disruptions: Vec<Disruption>,
    /// When nodes were killed or frozen, or the links between them were replaced.
    pub crashes: Vec<RangeInclusive<Instant>>,
    /// When slots changed hands by plan.
    pub handovers: Vec<RangeInclusive<Instant>>,
    pub atomic_migrations: Vec<RangeInclusive<Instant>>,
    pub exposures: Vec<Exposure>,
    /// When the cluster bus could lose or delay what was published on the channels of some slots.
    pub bus_outages: Vec<Exposure>,
    /// The tokens in each key or on each shelf, read from the nodes at the end.
    pub remains: BTreeMap<String, Vec<String>>,
}

/// Names an operation: its client, and its number among that client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub usize, pub usize);

impl Id {
    /// What the operation writes to `key`. No two writes have the same token.
    pub fn token(self, key: &str) -> String {
        format!("{}.{}@{key}", self.0, self.1)
    }

    pub fn in_token(token: &str) -> Option<Self> {
        let (client, number) = token.split_once('@')?.0.split_once('.')?;
        Some(Self(client.parse().ok()?, number.parse().ok()?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Adds a token to each key, a list that only this client writes.
    Append,
    /// Writes a token to each key, a string that only this client writes.
    Set,
    /// Reads the latest token of each key.
    Read,
    Increment,
    /// Adds a token to a queue. Queues whose names agree up to the last colon are a family.
    Enqueue,
    /// Takes a token from the first of the queues that has one.
    Dequeue,
    /// Moves a token from one queue to another of its family.
    Move,
    /// Puts a token in a set or on a shelf, of a family that only this client uses.
    Place,
    /// Moves the token of that operation from the first set or shelf to the second, if it is there.
    Carry(Id),
    /// Overwrites the first set with the union of the others.
    Store,
    /// Sets a new key, or renames it, for an `Overwrite` to follow.
    Prepare,
    /// Writes a token to the source or destination of a RENAME. Nothing writes that key again.
    Overwrite,
    /// Sends a token to a channel, or sets a key of its name, which only this client does there.
    Announce,
}

impl Action {
    /// Whether its keys are checked together, not one by one.
    pub fn is_on_a_family(self) -> bool {
        use Action::*;
        matches!(self, Enqueue | Dequeue | Move | Place | Carry(_) | Store)
    }
}

#[derive(Clone)]
pub struct Operation {
    pub id: Id,
    /// How often the client had reconnected before.
    pub connection: usize,
    pub action: Action,
    pub keys: Vec<String>,
    pub time: RangeInclusive<Instant>,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Answered(Value),
    Failed(String),
    Disconnected,
    TimedOut,
}

/// The one error that is an answer: RENAME found nothing to move.
pub fn is_no_such_key(reply: &Value) -> bool {
    reply.is_error() && reply.error() == "ERR no such key"
}

impl Operation {
    pub fn answer(&self) -> Option<&Value> {
        match &self.fate {
            Fate::Answered(value) => Some(value),
            _ => None,
        }
    }

    /// The proxy said that it did not run. A command on several slots may have run in part.
    pub fn was_refused(&self) -> bool {
        let says_so = |text: &str| text.contains("did not run") || text.contains("changed nothing");
        self.is_in_one_slot() && matches!(&self.fate, Fate::Failed(text) if says_so(text))
    }

    pub fn is_in_doubt(&self) -> bool {
        self.answer().is_none() && !self.was_refused()
    }

    pub fn is_in_one_slot(&self) -> bool {
        self.keys.iter().all(|key| slot_of(key) == slot_of(&self.keys[0]))
    }

    pub fn shares_connection_with(&self, other: &Self) -> bool {
        (self.id.0, self.connection) == (other.id.0, other.connection)
    }

    pub fn overlaps(&self, time: &RangeInclusive<Instant>) -> bool {
        self.time.start() <= time.end() && time.start() <= self.time.end()
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, connection, action, keys, time, fate } = self;
        let (sent, taken) = (as_logged(*time.start()), *time.end() - *time.start());
        write!(f, "{id:?}/{connection} {action:?} {keys:?} at {sent} +{taken:.0?}: {fate:?}")
    }
}

/// One connection of a subscriber.
#[derive(Clone)]
pub struct Subscription {
    pub kind: Kind,
    pub topics: Vec<String>,
    /// From the last confirmation on.
    pub time: RangeInclusive<Instant>,
    pub was_closed: bool,
    pub tokens: Vec<String>,
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = (as_logged(*self.time.start()), as_logged(*self.time.end()));
        let end = if self.was_closed { "closed" } else { "still open" };
        write!(f, "{:?} from {from}, {end} at {to}", self.kind)
    }
}

/// A moment as the logs of the proxies would give it.
pub fn as_logged(moment: Instant) -> impl fmt::Display {
    humantime::format_rfc3339_millis(SystemTime::now() - moment.elapsed())
}

/// A time in which operations may fail. Planned changes to the cluster are not among them.
#[derive(Clone)]
pub struct Disruption {
    pub time: RangeInclusive<Instant>,
    pub kills_a_proxy: bool,
}

/// A time in which a doomed master may have acknowledged writes that its replica never got. It
/// starts at a moment up to which the replica is known to have everything.
#[derive(Clone)]
pub struct Exposure {
    pub time: RangeInclusive<Instant>,
    pub slots: HashSet<u16>,
}

impl Exposure {
    pub fn covers(&self, operation: &Operation, key: &str) -> bool {
        operation.overlaps(&self.time) && self.slots.contains(&slot_of(key))
    }
}

impl History {
    /// Whether asynchronous replication may have undone what an operation did to `key`.
    pub fn is_exposed(&self, operation: &Operation, key: &str) -> bool {
        self.exposures.iter().any(|it| it.covers(operation, key))
    }

    pub fn remains_of(&self, key: &str) -> &[String] {
        self.remains.get(key).map_or(&[], Vec::as_slice)
    }
}
