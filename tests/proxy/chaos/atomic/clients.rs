//! The clients of atomic keys. Like the others, they never retry.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use fastrand::Rng;

use super::Way::*;
use super::{Book, KEYS, MARKS, Transaction, Way, amount};
use crate::chaos::clients::Stage;
use crate::chaos::history::{Fate, Id};
use crate::support::*;

/// The ways from which each client chooses.
pub const CLIENTS: [&[Way]; 5] = [
    &[Plain],
    &[Plain, Mget, Multi],
    &[Multi, Script, Watch],
    &[Script, Undeclared, Plain],
    &[Watch, Mget, Undeclared],
];

/// Hands out the marks of one round.
pub struct Library {
    round: u64,
    /// For lists and for accounts.
    writers: [AtomicUsize; 2],
}

impl Library {
    pub fn new(round: u64) -> Self {
        Self { round, writers: Default::default() }
    }

    pub fn slots(&self) -> Vec<u16> {
        let book = Book { round: self.round, has_accounts: false, number: 0 };
        (0..KEYS).map(|key| book.slot(key)).collect()
    }

    /// Plays the part of `CLIENTS[client]` until the stage is over.
    pub fn play(&self, stage: &Stage, client: usize, mut rng: Rng) -> Vec<Transaction> {
        let mut done = Vec::new();
        for connection in 0.. {
            let mut socket = stage.proxies.read().unwrap()[(client + connection) % 2].client();
            let mut is_open = rng.bool() || socket.try_call("HELLO 3").is_ok();
            while is_open {
                if stage.is_over.load(Relaxed) {
                    return done;
                }
                let way = CLIENTS[client][rng.usize(..CLIENTS[client].len())];
                let count = if way == Watch { 1 } else { rng.usize(1..=4) };
                let mut batch = Vec::from_iter((done.len()..).take(count).map(|number| {
                    Transaction { connection, ..self.plan(Id(client, number), way, &mut rng) }
                }));
                is_open = exchange(&mut socket, &mut batch);
                done.extend(batch);
                // They wait for each other too, and would get little done with a pause each time.
                if rng.u8(..4) == 0 {
                    stage.pause(&mut rng);
                }
            }
        }
        done
    }

    pub fn plan(&self, id: Id, way: Way, rng: &mut Rng) -> Transaction {
        let mut keys: [usize; KEYS] = std::array::from_fn(|key| key);
        rng.shuffle(&mut keys);
        let has_accounts = way == Mget || rng.bool();
        let transfer = vec![(keys[0], if has_accounts { -1 } else { 1 }), (keys[1], 1)];
        let (reads, writes) = match (way, rng.u8(..4)) {
            (Plain, ..2) => (&keys[..1], Vec::new()),
            (Plain, _) => (&keys[..0], vec![(keys[0], 1)]),
            (Mget, _) | (_, 0) => (&keys[..], Vec::new()),
            (Watch, _) if has_accounts => (&keys[..2], transfer),
            // Two of these would show a write skew.
            (_, 1) => (&keys[1..3], vec![(keys[0], 1)]),
            _ => (&keys[..rng.usize(..4)], transfer),
        };
        let writers = &self.writers[usize::from(has_accounts)];
        let writer = writers.fetch_add(usize::from(!writes.is_empty()), Relaxed);
        Transaction {
            id,
            connection: 0,
            way: if way == Watch && reads.is_empty() { Multi } else { way },
            book: Book { round: self.round, has_accounts, number: writer / MARKS },
            mark: writer % MARKS,
            reads: reads.to_vec(),
            writes,
            time: Instant::now()..=Instant::now(),
            fate: Fate::Disconnected,
        }
    }
}

/// Sends one pipeline, or one transaction with WATCH. Returns whether the connection is still usable.
pub fn exchange(socket: &mut Client, batch: &mut [Transaction]) -> bool {
    let (sent, requests) = (Instant::now(), Vec::from_iter(batch.iter().map(Transaction::opening)));
    let mut is_open = send(socket, requests.iter().flatten()).is_ok();
    for (transaction, requests) in batch.iter_mut().zip(&requests) {
        transaction.fate = match is_open.then(|| transaction.conclude(socket, requests.len())) {
            Some(Ok(fate)) => fate,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Fate::TimedOut,
            _ => Fate::Disconnected,
        };
        transaction.time = sent..=Instant::now();
        is_open = matches!(transaction.fate, Fate::Answered(_) | Fate::Failed(_));
    }
    is_open
}

fn send<'a>(socket: &mut Client, commands: impl Iterator<Item = &'a Command>) -> io::Result<()> {
    socket.try_send_raw(&Vec::from_iter(commands.flat_map(Command::encode)))
}

fn receive(socket: &mut Client, count: usize) -> io::Result<Vec<Value>> {
    (0..count).map(|_| socket.try_reply()).collect()
}

fn error_in(replies: &[Value]) -> Option<String> {
    replies.iter().find_map(|reply| match reply {
        Value::Array(parts) => error_in(parts),
        _ => reply.is_error().then(|| reply.error().into()),
    })
}

fn multi(commands: impl Iterator<Item = Command>) -> Vec<Command> {
    ["MULTI".into()].into_iter().chain(commands).chain(["EXEC".into()]).collect()
}

impl Transaction {
    /// All of its commands, or those up to the MULTI that follows a WATCH.
    fn opening(&self) -> Vec<Command> {
        let reads = self.reads.iter().map(|key| Command::from(self.book.read(*key).join(" ")));
        let writes = self.writes.iter().map(|write| self.write(*write));
        let on_reads =
            |name| Command::new(name).args(self.reads.iter().map(|it| self.book.name(*it)));
        match self.way {
            Plain => reads.chain(writes).collect(),
            Mget => vec![on_reads("MGET")],
            Multi => multi(reads.chain(writes)),
            Watch => [on_reads("WATCH")].into_iter().chain(reads).collect(),
            Script | Undeclared => vec![self.script()],
        }
    }

    fn operand(&self, sign: i64) -> i64 {
        if self.book.has_accounts { amount((self.mark, sign)) } else { self.mark as i64 }
    }

    fn write(&self, (key, sign): (usize, i64)) -> Command {
        let name = if self.book.has_accounts { "INCRBY" } else { "RPUSH" };
        format!("{name} {} {}", self.book.name(key), self.operand(sign)).into()
    }

    /// It overwrites an account, so a write that slips in after its read is lost.
    fn script(&self) -> Command {
        let (list, declared) = match self.way {
            Script => ("KEYS", self.keys().count()),
            _ => ("ARGV", 0),
        };
        let (read, write) = match self.book.has_accounts {
            true => (
                "redis.call('GET', KEY) or '0'",
                "redis.call('SET', KEY, string.format('%.0f', (redis.call('GET', KEY) or 0) + OPERAND))",
            ),
            false => ("redis.call('LRANGE', KEY, 0, -1)", "redis.call('RPUSH', KEY, OPERAND)"),
        };
        let on = |text: &str, place: usize| text.replace("KEY", &format!("{list}[{}]", place + 1));
        let reads = Vec::from_iter((0..self.reads.len()).map(|place| on(read, place)));
        let writes = (0..self.writes.len()).map(|place| {
            let operand = format!("ARGV[{}]", self.keys().count() - declared + place + 1);
            on(write, reads.len() + place).replace("OPERAND", &operand)
        });
        let writes = Vec::from_iter(writes).join(" ");
        Command::new("EVAL")
            .arg(format!("local seen = {{{}}} {writes} return seen", reads.join(", ")))
            .arg(declared.to_string())
            .args(self.keys().map(|key| self.book.name(key)))
            .args(self.writes.iter().map(|(_, sign)| self.operand(*sign).to_string()))
    }

    fn conclude(&self, socket: &mut Client, requests: usize) -> io::Result<Fate> {
        let mut replies = receive(socket, requests)?;
        if let Some(error) = error_in(&replies) {
            if self.way == Watch {
                socket.try_call("UNWATCH")?;
            }
            return Ok(Fate::Failed(error));
        }
        let mut seen = match (self.way, replies.pop().unwrap()) {
            (Watch, last) => {
                replies.push(last);
                return self.commit(socket, replies.split_off(1));
            }
            (Plain, value) => vec![value],
            (_, Value::Array(values)) => values,
            (_, other) => return Ok(Fate::Failed(format!("an odd reply: {other:?}"))),
        };
        seen.truncate(self.reads.len());
        Ok(Fate::Answered(Value::Array(seen)))
    }

    /// The second half of a transaction with WATCH. It overwrites the accounts that it has read.
    fn commit(&self, socket: &mut Client, seen: Vec<Value>) -> io::Result<Fate> {
        let requests = multi(self.writes.iter().map(|&(key, sign)| {
            let place = self.reads.iter().position(|read| *read == key);
            match place
                .filter(|_| self.book.has_accounts)
                .and_then(|it| self.book.entries(&seen[it]))
            {
                Some(entries) => {
                    let balance = entries.into_iter().map(amount).sum::<i64>() + self.operand(sign);
                    format!("SET {} {balance}", self.book.name(key)).into()
                }
                None => self.write((key, sign)),
            }
        }));
        send(socket, requests.iter())?;
        let mut replies = receive(socket, requests.len())?;
        Ok(match (error_in(&replies), replies.pop().unwrap()) {
            (Some(error), _) => Fate::Failed(error),
            (None, null) if null.is_nil() => Fate::Answered(null),
            (None, _) => Fate::Answered(Value::Array(seen)),
        })
    }
}
