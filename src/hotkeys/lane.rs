//! The requests on one hot key that can go as one command: increments of one sign, or equal reads.
//!
//! One command of a lane is in flight at a time. So a sum that the node refuses, as it overflows,
//! has not been overtaken, and its requests can still run one by one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ahash::AHashMap;
use bytes::Bytes;
use prometheus::IntCounter;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::cluster::{Delivery, Link, Outcome, Reason, Receiver, Refusal};
use crate::net::{Piece, Reactor};
use crate::resp::{Reply, RespWrite};

/// In microseconds. A command is combined only this long after it has succeeded by itself, which
/// shows that its user may run it. A lane whose sum was refused rests for as long.
const TRUST: u64 = 1_000_000;
/// The most requests that one reply is handed to, so that doing so holds up no other client.
const MOST_READS: usize = 256;
const MOST_INCREMENTS: usize = 4096;
/// A near node answers before many increments have gathered. So a sum waits this long for as many
/// clients as the last one found busy, up to this number. A lone client never waits.
const LINGER: Duration = Duration::from_millis(1);
const MOST_AWAITED: usize = 12;

/// One client's request.
pub struct Passenger {
    pub client: u64,
    pub receiver: Rc<dyn Receiver>,
    pub ticket: u64,
    pub request: Bytes,
    /// Zero for a read.
    pub amount: i64,
    pub since: u64,
}

impl Passenger {
    fn deliver(self, outcome: Outcome<Piece<'_>>, lane: &Lane) {
        let (request, micros) = (Piece::of(&self.request), lane.reactor.now() - self.since);
        self.receiver
            .receive(self.ticket, Delivery { outcome, request, micros, node: &lane.link.node });
    }
}

/// How many of a client's requests wait in a lane, and how many of its increments are in flight.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Seats {
    pub waiting: usize,
    pub in_flight: usize,
}

pub struct Lane {
    link: Rc<Link>,
    reactor: Rc<Reactor>,
    /// The command that carries a sum, without that. `None` for reads.
    carrier: Option<Vec<Vec<u8>>>,
    waiting: RefCell<Vec<Passenger>>,
    sum: Cell<i64>,
    in_flight: RefCell<Vec<Passenger>>,
    seats: RefCell<AHashMap<u64, Seats>>,
    /// By the command's index, when it last succeeded by itself.
    proven: RefCell<AHashMap<usize, u64>>,
    rests_until: Cell<u64>,
    is_scheduled: Cell<bool>,
    awaited_clients: Cell<usize>,
    has_filled: Notify,
    saved: IntCounter,
}

impl Lane {
    pub fn new(
        link: Rc<Link>,
        reactor: Rc<Reactor>,
        carrier: Option<Vec<Vec<u8>>>,
        saved: IntCounter,
    ) -> Rc<Self> {
        Rc::new(Self {
            link,
            reactor,
            carrier,
            waiting: RefCell::default(),
            sum: Cell::new(0),
            in_flight: RefCell::default(),
            seats: RefCell::default(),
            proven: RefCell::default(),
            rests_until: Cell::new(0),
            is_scheduled: Cell::new(false),
            awaited_clients: Cell::new(0),
            has_filled: Notify::new(),
            saved,
        })
    }

    pub fn seats(&self, client: u64) -> Seats {
        self.seats.borrow().get(&client).copied().unwrap_or_default()
    }

    /// Whether it holds nothing that is worth keeping.
    pub fn is_spent(&self) -> bool {
        let now = self.reactor.now();
        self.waiting.borrow().is_empty()
            && self.in_flight.borrow().is_empty()
            && now >= self.rests_until.get()
            && self.proven.borrow().values().all(|at| now - at > TRUST)
    }

    pub fn admits(&self, command: usize, amount: i64) -> bool {
        let (waiting, now) = (self.waiting.borrow().len(), self.reactor.now());
        if self.carrier.is_none() {
            return waiting < MOST_READS;
        }
        waiting < MOST_INCREMENTS
            && self.sum.get().checked_add(amount).is_some()
            && now >= self.rests_until.get()
            && self.proven.borrow().get(&command).is_some_and(|at| now - at <= TRUST)
    }

    /// Sends a request that is not admitted by itself.
    pub fn send_alone(self: &Rc<Self>, command: usize, passenger: Passenger) {
        let trial = Trial { lane: self.clone(), command, receiver: passenger.receiver };
        self.link.send(Piece::of(&passenger.request), Rc::new(trial), passenger.ticket);
    }

    pub fn board(self: &Rc<Self>, passenger: Passenger) {
        self.reseat(passenger.client, |seats| seats.waiting += 1);
        self.sum.update(|sum| sum + passenger.amount);
        self.waiting.borrow_mut().push(passenger);
        self.schedule();
        if self.is_full() {
            self.has_filled.notify_waiters();
        }
    }

    fn is_full(&self) -> bool {
        self.seats.borrow().len() >= self.awaited_clients.get()
    }

    /// Sends a client's waiting requests by themselves, ahead of its next one.
    pub fn withdraw(&self, client: u64) {
        let mut own = Vec::new();
        for _ in 0..self.seats(client).waiting {
            let mut waiting = self.waiting.borrow_mut();
            let newest = waiting.iter().rposition(|it| it.client == client);
            own.extend(newest.map(|index| waiting.remove(index)));
        }
        self.reseat(client, |seats| seats.waiting = 0);
        for passenger in own.into_iter().rev() {
            self.sum.update(|sum| sum - passenger.amount);
            match self.link.is_closed() {
                true => passenger.deliver(self.not_run(), self),
                false => self.link.send(
                    Piece::of(&passenger.request),
                    passenger.receiver,
                    passenger.ticket,
                ),
            }
        }
    }

    fn reseat(&self, client: u64, change: impl FnOnce(&mut Seats)) {
        let mut seats = self.seats(client);
        change(&mut seats);
        match seats == Seats::default() {
            true => self.seats.borrow_mut().remove(&client),
            false => self.seats.borrow_mut().insert(client, seats),
        };
    }

    /// The new task runs after all that are ready in this turn.
    fn schedule(self: &Rc<Self>) {
        let is_ready = self.in_flight.borrow().is_empty() && !self.waiting.borrow().is_empty();
        if is_ready && !self.is_scheduled.replace(true) {
            let lane = self.clone();
            tokio::task::spawn_local(async move {
                if !lane.is_full() {
                    let _ = timeout(LINGER, lane.has_filled.notified()).await;
                }
                lane.depart();
            });
        }
    }

    fn depart(self: Rc<Self>) {
        self.is_scheduled.set(false);
        if self.link.is_closed() {
            return self.turn_waiting_back();
        }
        let (passengers, sum) = (self.waiting.take(), self.sum.take());
        let request = match (&passengers[..], &self.carrier) {
            ([], _) => return,
            ([_, _, ..], Some(carrier)) => {
                let mut request = Vec::new();
                request.put_strings(&[&carrier[..], &[sum.to_string().into()]].concat());
                request.into()
            }
            ([first, ..], _) => first.request.clone(),
        };
        let is_sum = self.carrier.is_some() && passengers.len() > 1;
        for passenger in &passengers {
            self.reseat(passenger.client, |seats| {
                seats.waiting -= 1;
                seats.in_flight += usize::from(is_sum);
            });
        }
        self.in_flight.replace(passengers);
        self.link.send(Piece::of(&request), self.clone(), 0);
    }

    fn turn_waiting_back(&self) {
        self.sum.set(0);
        self.seats.borrow_mut().clear();
        self.waiting.take().into_iter().for_each(|it| it.deliver(self.not_run(), self));
    }

    /// Leaves a request to its client's recovery, which sends it by itself and in order.
    fn not_run(&self) -> Outcome<Piece<'static>> {
        Outcome::Refused(Refusal { node: self.link.node.clone(), reason: Reason::TryAgain })
    }

    /// Gives each increment the value that the counter had right after it.
    fn share_out(&self, passengers: Vec<Passenger>, total: i64) {
        let mut value = passengers.iter().fold(total, |value, it| value.wrapping_sub(it.amount));
        let mut reply = Vec::new();
        for passenger in passengers {
            value = value.wrapping_add(passenger.amount);
            reply.clear();
            reply.put_integer(value);
            passenger.deliver(Outcome::Replied(Piece::Small(&reply)), self);
        }
    }
}

impl Receiver for Lane {
    fn receive(self: Rc<Self>, _: u64, Delivery { outcome, .. }: Delivery<'_>) {
        let passengers = self.in_flight.take();
        if self.carrier.is_some() {
            let is_unseated =
                passengers.first().is_some_and(|it| self.seats(it.client) == Seats::default());
            let busy_clients = self.seats.borrow().len() + usize::from(is_unseated);
            self.awaited_clients.set(busy_clients.min(MOST_AWAITED));
        }
        passengers.iter().for_each(|it| self.reseat(it.client, |seats| seats.in_flight = 0));
        let (is_sum, others) =
            (self.carrier.is_some() && passengers.len() > 1, passengers.len() - 1);
        let outcome = match outcome {
            Outcome::Replied(reply) if is_sum => {
                match Reply::from_raw(reply.to_bytes()).as_integer() {
                    Some(total) => {
                        self.saved.inc_by(others as u64);
                        self.share_out(passengers, total);
                        return self.schedule();
                    }
                    None => {
                        self.rests_until.set(self.reactor.now() + TRUST);
                        self.not_run()
                    }
                }
            }
            other => other,
        };
        passengers.into_iter().for_each(|it| it.deliver(outcome.clone(), &self));
        if let Outcome::Replied(_) = outcome {
            self.saved.inc_by(others as u64);
            self.schedule();
        } else {
            self.turn_waiting_back();
        }
    }

    fn is_script(&self, _: u64) -> bool {
        false
    }

    fn acts_for_others(&self) -> bool {
        true
    }
}

/// Notes that a command has succeeded by itself.
struct Trial {
    lane: Rc<Lane>,
    command: usize,
    receiver: Rc<dyn Receiver>,
}

impl Receiver for Trial {
    fn receive(self: Rc<Self>, ticket: u64, delivery: Delivery<'_>) {
        let has_counted =
            matches!(&delivery.outcome, Outcome::Replied(reply) if reply.starts_with(b":"));
        if has_counted {
            self.lane.proven.borrow_mut().insert(self.command, self.lane.reactor.now());
        }
        self.receiver.clone().receive(ticket, delivery);
    }

    fn is_script(&self, _: u64) -> bool {
        false
    }

    fn acts_for_others(&self) -> bool {
        true
    }
}
