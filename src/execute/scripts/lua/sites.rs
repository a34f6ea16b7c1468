//! The places where code calls a command, and the ways that lead to them.

use std::collections::{HashMap, HashSet};

use super::meaning::{Code, List, Meaning, Part, Text};
use super::syntax::{Expr, Id, Point};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    One(Text),
    /// A list from this item on.
    Rest(List, u32),
    /// Any number of unknown values.
    Unknown,
}

/// A place where the code calls a command.
#[derive(Debug)]
pub struct Site {
    /// The command's name comes first.
    pub arguments: Vec<Argument>,
    /// The call, for [`super::Conditions::of`].
    pub id: Id,
    /// It is not inside a helper, nor one of several choices.
    pub is_direct: bool,
    /// It is a call of `redis.pcall`.
    pub is_protected: bool,
    /// Another site may have written before it.
    pub follows_write: bool,
}

impl Code<'_> {
    /// Without what it takes from a list that may have changed.
    pub(super) fn settled(&self, text: Text) -> Text {
        let is_changed =
            |part: &Part| matches!(part, Part::Item(list, _) if self.changed.contains(list));
        let settle = |part: &Part| if is_changed(part) { Part::Unknown } else { part.clone() };
        if text.iter().any(is_changed) { text.iter().map(settle).collect() } else { text }
    }

    fn arguments(&self, ids: &[Id]) -> Vec<Argument> {
        let argument = |(place, &id): (usize, &Id)| {
            let is_last = place + 1 == ids.len();
            let can_be_many = matches!(self.syntax.nodes[id], Expr::Call(_) | Expr::Other(_));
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
            let Expr::Call(call) = &self.syntax.nodes[id] else { continue };
            let effects = [call.after, call.function + 1];
            match self.target(call) {
                (&Meaning::Caller(is_protected), ids) => {
                    let choices = match ids.first().map(|name| &self.meanings[*name]) {
                        Some(Meaning::Choice(names)) => names.iter().map(Some).collect(),
                        _ => vec![None],
                    };
                    let given = self.arguments(ids);
                    for name in choices {
                        let mut arguments = given.clone();
                        if let Some(name) = name {
                            arguments[0] = Argument::One(self.settled(name.clone()));
                        }
                        written.extend(writes(&arguments).then_some(effects).into_iter().flatten());
                        let is_direct = call.function == self.entry && name.is_none();
                        let site =
                            Site { arguments, id, is_direct, is_protected, follows_write: false };
                        found.push((call.before, site));
                    }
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
        let site = |(before, site)| Site { follows_write: follows_write.contains(&before), ..site };
        found.into_iter().map(site).collect()
    }
}
