//! One client's random requests, through a `Pipeline` to a disturbed cluster.

use std::cell::RefCell;
use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;

use super::cluster::{Cluster, Keys, Outcome, Request, SLOTS};
use super::promises::{Answer, Part};
use crate::client::ordering::{
    Action, Fate, Label, Message, Output, Pipeline, Resend, Ticket, Unsettled, Way,
};
use crate::cluster::{Failure, LinkSet, Reason, Risk, builtin_commands};
use crate::command::{Call, CommandTable};
use crate::config::Address;
use crate::execute::fan_out::Split;
use crate::net::Piece;
use crate::resp::{Reply, RequestBuf};

/// Each request's reply is its number, which must be one digit.
const MOST_REQUESTS: u8 = 8;
const MOST_EVENTS: usize = 100_000;

/// A way to keep from the pipeline something that it relies on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    LostIsNotRun,
    NothingIsFragile,
    RoutesNeverChange,
    KeysAreHidden,
    SendsBehindRefusal,
    RepliesPassRefusal,
    MessagesDoNotWait,
    MessagesIgnoreNewRoutes,
    ShedsAnyReply,
    RepliesInOrderOfArrival,
}

/// By slot, keys, and whether it writes. Without keys, a write is a message.
static CALLS: LazyLock<[[[Call; 2]; 4]; SLOTS]> = LazyLock::new(|| {
    ["{a}", "{b}"].map(|tag| {
        [
            // A channel that is named after a key must not be taken for it.
            ["PUBLISH {}1 m"; 2],
            ["GET {}1", "INCR {}1"],
            ["GET {}2", "INCR {}2"],
            ["SINTER {}1 {}2", "RENAME {}1 {}2"],
        ]
        .map(|pair| pair.map(|text| call(&text.replace("{}", tag))))
    })
});
static FAN_OUTS: LazyLock<[Call; 2]> =
    LazyLock::new(|| ["EXISTS {a}1 {b}1", "DEL {a}1 {b}1"].map(call));

fn call(text: &str) -> Call {
    static TABLE: LazyLock<CommandTable> = LazyLock::new(|| {
        let mut table = CommandTable::default();
        table.learn(&builtin_commands::reply());
        table
    });
    let request = RequestBuf::new(&Vec::from_iter(text.split(' ')));
    Call::new(TABLE.find(request.view()).unwrap(), request)
}

impl Output for RefCell<Vec<u8>> {
    fn put(&self, frame: Piece<'_>) {
        self.borrow_mut().extend_from_slice(&frame);
    }

    fn put_last(&self, frame: Piece<'_>) {
        self.put(frame);
    }

    fn write(&self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.borrow_mut());
    }

    fn expect_more(&self, _: bool) {}
}

pub struct History {
    rng: Rng,
    bug: Option<Bug>,
    pipeline: Pipeline,
    pub cluster: Cluster,
    /// Whom the proxy takes for each slot's owner, and how often that has changed.
    routes: [usize; SLOTS],
    generation: u64,
    importers: [Option<usize>; SLOTS],
    nodes_have_limits: bool,
    /// With how many of its steps are in flight.
    resends: [Option<(Resend, usize)>; SLOTS],
    /// The generation of the requests in flight.
    generation_in_use: u64,
    pub requests: u8,
    /// By ticket. The place of a whole fan-out has none.
    pub parts: Vec<Option<Part>>,
    pub output: RefCell<Vec<u8>>,
}

impl History {
    /// Runs until every request has its reply, or for so long that none will come.
    pub fn run(seed: u64, bug: Option<Bug>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut history = Self {
            nodes_have_limits: rng.u8(..4) == 0,
            requests: rng.u8(2..=MOST_REQUESTS),
            rng,
            bug,
            pipeline: Pipeline::default(),
            cluster: Cluster::new(),
            routes: [0, 1],
            generation: 0,
            generation_in_use: 0,
            importers: [None; SLOTS],
            resends: Default::default(),
            parts: Vec::new(),
            output: RefCell::default(),
        };
        let (mut taken, mut disturbances) = (0, history.rng.u8(1..8));
        for _ in 0..MOST_EVENTS {
            match history.rng.u8(..8) {
                _ if taken == history.requests && history.pipeline.is_empty() => break,
                0..3 if taken < history.requests => {
                    taken += u8::from(history.take_request(taken).is_some())
                }
                3 if disturbances > 0 => {
                    disturbances -= 1;
                    history.disturb();
                }
                _ => {
                    let answer = history.cluster.advance(&mut history.rng);
                    answer.into_iter().for_each(|it| history.receive(it));
                }
            }
            history.release_messages();
            history.recover();
        }
        history
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    fn disturb(&mut self) {
        self.cluster.disturb(&mut self.rng).into_iter().for_each(|it| self.receive(it));
        match self.rng.usize(..8) {
            // Another client, or a refresh, has found out.
            slot @ 0..SLOTS => self.route(slot, self.cluster.slots[slot].owner),
            SLOTS => self.pipeline.note_heavy(0),
            3 => {
                self.pipeline.note_round_trip(self.rng.u64(..10_000));
                self.pipeline.fit_window(self.rng.usize(..1 << 30));
            }
            _ => {}
        }
    }

    fn route(&mut self, slot: usize, owner: usize) {
        self.generation +=
            u64::from(self.routes[slot] != owner && !self.has(Bug::RoutesNeverChange));
        self.routes[slot] = owner;
    }

    /// `None` if the pipeline has the request wait. The client then thinks of another.
    fn take_request(&mut self, number: u8) -> Option<()> {
        (self.pipeline.takes_requests(self.generation) && self.pipeline.has_room()).then_some(())?;
        self.generation_in_use = self.generation;
        let (slot, keys) = (self.rng.usize(..SLOTS), [0, 1, 1, 1, 2, 2, 3, 3][self.rng.usize(..8)]);
        let (is_write, fans_out) =
            (keys == 0 || self.rng.bool(), keys == 1 && self.rng.u8(..4) == 0);
        let call = if fans_out { &FAN_OUTS } else { &CALLS[slot][usize::from(keys)] };
        let call = &call[usize::from(is_write)];
        let is_message = keys == 0 && !self.has(Bug::MessagesDoNotWait);
        let label = |slot| Label { slot: slot as u16, is_message, ..Label::of(call.command) };
        let likeness = (keys == 0b11).then_some(slot as u64);
        let mut slots = if fans_out { 0..SLOTS } else { slot..slot + 1 };
        let risk = match is_write {
            true => Risk::Write,
            false if slots.clone().any(|it| self.pipeline.is_written(it as u16)) => {
                Risk::ReadAfterWrite
            }
            false => Risk::Read,
        };
        (!slots.any(|slot| self.pipeline.must_wait(label(slot), likeness))).then_some(())?;
        let set = self.pipeline.choose_links(risk, self.nodes_have_limits, 0, || None)?;
        if is_message && self.pipeline.holds_messages() {
            self.parts.push(Some(Part { request: number, slot, keys, is_write, answer: None }));
            self.pipeline.hold_message(label(slot), set, Bytes::from_static(&[0]), 0);
            return Some(());
        }
        if !fans_out {
            let is_fragile = likeness.is_some() && !self.has(Bug::NothingIsFragile);
            self.send(
                number,
                keys,
                label(slot),
                set,
                if is_fragile { Way::Fragile(likeness) } else { Way::Plain },
            );
            return Some(());
        }
        let whole = self.pipeline.reserve(label(0), Way::Plain);
        self.parts.push(None);
        for slot in 0..SLOTS {
            let label = Label { part: slot as u16 + 1, ..label(slot) };
            self.send(number, keys, label, set, Way::Plain);
        }
        self.pipeline.set_split(whole, Split::by_slot(call.command, call.view()).unwrap());
        Some(())
    }

    fn send(&mut self, request: u8, keys: Keys, label: Label, set: LinkSet, way: Way) {
        let (slot, is_write) = (usize::from(label.slot), label.is_write);
        self.parts.push(Some(Part { request, slot, keys, is_write, answer: None }));
        let has_link = self.rng.u8(..32) > 0;
        match self.pipeline.send(label, set, way, 0) {
            Ok(ticket) | Err(ticket) if !has_link => self.set_aside(ticket, Fate::NotRun),
            Err(ticket) if !self.has(Bug::SendsBehindRefusal) => {
                self.set_aside(ticket, Fate::NotRun)
            }
            Ok(ticket) | Err(ticket) => {
                let request = Request { part: ticket as usize, slot, keys, asking: false };
                self.cluster.send(self.routes[slot], set, request);
            }
        }
    }

    fn release_messages(&mut self) {
        let ignores_routes = self.has(Bug::MessagesIgnoreNewRoutes);
        let generation = if ignores_routes { self.generation_in_use } else { self.generation };
        while let Some(message) = self.pipeline.release_message(generation) {
            match message {
                Ok(Message { ticket, set, .. }) if self.rng.u8(..32) > 0 => {
                    let (part, slot) = (ticket as usize, self.pipeline.label(ticket).slot.into());
                    let request = Request { part, slot, keys: 0, asking: false };
                    self.cluster.send(self.routes[slot], set, request);
                }
                Ok(message) | Err(message) => self.set_aside(message.ticket, Fate::NotRun),
            }
        }
    }

    fn set_aside(&mut self, ticket: Ticket, fate: Fate) {
        let keys = self.parts[ticket as usize].unwrap().keys;
        let request = Bytes::from_static(&[0, 1, 2, 3][usize::from(keys)..]);
        self.pipeline.set_aside(Unsettled { ticket, request, fate, began: 0 });
    }

    fn receive(&mut self, (node, request, outcome): (usize, Request, Outcome)) {
        let (ticket, slot) = (request.part as Ticket, request.slot);
        let anywhere = || Address { host: "".into(), port: 0 };
        let fate = match outcome {
            Outcome::Ran(moment) => Fate::Ran(Reply::integer(moment.into())),
            Outcome::Lost if !self.has(Bug::LostIsNotRun) => Fate::Lost(node),
            _ if self.resends[slot].is_some() => Fate::NotRun,
            Outcome::Moved(_) => Fate::after(&Reason::Moved(anywhere())),
            Outcome::Ask(_) => Fate::after(&Reason::Ask(anywhere())),
            Outcome::TryAgain => Fate::after(&Reason::TryAgain),
            Outcome::Unavailable | Outcome::Lost => Fate::after(&Reason::Unavailable("".into())),
        };
        let Some((mut resend, in_flight)) = self.resends[slot].take() else {
            let may_shed = self.pipeline.may_shed(ticket) || self.has(Bug::ShedsAnyReply);
            return match outcome {
                Outcome::Ran(_) if may_shed && self.rng.u8(..8) == 0 => {
                    self.set_aside(ticket, Fate::Shed(1))
                }
                Outcome::Ran(moment)
                    if self.has(Bug::RepliesPassRefusal) && self.pipeline.accept_reply(0, 0) =>
                {
                    self.answer(ticket, Answer::Ran(moment));
                }
                Outcome::Ran(moment) if self.pipeline.accept_reply(ticket, 0) => {
                    self.answer(ticket, Answer::Ran(moment))
                }
                _ => self.set_aside(ticket, fate),
            };
        };
        resend.steps().iter_mut().find(|step| step.ticket == ticket).unwrap().fate = fate;
        match outcome {
            Outcome::Moved(owner) => self.route(slot, owner),
            Outcome::Ask(importer) => self.importers[slot] = Some(importer),
            _ => {}
        }
        if in_flight > 1 {
            self.resends[slot] = Some((resend, in_flight - 1));
            return;
        }
        if matches!(outcome, Outcome::Unavailable | Outcome::TryAgain) && self.rng.u8(..3) == 0 {
            resend.give_up(&Failure::UserRevoked);
        }
        self.pipeline.resent(resend);
    }

    fn recover(&mut self) {
        if self.pipeline.is_ripe_for_recovery() {
            let hides_keys = self.has(Bug::KeysAreHidden);
            self.pipeline.begin_recovery(|label, keys| {
                let call = &CALLS[usize::from(label.slot)][usize::from(keys[0])]
                    [usize::from(label.is_write)];
                let key_positions =
                    if hides_keys { Vec::new() } else { call.key_positions.clone() };
                Call { key_positions, request: call.request.clone(), ..*call }
            });
        }
        while let Some(action) = self.pipeline.poll_recovery() {
            match action {
                Action::Answer(answer) => self.answer(
                    answer.ticket,
                    match answer.result {
                        Ok(reply) => Answer::Ran(reply.as_integer().unwrap() as u32),
                        Err(Failure::OutcomeUnknown) => Answer::Unknown,
                        Err(Failure::WouldReorder) => Answer::WouldReorder,
                        Err(_) => Answer::GaveUp,
                    },
                ),
                Action::Resend(mut resend) => {
                    let slot = usize::from(resend.steps()[0].slot);
                    let importer = self.importers[slot].take();
                    for part in resend.steps().iter().map(|step| step.ticket as usize) {
                        let (keys, asking) = (self.parts[part].unwrap().keys, importer.is_some());
                        let node = importer.unwrap_or(self.routes[slot]);
                        self.cluster.send(
                            node,
                            LinkSet::MAIN,
                            Request { part, slot, keys, asking },
                        );
                    }
                    let length = resend.steps().len();
                    self.resends[slot] = Some((resend, length));
                }
            }
        }
    }

    fn answer(&mut self, ticket: Ticket, answer: Answer) {
        let part = self.parts[ticket as usize].as_mut().unwrap();
        assert!(part.answer.replace(answer).is_none(), "a place is filled once");
        // The replies to a fan-out's parts are summed, so only the first carries the number.
        let (kind, number) = match answer {
            Answer::Ran(_) if self.pipeline.label(ticket).part > 1 => (b':', 0),
            Answer::Ran(_) => (b':', part.request),
            _ => (b'-', part.request),
        };
        let reply = [kind, b'0' + number, b'\r', b'\n'];
        if self.has(Bug::RepliesInOrderOfArrival) && self.pipeline.label(ticket).part == 0 {
            self.output.put(Piece::Small(&reply));
            self.pipeline.fill(ticket, Piece::Small(&[]), &self.output);
        } else {
            self.pipeline.fill(ticket, Piece::Small(&reply), &self.output);
        }
    }
}
