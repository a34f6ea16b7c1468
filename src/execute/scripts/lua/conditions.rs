//! What must hold of the keys and arguments for code to reach a call.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::HashMap;

use super::meaning::{Code, List, Meaning, Part, Text};
use super::syntax::{Call, Expr, Id, Point};

/// No more branches, calls and expressions are looked at for one condition.
const MOST_STEPS: usize = 192;

#[derive(Debug)]
pub enum Condition {
    Unknown,
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
    Equal(Text, Text),
    Compares(Quantity, Ordering, Quantity),
    /// The list has an item of this number.
    Has(List, u32),
    /// The code picks the function of this name from a table, most likely by an argument.
    Picks(Vec<u8>),
}

#[derive(Debug)]
pub enum Quantity {
    Spelled(Text),
    Length(List),
}

const ALWAYS: Condition = Condition::All(Vec::new());

pub struct Conditions<'c, 'a> {
    code: &'c Code<'a>,
    callers: HashMap<Point, Vec<&'c Call>>,
    /// The functions in tables whose names the text has only where it defines them.
    picked: HashMap<Point, &'c [u8]>,
    steps: Cell<usize>,
}

impl<'c, 'a> Conditions<'c, 'a> {
    pub fn new(code: &'c Code<'a>) -> Self {
        let (mut callers, mut mentions) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        let mut picked = HashMap::new();
        for &id in &code.scope {
            match &code.syntax.nodes[id] {
                Expr::Call(call) => {
                    if let (Meaning::Function(entry), _) = code.target(call) {
                        callers.entry(*entry).or_default().push(call);
                    }
                }
                Expr::Text(text) => *mentions.entry(&text[..]).or_insert(0) += 1,
                _ => {}
            }
        }
        for (name, value, is_text) in &code.syntax.fields {
            if let Expr::Function(entry) = code.syntax.nodes[*value]
                && mentions.get(&name[..]).copied().unwrap_or(0) <= usize::from(*is_text)
            {
                picked.insert(entry, &name[..]);
            }
        }
        Self { code, callers, picked, steps: Cell::new(0) }
    }

    pub fn of(&self, call: Id) -> Condition {
        let Expr::Call(call) = &self.code.syntax.nodes[call] else { return Condition::Unknown };
        self.steps.set(MOST_STEPS);
        self.of_call(call)
    }

    fn step(&self) -> Option<()> {
        self.steps.get().checked_sub(1).map(|left| self.steps.set(left))
    }

    fn of_call(&self, call: &Call) -> Condition {
        let (mut all, mut at) = (Vec::new(), call.branch);
        while self.step().is_some() {
            let branch = &self.code.syntax.branches[at];
            if branch.parent == at {
                all.push(self.of_function(call.function));
                return Condition::All(all);
            }
            all.push(match branch.condition {
                Some((test, truth)) => negated_unless(truth, self.test(test)),
                None => Condition::Unknown,
            });
            at = branch.parent;
        }
        all.push(Condition::Unknown);
        Condition::All(all)
    }

    fn of_function(&self, function: Point) -> Condition {
        let callers = self.callers.get(&function).map_or(&[][..], Vec::as_slice);
        if function == self.code.entry {
            ALWAYS
        } else if let Some(name) = self.picked.get(&function) {
            Condition::Picks(name.to_vec())
        } else if function == 0 || self.code.escaped.contains(&function) {
            Condition::Unknown
        } else {
            let each = callers.iter().map(|call| self.step().map(|()| self.of_call(call)));
            each.collect::<Option<_>>().map_or(Condition::Unknown, Condition::Any)
        }
    }

    fn test(&self, id: Id) -> Condition {
        self.known_test(id).unwrap_or(Condition::Unknown)
    }

    fn known_test(&self, id: Id) -> Option<Condition> {
        Some(match *self.node(id)? {
            Expr::Constant(truth) => negated_unless(truth == Some(true), ALWAYS),
            Expr::Not(inner) => negated_unless(false, self.test(inner)),
            Expr::And(left, right) => Condition::All(vec![self.test(left), self.test(right)]),
            Expr::Or(left, right) => Condition::Any(vec![self.test(left), self.test(right)]),
            Expr::Compare(left, order, right, holds) => {
                negated_unless(holds, self.comparison(left, order, right)?)
            }
            _ => self.presence(id)?,
        })
    }

    fn comparison(&self, left: Id, order: Ordering, right: Id) -> Option<Condition> {
        if order.is_eq() {
            if let (Some(left), Some(right)) = (self.text(left), self.text(right)) {
                return Some(Condition::Equal(left, right));
            } else if let Expr::Constant(None) = self.node(right)? {
                return Some(negated_unless(false, self.presence(left)?));
            }
        }
        Some(Condition::Compares(self.quantity(left)?, order, self.quantity(right)?))
    }

    fn presence(&self, id: Id) -> Option<Condition> {
        match self.text(id)?[..] {
            [Part::Item(list, Some(number))] => Some(Condition::Has(list, number)),
            [Part::Literal(_)] => Some(ALWAYS),
            _ => None,
        }
    }

    fn quantity(&self, id: Id) -> Option<Quantity> {
        let meanings = &self.code.meanings;
        match self.node(id)? {
            Expr::Number(_) => Some(Quantity::Spelled(self.code.text(id))),
            Expr::Length(list) => match meanings[*list] {
                Meaning::List(it) if !self.code.changed.contains(&it) => Some(Quantity::Length(it)),
                _ => None,
            },
            Expr::Call(call) => match (&meanings[call.callee], &call.arguments[..]) {
                (Meaning::Global("tonumber"), &[text]) => self.text(text).map(Quantity::Spelled),
                _ => None,
            },
            _ => None,
        }
    }

    fn text(&self, id: Id) -> Option<Text> {
        let is_text = matches!(self.code.meanings[id], Meaning::Text(_));
        is_text.then(|| self.code.settled(self.code.text(id)))
    }

    /// Looks through the variables that keep their first value.
    fn node(&self, mut id: Id) -> Option<&Expr<'a>> {
        loop {
            self.step()?;
            match &self.code.syntax.nodes[id] {
                Expr::Local(variable) => {
                    let variable = &self.code.syntax.variables[*variable];
                    id = variable.value.filter(|_| !variable.is_reassigned)?;
                }
                node => return Some(node),
            }
        }
    }
}

fn negated_unless(truth: bool, condition: Condition) -> Condition {
    if truth { condition } else { Condition::Not(Box::new(condition)) }
}
