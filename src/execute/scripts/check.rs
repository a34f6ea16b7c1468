//! Decides from a call's arguments where a script runs, and whether it is refused before it does.

use std::cell::Cell;

use super::analysis::{Analysis, MOST_SITES};
use super::lua::{Argument, Condition, List, Part, Quantity, Site, Text};
use super::wrapping::{FCALL, FIRST_KEY, Home};
use crate::command::{Call, Command, CommandTable, KeyLayout, Reach};
use crate::execute::Context;
use crate::keyspace::{Slot, hash_tag, is_reserved, literal_prefix, slot_of};
use crate::resp::RequestBuf;

/// No more of a name is looked at, and no more of a command's arguments.
const LONGEST_VALUE: usize = 1024;
const MOST_ARGUMENTS: usize = 64;

/// Why a script is refused.
pub enum Violation {
    /// It would see one shard, or other databases.
    Command(String),
    /// A key or a pattern.
    Outside(Vec<u8>),
    Reserved,
    /// A function's key or pattern.
    Pinned(Vec<u8>),
    UnknownPattern,
    /// A key of `keyspace.atomic`, in a script that runs without locks.
    Atomic(Vec<u8>),
}

/// What a string begins with.
#[derive(Default)]
struct Value {
    start: Vec<u8>,
    is_whole: bool,
}

/// What a site does in one run.
enum Act {
    Unknown,
    Uses(Vec<Value>),
    Lists(Value),
    Forbidden(&'static str),
    /// Forbidden unless an argument that is not known yet names the script's own database.
    Doubtful(&'static str),
}

/// A client's call of a script or function.
pub struct Check<'a> {
    context: &'a Context,
    call: &'a Call,
    analysis: &'a Analysis,
    /// Of the sites that it may reach, each with whether it is sure to.
    acts: Vec<(Act, &'a (Site, Condition), bool)>,
    /// An option of COPY or INFO is not known, and may be one that is refused.
    has_vague_options: Cell<bool>,
    pub home: Home,
}

impl<'a> Check<'a> {
    pub fn new(context: &'a Context, call: &'a Call, analysis: &'a Analysis) -> Self {
        let (acts, has_vague_options, home) = Default::default();
        let mut run = Self { context, call, analysis, acts, has_vague_options, home };
        let commands = context.commands();
        for entry @ (site, condition) in &analysis.sites {
            let truth = run.truth(condition, false);
            if truth != Some(false) {
                run.acts.push((run.act(site, commands), entry, site.is_direct && truth.is_some()));
            }
        }
        run.home = run.find_home();
        run
    }

    /// The prelude stops whatever else goes wrong. That is as good if nothing is written before,
    /// and better if the script may never get there.
    pub fn check_script(&self) -> Result<(), Violation> {
        let is_plain = self.context.has_plain_names();
        let has_one_shard = || self.context.cluster().masters().len() == 1;
        for (act, (site, condition), is_sure) in &self.acts {
            let may_come_late = || site.follows_write && self.truth(condition, true) != Some(false);
            match act {
                Act::Uses(_) if *is_sure => self.check(act)?,
                Act::Lists(_) if is_plain && has_one_shard() => {}
                Act::Lists(_) | Act::Forbidden(_) if *is_sure || may_come_late() => {
                    self.check(act)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether this call could go wrong without it, where keys are stored under their own names.
    pub fn needs_prelude(&self) -> bool {
        self.analysis.always_needs_prelude
            || self.has_vague_options.get()
            || self.acts.iter().any(|(act, ..)| !matches!(act, Act::Uses(_)))
            || self.known_keys().any(|(key, _)| is_reserved(key))
    }

    /// Nothing watches a function as it runs, so what is in doubt is refused.
    pub fn check_function(&self) -> Result<(), Violation> {
        let names = self.context.names();
        let mut has_unknown_commands = self.analysis.has_hidden_calls;
        let mut has_unknown_keys = has_unknown_commands;
        for (act, ..) in &self.acts {
            self.check(act)?;
            match act {
                Act::Unknown => (has_unknown_commands, has_unknown_keys) = (true, true),
                Act::Doubtful(name) => return Err(Violation::Command(name.to_string())),
                Act::Lists(pattern)
                    if self.call.slot().is_none() || self.slot_of(pattern).is_none() =>
                {
                    return Err(Violation::UnknownPattern);
                }
                Act::Lists(pattern) if names.pin_of(0, &pattern.start).is_some() => {
                    return Err(Violation::Pinned(pattern.start.clone()));
                }
                Act::Uses(keys) => {
                    has_unknown_keys |= keys.iter().any(|key| key.start.is_empty());
                    if let Some(key) = keys.iter().find(|key| names.pin_of(0, &key.start).is_some())
                    {
                        return Err(Violation::Pinned(key.start.clone()));
                    }
                }
                _ => {}
            }
        }
        let commands = self.context.commands();
        for word in self.words().filter(|_| has_unknown_keys) {
            let command = str::from_utf8(word).ok().and_then(|word| commands.named(word));
            let is_wide =
                |it: &Command| matches!(it.reach(), Reach::Keys | Reach::Scan | Reach::Shard);
            if let Some(command) = command.filter(|it| has_unknown_commands && is_wide(it)) {
                return Err(Violation::Command(command.name.clone()));
            } else if is_reserved(word) {
                return Err(Violation::Reserved);
            } else if names.pin_of(0, word).is_some() {
                return Err(Violation::Pinned(word.into()));
            }
        }
        Ok(())
    }

    /// The keys that it may use, as far as their names are known, each with whether that is whole.
    pub fn known_keys(&self) -> impl Iterator<Item = (&[u8], bool)> {
        let keys = self.acts.iter().flat_map(|(act, ..)| match act {
            Act::Uses(keys) => &keys[..],
            _ => &[],
        });
        keys.filter(|key| !key.start.is_empty()).map(|key| (&key.start[..], key.is_whole))
    }

    /// Whether it may use an undeclared key that begins with one of `prefixes` and is not pinned.
    pub fn may_reach(&self, prefixes: &[&[u8]]) -> bool {
        let may_be_one = |Value { start, is_whole }: &Value| {
            self.context.names().pin_of(self.context.db, start).is_none()
                && prefixes
                    .iter()
                    .any(|it| start.starts_with(it) || !is_whole && it.starts_with(start))
        };
        !prefixes.is_empty() && !self.uses_only(|key| !may_be_one(key))
    }

    /// Whether all of its undeclared keys are in the slot of the first declared one, and begin
    /// with something that `suits`.
    pub fn stays_home(&self, suits: impl Fn(&[u8]) -> bool) -> bool {
        let (names, db) = (self.context.names(), self.context.db);
        self.uses_only(|Value { start, is_whole }| {
            (*is_whole || names.decides_slot(db, start))
                && Some(slot_of(&names.stored(db, start))) == self.home.slot
                && suits(start)
        })
    }

    /// False if the text does not show all that it does.
    fn uses_only(&self, suits: impl Fn(&Value) -> bool) -> bool {
        let Analysis { has_hidden_calls, is_unreadable, sites, .. } = self.analysis;
        let is_known = |act: &Act| matches!(act, Act::Uses(keys) if keys.iter().all(&suits));
        !has_hidden_calls
            && !is_unreadable
            && sites.len() < MOST_SITES
            && self.acts.iter().all(|(act, ..)| is_known(act))
    }

    /// Whether every key that begins with `start` is pinned, and in one slot.
    fn is_in_known_pin(&self, start: &[u8]) -> bool {
        let (names, db) = (self.context.names(), self.context.db);
        names.pin_of(db, start).is_some() && names.decides_slot(db, start)
    }

    fn check(&self, act: &Act) -> Result<(), Violation> {
        let (names, db) = (self.context.names(), self.context.db);
        match act {
            Act::Forbidden(name) => Err(Violation::Command(name.to_string())),
            Act::Lists(pattern) if is_reserved(&pattern.start) => Err(Violation::Reserved),
            Act::Lists(pattern) => {
                let is_settled =
                    pattern.is_whole || literal_prefix(&pattern.start) != pattern.start;
                match self.slot_of(pattern) {
                    Some(slot) if Some(slot) == self.home.slot => Ok(()),
                    None if !is_settled => Ok(()),
                    _ => Err(Violation::Outside(pattern.start.clone())),
                }
            }
            Act::Uses(keys) => keys.iter().try_for_each(|key| {
                let is_placed = key.is_whole || self.is_in_known_pin(&key.start);
                let is_outside = || Some(slot_of(&names.stored(db, &key.start))) != self.home.slot;
                // A function's keys are not mapped, so it can use those of any slot on its node.
                let is_mapped = !names.is_identity(db) && self.call.command.kind != FCALL;
                match () {
                    () if is_reserved(&key.start) => Err(Violation::Reserved),
                    () if is_mapped && is_placed && is_outside() => {
                        Err(Violation::Outside(key.start.clone()))
                    }
                    () => Ok(()),
                }
            }),
            Act::Unknown | Act::Doubtful(_) => Ok(()),
        }
    }

    /// A script without keys runs where its first pinned key or its first pattern is.
    fn find_home(&self) -> Home {
        let (names, db) = (self.context.names(), self.context.db);
        let is_pinned = |name: &&[u8]| names.pin_of(db, name).is_some();
        let stored = |name: &[u8]| names.stored(db, name).into_owned();
        // Its start leads to the slot, also with more after it.
        let pattern = self.acts.iter().find_map(|(act, ..)| match act {
            Act::Lists(pattern) if self.slot_of(pattern).is_some() => {
                Some(literal_prefix(&pattern.start))
                    .filter(|it| is_pinned(it) || hash_tag(it).is_some())
            }
            _ => None,
        });
        if let Some(first) = self.call.keys().next() {
            let slot = Some(slot_of(&names.stored(db, first)));
            let guarded = self.call.keys().find(is_pinned).or(pattern).map(stored);
            return Home { slot, guarded: guarded.filter(|name| Some(slot_of(name)) == slot) };
        }
        let is_placed = |(key, is_whole): &(&[u8], bool)| {
            *is_whole && is_pinned(key) || self.is_in_known_pin(key)
        };
        let used = self.known_keys().find(is_placed).map(|(key, _)| key);
        let guarded = used.or(pattern).or_else(|| self.likely_pinned_key()).map(stored);
        Home { slot: guarded.as_deref().map(slot_of), guarded }
    }

    /// A guess from the script's words, or else the database's only pin. The order of the pins
    /// plays no part.
    fn likely_pinned_key(&self) -> Option<&[u8]> {
        let (names, db) = (self.context.names(), self.context.db);
        let only_pin_that_extends = |word: &[u8]| {
            let prefixes = names.pins_in(db).map(|pin| pin.own_prefixes());
            let mut found = prefixes.filter_map(|it| it.filter(|it| it.starts_with(word)).min());
            found.next().filter(|_| found.next().is_none())
        };
        let is_key = |word: &&[u8]| {
            names.place_of(db, word).and_then(|it| it.1).is_some_and(|it| *word != it.start)
        };
        let mut arguments = self.call.view().args().skip(FIRST_KEY);
        (arguments.find(|word| self.is_in_known_pin(word) || is_key(word)))
            .or_else(|| self.words().find(|word| self.is_in_known_pin(word)))
            .or_else(|| self.words().chain([&b""[..]]).find_map(only_pin_that_extends))
    }

    /// The arguments and the strings of the code.
    fn words(&self) -> impl Iterator<Item = &[u8]> {
        let arguments = self.call.view().args().skip(FIRST_KEY + self.call.key_positions.len());
        arguments.chain(self.analysis.literals.iter().map(|literal| &literal[..]))
    }

    /// The slot of all keys that match a pattern, if they have one.
    fn slot_of(&self, pattern: &Value) -> Option<Slot> {
        let (names, db, start) =
            (self.context.names(), self.context.db, literal_prefix(&pattern.start));
        let is_confined =
            pattern.is_whole && start == pattern.start || names.decides_slot(db, start);
        is_confined.then(|| slot_of(&names.stored(db, start)))
    }

    fn act(&self, site: &Site, commands: &CommandTable) -> Act {
        let (mut values, mut is_open) = (Vec::new(), false);
        for argument in &site.arguments {
            match argument {
                Argument::One(text) => values.push(self.value(text)),
                Argument::Rest(list, from) => {
                    let numbers = (*from..).map_while(|it| self.item(*list, it).map(|_| it));
                    let texts = numbers.map(|number| [Part::Item(*list, Some(number))]);
                    values.extend(texts.take(MOST_ARGUMENTS).map(|text| self.value(&text)));
                }
                Argument::Unknown => is_open = true,
            }
        }
        is_open |= values.len() >= MOST_ARGUMENTS;
        if !values.first().is_some_and(|name| name.is_whole) {
            return Act::Unknown;
        }
        let request = RequestBuf::new(&values.iter().map(|it| &it.start).collect::<Vec<_>>());
        let Some(command) = commands.find(request.view()) else {
            let is_sure = !is_open && values.iter().take(2).all(|value| value.is_whole);
            return if is_sure { Act::Uses(Vec::new()) } else { Act::Unknown };
        };
        if !is_open && !command.accepts_arg_count(values.len()) {
            return Act::Uses(Vec::new());
        }
        let is = |place: usize, word| values[place].is_whole && request.view().is(place, word);
        let is_vague = |from| is_open || values.iter().skip(from).any(|value| !value.is_whole);
        let name = &command.name[..];
        let other_database = |place: usize| match values.get(place).filter(|it| it.is_whole) {
            Some(db) if db.start == self.context.db.to_string().as_bytes() => None,
            Some(_) => Some(Act::Forbidden(name)),
            None => Some(Act::Doubtful(name)),
        };
        if matches!(command.reach(), Reach::Copy | Reach::Info) && is_vague(1) {
            self.has_vague_options.set(true);
        }
        let act = match command.reach() {
            Reach::Shard => Some(Act::Forbidden(name)),
            Reach::Info if (1..values.len()).any(|it| is(it, "keyspace")) => {
                Some(Act::Forbidden(name))
            }
            Reach::Cluster => Some(Act::Doubtful(name)),
            Reach::Select => other_database(1),
            Reach::Copy => {
                (3..values.len()).find(|it| is(*it, "db")).and_then(|it| other_database(it + 1))
            }
            Reach::Keys => return Act::Lists(values.into_iter().nth(1).unwrap_or_default()),
            Reach::Scan => {
                let options = || (2..values.len()).step_by(2);
                let place =
                    options().rfind(|place| is(*place, "match") && place + 1 < values.len());
                return Act::Lists(match place {
                    Some(place) => values.swap_remove(place + 1),
                    None if is_open || options().any(|it| !values[it].is_whole) => Value::default(),
                    None => Value { start: b"*".into(), is_whole: true },
                });
            }
            Reach::Named | Reach::Info => None,
        };
        // Where the keys are can depend on any argument.
        let may_have_more = !command.has_sole_key() && !command.keys.is_empty() && is_vague(1)
            || values.len() == 1 && is_open
            || command.keys == KeyLayout::Sort
                && (2..values.len()).any(|it| is(it, "by") || is(it, "get"));
        act.unwrap_or_else(|| {
            let positions = Call::new(command, request).key_positions;
            let keys = positions.iter().map(|key| std::mem::take(&mut values[key.index]));
            Act::Uses(keys.chain(may_have_more.then(Value::default)).collect())
        })
    }

    /// `None` if it is not known. `may_guess` is for a caller that has the prelude to fall back on.
    fn truth(&self, condition: &Condition, may_guess: bool) -> Option<bool> {
        let decided_by = |parts: &[Condition], decisive: bool| {
            let mut otherwise = Some(!decisive);
            for part in parts {
                match self.truth(part, may_guess) {
                    Some(truth) if truth == decisive => return Some(decisive),
                    truth => otherwise = truth.and(otherwise),
                }
            }
            otherwise
        };
        let known = |text: &Text| match (&text[..], self.value(text)) {
            ([Part::Item(list, Some(number))], _) if self.item(*list, *number).is_none() => {
                Some(None)
            }
            (_, value) => value.is_whole.then_some(Some(value.start)),
        };
        let keys = self.call.key_positions.len();
        let number = |quantity: &Quantity| match quantity {
            Quantity::Spelled(text) => str::from_utf8(&known(text)??).ok()?.parse::<i32>().ok(),
            Quantity::Length(List::Keys) => keys.try_into().ok(),
            Quantity::Length(_) => {
                (self.call.view().arg_count() - FIRST_KEY - keys).try_into().ok()
            }
        };
        match condition {
            Condition::Unknown => None,
            Condition::All(parts) => decided_by(parts, false),
            Condition::Any(parts) => decided_by(parts, true),
            Condition::Not(inner) => self.truth(inner, may_guess).map(|truth| !truth),
            Condition::Equal(left, right) => Some(known(left)? == known(right)?),
            Condition::Compares(left, order, right) => {
                Some(number(left)?.cmp(&number(right)?) == *order)
            }
            Condition::Has(list, number) => Some(self.item(*list, *number).is_some()),
            Condition::Picks(name) => {
                let mut arguments = self.call.view().args().skip(FIRST_KEY);
                (may_guess && !arguments.any(|it| it.eq_ignore_ascii_case(name))).then_some(false)
            }
        }
    }

    fn value(&self, text: &[Part]) -> Value {
        let mut start = Vec::new();
        for part in text {
            let bytes = match part {
                Part::Literal(literal) => Some(&literal[..]),
                Part::Item(list, Some(number)) => self.item(*list, *number),
                Part::Item(_, None) | Part::Unknown => None,
            };
            let room = LONGEST_VALUE - start.len();
            start.extend(bytes.unwrap_or_default().iter().take(room));
            if bytes.is_none_or(|bytes| bytes.len() > room) {
                return Value { start, is_whole: false };
            }
        }
        Value { start, is_whole: true }
    }

    fn item(&self, list: List, number: u32) -> Option<&'a [u8]> {
        let (index, keys) = ((number as usize).checked_sub(1)?, self.call.key_positions.len());
        match list {
            List::Keys => self.call.view().get(FIRST_KEY + index).filter(|_| index < keys),
            List::Arguments => self.call.view().get(FIRST_KEY + keys + index),
        }
    }
}
