//! Arranges queued commands into real transactions.
//!
//! ```text
//! phase ─┬─ parts that wake nobody   one real transaction for each slot, all at once
//!        ├─ parts that can wake      likewise, so that a woken client finds the other keys written
//!        └─ tail                     PUBLISH and commands without keys, in order; then the barrier
//! phase ─── ...
//! ```

use std::collections::HashMap;
use std::ops::Range;

use super::step::{Route, Step};
use crate::cluster::Query;
use crate::command::{Kind, Local};
use crate::execute::{Context, scripts};
use crate::keyspace::Slot;

pub struct Phase {
    pub steps: Range<usize>,
    pub parts: Vec<Part>,
    /// The numbers of the steps that run after the parts.
    pub tail: Vec<usize>,
}

/// One real transaction.
#[derive(Default)]
pub struct Part {
    pub slot: Slot,
    pub can_wake: bool,
    /// It has a script that may use undeclared keys.
    pub needs_whole_slot: bool,
    pub commands: Vec<(Place, Query)>,
    /// Commands that come last, to have the node look for keys or to undo a SELECT.
    pub guards: Vec<Query>,
}

/// Where the reply to one command of a part belongs.
#[derive(Clone, Copy)]
pub struct Place {
    pub step: usize,
    /// Its number among the shares of a fan-out; otherwise zero.
    pub share: usize,
}

impl Part {
    pub fn queries(&self) -> impl Iterator<Item = Query> {
        self.commands.iter().map(|(_, query)| query).chain(&self.guards).cloned()
    }
}

/// With `watched`, the first part of the first phase is in that slot, even if it is empty.
pub fn phases(context: &Context, steps: &[Step], mut watched: Option<Slot>) -> Vec<Phase> {
    let (mut phases, mut first) = (Vec::new(), 0);
    for run in steps.split_inclusive(|step| matches!(step.route, Route::Barrier { .. })) {
        phases.push(phase(context, first, run, watched.take()));
        first += run.len();
    }
    if watched.is_some() {
        phases.push(phase(context, first, &[], watched));
    }
    phases
}

fn phase(context: &Context, first: usize, steps: &[Step], watched: Option<Slot>) -> Phase {
    let keyed_slots = || watched.into_iter().chain(steps.iter().flat_map(slots_of));
    let first_slot = keyed_slots().next();
    let only_slot = first_slot.filter(|first| keyed_slots().all(|slot| slot == *first));
    let (mut parts, mut tail) = (Parts::default(), Vec::new());
    if let Some(slot) = watched {
        parts.of(slot);
    }
    let mut latest_slot = first_slot;
    // A message may join the keys only while it overtakes no other message and no subscription.
    let mut has_messages_in_tail = false;
    let mut bodies = scripts::Bodies::default();
    let mut restores_database = false;
    for (number, step) in (first..).zip(steps) {
        let mut unit_of = |slot, call| match bodies.request(context, slot, number, call) {
            Some(request) => Query { bytes: request.raw().clone(), ..Query::from(call) },
            None => Query::from(call),
        };
        let mut add = |slot, share, query| {
            let part = parts.of(slot);
            part.can_wake |= step.original.command.flags.wakes;
            part.needs_whole_slot |=
                step.prepared().is_some_and(|it| scripts::needs_whole_slot(context, it));
            part.commands.push((Place { step: number, share }, query));
        };
        // The server needs a SELECT too. The tail then gives its reply.
        if context.is_standalone() && step.selects(context).is_some() {
            add(0, 0, Query::repeating(&step.original));
            restores_database = true;
        }
        match &step.route {
            Route::Slot(slot, call) => add(*latest_slot.insert(*slot), 0, unit_of(*slot, call)),
            Route::Anywhere(call) => {
                let slot = latest_slot.get_or_insert_with(|| context.cluster().any_slot());
                add(*slot, 0, unit_of(*slot, call));
            }
            Route::FanOut(split, call) => {
                for (share, part) in split.parts().enumerate() {
                    add(part.slot(), share, part.to_query(call));
                }
                split.parts().for_each(|it| parts.of(it.slot()).guards.extend(it.guard(call)));
            }
            Route::Publish(slot, call) if only_slot == Some(*slot) && !has_messages_in_tail => {
                add(*slot, 0, Query::from(call));
            }
            Route::Publish(..)
            | Route::Aside
            | Route::Atomic
            | Route::Barrier { .. }
            | Route::Fails(_) => {
                let kind = step.original.command.kind;
                has_messages_in_tail |=
                    matches!(kind, Kind::Publish | Kind::Local(Local::Subscription(_)));
                tail.push(number);
            }
        }
    }
    if restores_database {
        parts.of(0).guards.push(Query::read(&["SELECT", &steps[0].db.to_string()]));
    }
    Phase { steps: first..first + steps.len(), parts: parts.list, tail }
}

/// One part for each slot of a run of PUBLISH steps.
pub fn messages(steps: &[Step], numbers: &[usize]) -> Vec<Part> {
    let mut parts = Parts::default();
    for &step in numbers {
        if let Route::Publish(slot, call) = &steps[step].route {
            parts.of(*slot).commands.push((Place { step, share: 0 }, Query::from(call)));
        }
    }
    parts.list
}

fn slots_of(step: &Step) -> impl Iterator<Item = Slot> {
    let (slot, split) = match &step.route {
        Route::Slot(slot, _) => (Some(*slot), None),
        Route::FanOut(split, _) => (None, Some(split)),
        _ => (None, None),
    };
    slot.into_iter().chain(split.into_iter().flat_map(|split| split.parts().map(|it| it.slot())))
}

#[derive(Default)]
struct Parts {
    list: Vec<Part>,
    places: HashMap<Slot, usize>,
}

impl Parts {
    fn of(&mut self, slot: Slot) -> &mut Part {
        let place = *self.places.entry(slot).or_insert(self.list.len());
        if place == self.list.len() {
            self.list.push(Part { slot, ..Part::default() });
        }
        &mut self.list[place]
    }
}
