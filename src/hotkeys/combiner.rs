//! `hot_keys.combine`: finds the lane of a request, and keeps each client's requests in order.
//!
//! A request in a lane is sent later than it arrived. So in each slot a client uses one lane at a
//! time, and any other request of it there first takes its earlier ones out of that lane.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::lane::{Lane, Passenger, Seats};
use super::ranking::{HotKey, matches_any};
use super::registry::Registry;
use crate::cluster::{Link, Receiver};
use crate::command::Command;
use crate::config::Settings;
use crate::keyspace::Slot;
use crate::net::Reactor;
use crate::resp::Request;

const LONGEST_REQUEST: usize = 4096;
/// Reads of a hot key can all differ, and then gain nothing.
const MOST_LANES: usize = 4096;

pub struct Combiner {
    registry: Arc<Registry>,
    reactor: Rc<Reactor>,
    settings: RefCell<Arc<Settings>>,
    hot: RefCell<AHashSet<Arc<[u8]>>>,
    /// By the link's address in memory, and what the lane's requests have in common.
    lanes: RefCell<AHashMap<Vec<u8>, Rc<Lane>>>,
    /// The lane that a client has last used in a slot.
    latest: RefCell<AHashMap<(u64, Slot), Rc<Lane>>>,
}

/// A request's place in a lane.
pub struct Booking {
    lane: Rc<Lane>,
    command: usize,
    amount: i64,
    is_admitted: bool,
}

impl Combiner {
    pub(super) fn new(registry: Arc<Registry>, reactor: Rc<Reactor>) -> Self {
        Self {
            settings: RefCell::new(registry.settings()),
            registry,
            reactor,
            hot: RefCell::default(),
            lanes: RefCell::default(),
            latest: RefCell::default(),
        }
    }

    pub(super) fn update(&self, hot: &[HotKey]) {
        self.settings.replace(self.registry.settings());
        let is_on = self.settings.borrow().hot_keys.combine;
        self.hot.replace(hot.iter().filter(|_| is_on).map(|it| it.key.clone()).collect());
        self.lanes.borrow_mut().retain(|_, lane| !lane.is_spent());
        self.latest
            .borrow_mut()
            .retain(|(client, _), lane| lane.seats(*client) != Seats::default());
    }

    /// `None` unless this is an increment or a pure read of a hot key, its first argument.
    pub fn book(
        &self,
        command: &Command,
        request: Request<'_>,
        link: impl FnOnce() -> Option<Rc<Link>>,
    ) -> Option<Booking> {
        let (key, settings) = (request.arg(1), &self.settings.borrow().hot_keys);
        let is_hot = self.hot.borrow().contains(key) || matches_any(&settings.always, key);
        if !(is_hot && settings.combine && self.registry.is_on())
            || request.raw().len() > LONGEST_REQUEST
            || matches_any(&settings.never, key)
        {
            return None;
        }
        let link = link()?;
        let mut name = Vec::from(Rc::as_ptr(&link).addr().to_ne_bytes());
        let field = command.adds.and_then(|it| it.field_at).map(|index| request.arg(index));
        let amount = match command.adds {
            Some(increment) => {
                let amount = increment.amount(request)?;
                name.push(if amount < 0 { b'-' } else { b'+' });
                name.extend(request.encoded_args(1..2 + usize::from(field.is_some())));
                amount
            }
            None if command.flags.pure_read => {
                name.extend(request.raw());
                0
            }
            None => return None,
        };
        let mut lanes = self.lanes.borrow_mut();
        if lanes.len() >= MOST_LANES && !lanes.contains_key(&name) {
            return None;
        }
        // Reads that are too many for one lane go on in another.
        if command.adds.is_none() && lanes.get(&name).is_some_and(|it| !it.admits(command.index, 0))
        {
            lanes.remove(&name);
        }
        let lane = lanes.entry(name).or_insert_with(|| {
            let carrier = command.adds.map(|_| match field {
                Some(field) => vec![b"HINCRBY".into(), key.into(), field.into()],
                None => vec![b"INCRBY".into(), key.into()],
            });
            Lane::new(link, self.reactor.clone(), carrier, self.registry.counters.combined.clone())
        });
        let is_admitted = lane.admits(command.index, amount);
        Some(Booking { lane: lane.clone(), command: command.index, amount, is_admitted })
    }

    /// Call it before any request of a client is sent. `None` if that must wait for earlier ones.
    pub fn make_way(&self, client: u64, slot: Slot, booking: Option<&Booking>) -> Option<()> {
        let Some(lane) = self.latest.borrow().get(&(client, slot)).cloned() else {
            return Some(());
        };
        if booking.is_some_and(|it| it.is_admitted && Rc::ptr_eq(&it.lane, &lane)) {
            return Some(());
        }
        (lane.seats(client).in_flight == 0).then(|| lane.withdraw(client))
    }

    pub fn send(
        &self,
        booking: Booking,
        (client, slot): (u64, Slot),
        request: Request<'_>,
        receiver: Rc<dyn Receiver>,
        ticket: u64,
    ) {
        let Booking { lane, command, amount, is_admitted } = booking;
        let (request, since) = (request.raw().to_vec().into(), self.reactor.now());
        let passenger = Passenger { client, receiver, ticket, request, amount, since };
        if is_admitted {
            lane.board(passenger);
            self.latest.borrow_mut().insert((client, slot), lane);
        } else {
            lane.send_alone(command, passenger);
        }
    }
}
