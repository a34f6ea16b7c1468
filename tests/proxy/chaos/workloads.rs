//! What the clients send.

use fastrand::Rng;

use super::history::{Action, Id};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Appends,
    Counters,
    FanOuts,
    Transactions,
    Producer,
    Consumer,
    Mover,
    HotWriter,
    HotReader,
    SetMover,
    Renamer,
    Gatherer,
    Overwriter,
    Publisher,
    ShardPublisher,
    Notifier,
}

use Workload::*;

/// One client each.
pub const CAST: [Workload; 25] = [
    Appends,
    Appends,
    Appends,
    Counters,
    Counters,
    FanOuts,
    FanOuts,
    Transactions,
    Producer,
    Consumer,
    Consumer,
    Mover,
    Mover,
    HotWriter,
    HotReader,
    HotReader,
    SetMover,
    Renamer,
    Gatherer,
    Overwriter,
    Overwriter,
    Overwriter,
    Publisher,
    ShardPublisher,
    Notifier,
];

pub const HOT_PREFIX: &str = "hot:";
/// A shelf is not a key but a hash tag. Each token on it is a key of its own, so that RENAME moves
/// it between shelves as SMOVE does between sets, and overwrites no other.
pub const SHELF_PREFIX: &str = "shelf:";
/// The hash tags of the keys that are overwritten after a move start with this.
pub const OVERWRITTEN: &str = "desk";

pub fn on_shelf(shelf: &str, token: &str) -> String {
    format!("{{{shelf}}}{token}")
}

/// An operation before it is sent. All commands but the last are those of a transaction.
pub struct Plan {
    pub action: Action,
    pub keys: Vec<String>,
    pub commands: Vec<Command>,
}

/// Keeps the keys of one round apart from those of the others, and so varies their slots.
#[derive(Clone, Copy)]
pub struct Keys {
    pub round: u64,
}

impl Keys {
    fn family(self, name: &str, size: usize) -> Vec<String> {
        (0..size).map(|index| format!("{name}:{}:{index}", self.round)).collect()
    }

    /// The first two share a slot.
    fn private(self, name: &str, client: usize) -> Vec<String> {
        let mut keys = self.family(&format!("{name}:{client}"), 4);
        keys[1] = format!("{{{}}}twin", keys[0]);
        keys
    }

    pub fn of(self, workload: Workload, client: usize) -> Vec<String> {
        match workload {
            Appends | Transactions => self.private("log", client),
            FanOuts => self.private("value", client),
            Counters => self.family("counter", 3),
            Producer | Consumer => self.family("jobs", 3),
            Mover => self.family("ring", 3),
            HotWriter | HotReader => self.family(&format!("{HOT_PREFIX}value"), 2),
            SetMover => self.family("set", 4),
            Renamer => self.family("shelf", 4),
            Gatherer => self.family("union", 4),
            Overwriter => self.family(OVERWRITTEN, 3),
            Publisher => self.family("channel", 3),
            ShardPublisher => self.family("shard", 3),
            Notifier => self.family("event", 3),
        }
    }

    pub fn all(self) -> Vec<String> {
        let keys = CAST.iter().enumerate().flat_map(|(client, it)| self.of(*it, client));
        keys.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

impl Workload {
    pub fn longest_pipeline(self) -> usize {
        match self {
            Appends => 24,
            Counters | FanOuts | HotReader => 8,
            Transactions | HotWriter | Producer | Consumer => 3,
            Publisher | ShardPublisher | Notifier => 3,
            Mover | Overwriter => 1,
            SetMover | Renamer | Gatherer => 2,
        }
    }

    pub fn plan(self, id: Id, keys: &[String], rng: &mut Rng) -> Plan {
        let (in_order, mut keys) = (keys, keys.to_vec());
        let twins = keys[..2].to_vec();
        rng.shuffle(&mut keys);
        let (one, two, all) = (&keys[..1], &keys[..2], &keys[..]);
        let (first, second, listed) = (&keys[0], &keys[1], keys.join(" "));
        let push = |key: &String| format!("RPUSH {key} {}", id.token(key));
        let plan = |action, keys: &[String], command: String| Plan {
            action,
            keys: keys.to_vec(),
            commands: vec![command.into()],
        };
        match (self, rng.u8(..12)) {
            (Appends, ..3) => plan(Action::Read, one, format!("LINDEX {first} -1")),
            (Appends, _) => plan(Action::Append, one, push(first)),
            (Counters, _) => plan(Action::Increment, one, format!("INCR {first}")),
            (FanOuts, ..6) | (HotReader, ..3) => plan(Action::Read, all, format!("MGET {listed}")),
            (FanOuts, _) => {
                let pairs = all.iter().map(|key| format!(" {key} {}", id.token(key)));
                plan(Action::Set, all, format!("MSET{}", pairs.collect::<String>()))
            }
            (Transactions, choice) => {
                let keys = if choice < 6 { twins } else { keys.clone() };
                let commands = ["MULTI".into()].into_iter().chain(keys.iter().map(push));
                let commands = commands.chain(["EXEC".into()]).map(Command::from).collect();
                Plan { action: Action::Append, keys, commands }
            }
            (Producer, _) | (Mover, 0) => plan(Action::Enqueue, one, push(first)),
            (Consumer, ..3) => plan(Action::Dequeue, one, format!("LPOP {first}")),
            (Consumer, ..6) => plan(Action::Dequeue, all, format!("LMPOP 3 {listed} LEFT")),
            (Consumer, ..8) => plan(Action::Dequeue, one, format!("BLPOP {first} 0.2")),
            (Consumer, _) => plan(Action::Dequeue, all, format!("BLPOP {listed} 0.2")),
            (Mover, ..8) => plan(Action::Move, two, format!("LMOVE {first} {second} LEFT RIGHT")),
            (Mover, _) => {
                plan(Action::Move, two, format!("BLMOVE {first} {second} LEFT RIGHT 0.2"))
            }
            (HotWriter, 0) => plan(Action::Set, one, format!("SET {first} {}", id.token(first))),
            (HotWriter | HotReader, _) => plan(Action::Read, one, format!("GET {first}")),
            (SetMover | Renamer, _) => self.plan_journey(id, in_order, two),
            (Overwriter, _) => plan_overwrite(id, in_order),
            (Publisher | ShardPublisher | Notifier, _) => {
                plan(Action::Announce, one, self.announcement(first, &id.token(first)))
            }
            (Gatherer, ..6) => {
                let source = &in_order[rng.usize(1..in_order.len())];
                let command = format!("SADD {source} {}", id.token(source));
                plan(Action::Place, std::slice::from_ref(source), command)
            }
            (Gatherer, _) => {
                plan(Action::Store, in_order, format!("SUNIONSTORE {}", in_order.join(" ")))
            }
        }
    }

    /// The command by which a workload has subscribers hear a token.
    pub fn announcement(self, topic: &str, token: &str) -> String {
        match self {
            Publisher => format!("PUBLISH {topic} {token}"),
            ShardPublisher => format!("SPUBLISH {topic} {token}"),
            _ => format!("SET {} 1", on_shelf(topic, token)),
        }
    }

    /// A token is placed, and carried to each other place in turn: a return would hide a copy that
    /// was left behind. Its last move is between `any_two`, and so mostly finds nothing.
    fn plan_journey(self, id: Id, places: &[String], any_two: &[String]) -> Plan {
        let (journey, step) = (id.1 / (places.len() + 1), id.1 % (places.len() + 1));
        let stop = |step: usize| places[(journey + step) % places.len()].clone();
        let origin = Id(id.0, id.1 - step);
        let token = origin.token(&stop(0));
        let (action, keys) = match step {
            0 => (Action::Place, vec![stop(0)]),
            _ if step < places.len() => (Action::Carry(origin), vec![stop(step - 1), stop(step)]),
            _ => (Action::Carry(origin), any_two.to_vec()),
        };
        let name = |index: usize| on_shelf(&keys[index], &token);
        let command = match (self, action) {
            (Renamer, Action::Place) => format!("SETNX {} {token}", name(0)),
            (Renamer, _) => format!("RENAME {} {}", name(0), name(1)),
            (_, Action::Place) => format!("SADD {} {token}", keys[0]),
            _ => format!("SMOVE {} {token}", keys.join(" ")),
        };
        Plan { action, keys, commands: vec![command.into()] }
    }
}

/// A new key is renamed across slots, half of the time over another. Whatever the reply, both
/// names are then written for the last time, so that a move which lands late shows at the end.
fn plan_overwrite(id: Id, tags: &[String]) -> Plan {
    let (pair, step) = (id.1 / 9 * 2 + id.1 % 9 / 5, id.1 % 9 % 5);
    let name = |end: usize| on_shelf(&tags[(pair + end) % tags.len()], &format!("{}.{pair}", id.0));
    let (source, destination) = (name(0), name(1));
    let set = |action, key: String| {
        let command = format!("SET {key} {}", id.token(&key)).into();
        Plan { action, keys: vec![key], commands: vec![command] }
    };
    match step + pair % 2 {
        0 => set(Action::Prepare, destination),
        1 => set(Action::Prepare, source),
        2 => {
            let commands = vec![format!("RENAME {source} {destination}").into()];
            Plan { action: Action::Prepare, keys: vec![source, destination], commands }
        }
        3 => set(Action::Overwrite, destination),
        _ => set(Action::Overwrite, source),
    }
}
