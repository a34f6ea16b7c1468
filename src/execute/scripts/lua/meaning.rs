//! What is known of each expression's value before the code runs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::syntax::{self, Call, Id, Node, Point, Syntax};

/// What is beyond these limits counts as unknown, which keeps the work linear.
const MOST_PARTS: usize = 16;
const LONGEST_LITERAL: usize = 256;
const MOST_BRANCHES: usize = 64;

/// Through these, code can reach `redis` without naming it.
const BACK_DOORS: [&str; 5] = ["_G", "load", "loadstring", "getfenv", "setfenv"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    Keys,
    Arguments,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Literal(Arc<[u8]>),
    /// Counted from 1. `None` is any of them.
    Item(List, Option<u32>),
    Unknown,
}

/// A string, as the parts that are joined to make it.
pub type Text = Vec<Part>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    One(Text),
    /// A list from this item on.
    Rest(List, u32),
    /// Any number of unknown values.
    Unknown,
}

/// Two strings, and whether they must be equal.
pub type Condition = (Text, Text, bool);

/// A place where the code calls a command.
#[derive(Debug)]
pub struct Site {
    /// The command's name comes first.
    pub arguments: Vec<Argument>,
    /// It is not reached unless these hold.
    pub conditions: Vec<Condition>,
    /// It is reached if they do.
    pub is_sure: bool,
    /// Another site may have written before it.
    pub follows_write: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum Meaning<'a> {
    Unknown,
    Text(Text),
    /// A string in another letter case, which is good enough for a command's name.
    Recased(Text),
    Number(u32),
    Global(&'a str),
    /// KEYS or ARGV.
    List(List),
    Unpacked(List, u32),
    Iterated(List),
    /// The table `redis`.
    Api,
    /// `redis.call`, or with `true` `redis.pcall`.
    Caller(bool),
    /// Another field of `redis`, or one of `string`.
    Library(Text),
    Function(Point),
}

/// A script or a library.
pub struct Code<'a> {
    pub(super) syntax: Syntax<'a>,
    pub(super) meanings: Vec<Meaning<'a>>,
    /// The function whose parameters are the keys and the arguments, or 0 in a script.
    entry: Point,
    /// The expressions that count, in order.
    scope: Vec<Id>,
    /// The lists that the code may change.
    changed: Vec<List>,
    /// It may call commands at other places than its sites.
    pub has_hidden_calls: bool,
    /// It can go on after a command has failed.
    pub catches_errors: bool,
}

impl<'a> Code<'a> {
    /// `None` if it is not valid Lua.
    pub fn read(text: &'a [u8]) -> Option<Self> {
        let syntax = syntax::parse(text)?;
        let everything = (0..syntax.nodes.len()).collect();
        let mut code = Self {
            meanings: vec![Meaning::Unknown; syntax.nodes.len()],
            syntax,
            entry: 0,
            scope: Vec::new(),
            changed: Vec::new(),
            has_hidden_calls: false,
            catches_errors: false,
        };
        code.interpret(0, everything);
        Some(code)
    }

    /// From now on only `scope` counts, as run by a call of the function `entry`.
    pub(super) fn interpret(&mut self, entry: Point, scope: Vec<Id>) {
        (self.entry, self.has_hidden_calls, self.catches_errors) = (entry, false, false);
        self.changed.clear();
        let mut lost = Vec::new();
        for &id in &scope {
            self.meanings[id] = self.meaning(id, &mut lost);
            match self.meanings[id] {
                Meaning::Global(name) if BACK_DOORS.contains(&name) => self.has_hidden_calls = true,
                Meaning::Caller(true) | Meaning::Global("pcall" | "xpcall" | "coroutine") => {
                    self.catches_errors = true;
                }
                _ => {}
            }
        }
        for id in lost {
            match self.meanings[id] {
                Meaning::Api | Meaning::Caller(_) => self.has_hidden_calls = true,
                Meaning::List(list) if !self.changed.contains(&list) => self.changed.push(list),
                _ => {}
            }
        }
        self.scope = scope;
    }

    /// Adds to `lost` the values that go where they are not followed.
    fn meaning(&self, id: Id, lost: &mut Vec<Id>) -> Meaning<'a> {
        match self.syntax.nodes[id] {
            Node::Text(ref text) => return Meaning::Text(literal(text)),
            Node::Number(number) => return Meaning::Number(number),
            Node::Global("redis" | "server", _) => return Meaning::Api,
            Node::Global("KEYS", _) => return Meaning::List(List::Keys),
            Node::Global("ARGV", _) => return Meaning::List(List::Arguments),
            Node::Global(name, _) => return Meaning::Global(name),
            Node::Function(point) => return Meaning::Function(point),
            Node::Parameter { function, number } if function == self.entry && number < 2 => {
                return Meaning::List([List::Keys, List::Arguments][number]);
            }
            Node::Local(variable) => match &self.syntax.variables[variable] {
                it if it.is_reassigned => lost.extend(it.value),
                it => return it.value.map_or(Meaning::Unknown, |it| self.single(it)),
            },
            Node::Element(source) => {
                if let Meaning::Iterated(list) = self.meanings[source] {
                    return Meaning::Text(vec![Part::Item(list, None)]);
                }
            }
            Node::Index(table, key) => return self.index(table, key, lost),
            Node::Join(left, right) => {
                return Meaning::Text(join(self.text(left), self.text(right)));
            }
            Node::Call(ref call) => return self.result(call, lost),
            Node::Table(ref fields) => lost.extend(fields.iter().map(|(_, value)| value)),
            Node::Other(ref values) => lost.extend(values),
            Node::Parameter { .. } | Node::Compare(..) => {}
        }
        Meaning::Unknown
    }

    fn single(&self, id: Id) -> Meaning<'a> {
        match &self.meanings[id] {
            Meaning::Unpacked(list, at) => Meaning::Text(vec![Part::Item(*list, Some(*at))]),
            meaning => meaning.clone(),
        }
    }

    fn index(&self, table: Id, key: Id, lost: &mut Vec<Id>) -> Meaning<'a> {
        lost.push(key);
        let name = self.text(key);
        match (&self.meanings[table], &self.meanings[key]) {
            (Meaning::List(list), Meaning::Number(number)) => {
                Meaning::Text(vec![Part::Item(*list, Some(*number))])
            }
            (Meaning::List(list), _) => Meaning::Text(vec![Part::Item(*list, None)]),
            (Meaning::Api, _) => match spelling(&name) {
                Some(b"call") => Meaning::Caller(false),
                Some(b"pcall") => Meaning::Caller(true),
                Some(_) => Meaning::Library(name),
                None => {
                    lost.push(table);
                    Meaning::Unknown
                }
            },
            (Meaning::Global("string") | Meaning::Text(_), _) => Meaning::Library(name),
            _ => Meaning::Unknown,
        }
    }

    fn result(&self, call: &Call, lost: &mut Vec<Id>) -> Meaning<'a> {
        let meanings: Vec<_> =
            call.arguments.iter().take(3).map(|id| &self.meanings[*id]).collect();
        match (&self.meanings[call.callee], &meanings[..]) {
            (Meaning::Global("unpack"), [Meaning::List(list)]) => Meaning::Unpacked(*list, 1),
            (Meaning::Global("unpack"), [Meaning::List(list), Meaning::Number(from @ 1..)]) => {
                Meaning::Unpacked(*list, *from)
            }
            (Meaning::Global("ipairs" | "pairs"), [Meaning::List(it)]) => Meaning::Iterated(*it),
            (Meaning::Global("unpack" | "type"), _) => Meaning::Unknown,
            (Meaning::Global("tostring"), [Meaning::Text(text)]) => Meaning::Text(text.clone()),
            (Meaning::Library(name), [Meaning::Text(text), ..]) => match spelling(name) {
                Some(b"lower" | b"upper") => Meaning::Recased(text.clone()),
                Some(b"format") => self.formatted(text, &call.arguments[1..]),
                _ => {
                    lost.extend(&call.arguments);
                    Meaning::Unknown
                }
            },
            _ => {
                lost.extend(self.target(call).1);
                Meaning::Unknown
            }
        }
    }

    fn formatted(&self, format: &Text, values: &[Id]) -> Meaning<'a> {
        let Some(format) = spelling(format) else { return Meaning::Unknown };
        let mut pieces = format.split(|byte| *byte == b'%');
        let (mut text, mut values) = (literal(pieces.next().unwrap_or_default()), values.iter());
        for piece in pieces {
            let (Some(rest), Some(value)) = (piece.strip_prefix(b"s"), values.next()) else {
                return Meaning::Text(join(text, vec![Part::Unknown]));
            };
            text = join(join(text, self.text(*value)), literal(rest));
        }
        Meaning::Text(text)
    }

    /// What a call runs in the end, and with which arguments.
    fn target<'c>(&self, call: &'c Call) -> (&Meaning<'a>, &'c [Id]) {
        match (&self.meanings[call.callee], &call.arguments[..]) {
            (Meaning::Global("pcall"), [callee, arguments @ ..])
                if matches!(self.meanings[*callee], Meaning::Caller(_) | Meaning::Function(_)) =>
            {
                (&self.meanings[*callee], arguments)
            }
            (callee, arguments) => (callee, arguments),
        }
    }

    pub(super) fn text(&self, id: Id) -> Text {
        match self.single(id) {
            Meaning::Text(text) => text,
            Meaning::Number(number) => literal(number.to_string().as_bytes()),
            _ => vec![Part::Unknown],
        }
    }

    /// Without what it takes from a list that may have changed.
    fn settled(&self, text: Text) -> Text {
        let settle = |part| match part {
            Part::Item(list, _) if self.changed.contains(&list) => Part::Unknown,
            part => part,
        };
        text.into_iter().map(settle).collect()
    }

    fn arguments(&self, ids: &[Id]) -> Vec<Argument> {
        let argument = |(place, &id): (usize, &Id)| {
            let is_last = place + 1 == ids.len();
            let can_be_many = matches!(self.syntax.nodes[id], Node::Call(_) | Node::Other(_));
            match &self.meanings[id] {
                Meaning::Unpacked(list, from) if is_last && !self.changed.contains(list) => {
                    Argument::Rest(*list, *from)
                }
                Meaning::Unpacked(..) | Meaning::Unknown if is_last && can_be_many => {
                    Argument::Unknown
                }
                Meaning::Recased(text) if place == 0 => Argument::One(self.settled(text.clone())),
                _ => Argument::One(self.settled(self.text(id))),
            }
        };
        ids.iter().enumerate().map(argument).collect()
    }

    /// The sites in order. `writes` says whether a call with these arguments may write.
    pub fn sites(&self, writes: impl Fn(&[Argument]) -> bool) -> Vec<Site> {
        let (mut found, mut written) = (Vec::new(), Vec::new());
        let mut calls = HashMap::<Point, Vec<Point>>::new();
        for &id in &self.scope {
            let Node::Call(call) = &self.syntax.nodes[id] else { continue };
            let effects = [call.after, call.function + 1];
            match self.target(call) {
                (Meaning::Caller(_), arguments) => {
                    let arguments = self.arguments(arguments);
                    written.extend(writes(&arguments).then_some(effects).into_iter().flatten());
                    found.push((call, arguments));
                }
                (Meaning::Function(entry), _) => {
                    calls.entry(call.before).or_default().push(*entry);
                    calls.entry(entry + 1).or_default().extend(effects);
                }
                _ => {}
            }
        }
        let mut follows_write = HashSet::new();
        while let Some(point) = written.pop() {
            if follows_write.insert(point) {
                written.extend(&self.syntax.successors[point]);
                written.extend(calls.remove(&point).unwrap_or_default());
            }
        }
        let site = |(call, arguments): (&Call, _)| {
            let (conditions, is_sure) = self.conditions(call);
            Site {
                arguments,
                conditions,
                is_sure,
                follows_write: follows_write.contains(&call.before),
            }
        };
        found.into_iter().map(site).collect()
    }

    fn conditions(&self, call: &Call) -> (Vec<Condition>, bool) {
        let (mut conditions, mut is_sure, mut at) = (Vec::new(), true, call.branch);
        for _ in 0..MOST_BRANCHES {
            let branch = &self.syntax.branches[at];
            if branch.parent == at {
                return (conditions, is_sure && call.function == self.entry);
            }
            let is_text = |id: Id| matches!(self.meanings[id], Meaning::Text(_));
            let text = |id| self.settled(self.text(id));
            match branch.condition.map(|(test, truth)| (&self.syntax.nodes[test], truth)) {
                Some((&Node::Compare(left, right, equal), truth))
                    if is_text(left) && is_text(right) =>
                {
                    conditions.push((text(left), text(right), equal == truth));
                }
                _ => is_sure = false,
            }
            at = branch.parent;
        }
        (conditions, false)
    }

    pub fn literals(&self) -> impl Iterator<Item = &[u8]> {
        self.scope.iter().filter_map(|id| match &self.syntax.nodes[*id] {
            Node::Text(text) => Some(&text[..]),
            _ => None,
        })
    }

    /// Each use of a global variable, with its place in the text.
    pub fn globals(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.syntax.nodes.iter().filter_map(|node| match node {
            Node::Global(name, at) => Some((*name, *at)),
            _ => None,
        })
    }

    /// The place after `return` in each `return redis.call(...)`.
    pub fn tail_calls(&self) -> impl Iterator<Item = usize> {
        let is_command = |id: Id| {
            matches!(&self.syntax.nodes[id], Node::Call(call)
                if self.meanings[call.callee] == Meaning::Caller(false))
        };
        self.syntax.returns.iter().filter(move |(id, _)| is_command(*id)).map(|(_, at)| *at)
    }
}

fn literal(text: &[u8]) -> Text {
    let known = Part::Literal(text[..text.len().min(LONGEST_LITERAL)].into());
    [known].into_iter().chain((text.len() > LONGEST_LITERAL).then_some(Part::Unknown)).collect()
}

fn join(mut left: Text, right: Text) -> Text {
    left.extend(right);
    if left.len() > MOST_PARTS {
        left.splice(MOST_PARTS - 1.., [Part::Unknown]);
    }
    left
}

pub(super) fn spelling(text: &Text) -> Option<&[u8]> {
    match &text[..] {
        [Part::Literal(text)] => Some(text),
        _ => None,
    }
}
