//! What is known of each expression's value before the code runs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::syntax::{self, Call, Expr, Id, Point, Syntax, Unread};

/// What is beyond these limits counts as unknown, which keeps the work linear.
const MOST_PARTS: usize = 16;
const LONGEST_LITERAL: usize = 256;
const MOST_CHOICES: usize = 4;
const DEEPEST_HELPER: usize = 3;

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

/// A string, as the parts that are joined to make it. Each use of a variable shares them.
pub type Text = Arc<[Part]>;

#[derive(Clone, PartialEq)]
pub(super) enum Meaning<'a> {
    Unknown,
    Text(Text),
    /// A string in another letter case, which is good enough for a command's name.
    Recased(Text),
    /// One of several strings, which is also of use only for a name.
    Choice(Arc<[Text]>),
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
#[derive(Default)]
pub struct Code<'a> {
    pub(super) syntax: Syntax<'a>,
    pub(super) meanings: Vec<Meaning<'a>>,
    /// The function whose parameters are the keys and the arguments, or 0 in a script.
    pub(super) entry: Point,
    /// The expressions that count, in order.
    pub(super) scope: Vec<Id>,
    /// For each helper, the strings and lists that all of its calls give it.
    parameters: HashMap<Point, Vec<Meaning<'a>>>,
    /// The lists that the code may change.
    pub(super) changed: Vec<List>,
    /// The functions that may be called at places that are not known.
    pub(super) escaped: HashSet<Point>,
    /// Where they escape.
    pub(super) escapes: Vec<(Id, Point)>,
    /// Those that escape outside the scope, and may come back into it.
    pub(super) strays: HashSet<Point>,
    /// It may call commands at other places than its sites.
    pub has_hidden_calls: bool,
    /// It can catch the error of any command, and not only of those given to `redis.pcall`.
    pub catches_errors: bool,
}

impl<'a> Code<'a> {
    pub fn read(text: &'a [u8], most_tokens: usize) -> Result<Self, Unread> {
        let syntax = syntax::parse(text, most_tokens)?;
        let (everything, meanings) =
            (0..syntax.nodes.len()).map(|id| (id, Meaning::Unknown)).unzip();
        let mut code = Self { syntax, meanings, ..Self::default() };
        code.interpret(0, everything);
        Ok(code)
    }

    /// From now on only `scope` counts, as run by a call of the function `entry`.
    pub(super) fn interpret(&mut self, entry: Point, scope: Vec<Id>) {
        (self.entry, self.scope, self.parameters) = (entry, scope, HashMap::new());
        self.pass();
        for _ in 0..DEEPEST_HELPER {
            let parameters = self.agreed_parameters();
            if parameters == self.parameters {
                break;
            }
            self.parameters = parameters;
            self.pass();
        }
    }

    /// Gives each expression its meaning.
    fn pass(&mut self) {
        (self.has_hidden_calls, self.catches_errors, self.changed) = (false, false, Vec::new());
        self.escapes.clear();
        let mut lost = Vec::new();
        for &id in &self.scope {
            self.meanings[id] = self.meaning(id, &mut lost);
            match self.meanings[id] {
                Meaning::Global(name) if BACK_DOORS.contains(&name) => self.has_hidden_calls = true,
                Meaning::Global("pcall" | "xpcall" | "coroutine") => {
                    self.catches_errors = true;
                }
                _ => {}
            }
        }
        for &id in &lost {
            match self.meanings[id] {
                Meaning::Api | Meaning::Caller(_) => self.has_hidden_calls = true,
                Meaning::List(list) if !self.changed.contains(&list) => self.changed.push(list),
                Meaning::Function(entry) => self.escapes.push((id, entry)),
                _ => {}
            }
        }
        self.escaped = self.escapes.iter().map(|it| it.1).chain(self.strays.clone()).collect();
    }

    fn agreed_parameters(&self) -> HashMap<Point, Vec<Meaning<'a>>> {
        let mut parameters = HashMap::<_, Vec<_>>::new();
        for &id in &self.scope {
            let Expr::Call(call) = &self.syntax.nodes[id] else { continue };
            let (Meaning::Function(helper), arguments) = self.target(call) else { continue };
            let given = arguments.iter().map(|id| match self.single(*id) {
                it @ (Meaning::Text(_) | Meaning::Choice(_) | Meaning::List(_)) => it,
                _ => Meaning::Unknown,
            });
            let agreed = parameters.entry(*helper).or_insert_with(|| given.clone().collect());
            // What goes into `...` is not followed.
            agreed.truncate(arguments.len().min(self.syntax.bodies[helper].named_parameters));
            for (agreed, given) in agreed.iter_mut().zip(given) {
                if *agreed != given {
                    *agreed = either(agreed, &given);
                }
            }
        }
        parameters.retain(|helper, _| !self.escaped.contains(helper));
        parameters
    }

    fn parameter(&self, function: Point, number: usize) -> Meaning<'a> {
        let known = self.parameters.get(&function).and_then(|parameters| parameters.get(number));
        known.cloned().unwrap_or(Meaning::Unknown)
    }

    /// Adds to `lost` the values that go where they are not followed.
    fn meaning(&self, id: Id, lost: &mut Vec<Id>) -> Meaning<'a> {
        match self.syntax.nodes[id] {
            Expr::Text(ref text) => return Meaning::Text(literal(text)),
            Expr::Number(number) => return Meaning::Number(number),
            Expr::Global("redis" | "server", _) => return Meaning::Api,
            Expr::Global("KEYS", _) => return Meaning::List(List::Keys),
            Expr::Global("ARGV", _) => return Meaning::List(List::Arguments),
            Expr::Global(name, _) => return Meaning::Global(name),
            Expr::Function(point) => return Meaning::Function(point),
            Expr::Parameter { function, number } if function == self.entry && number < 2 => {
                return Meaning::List([List::Keys, List::Arguments][number]);
            }
            Expr::Parameter { function, number } => return self.parameter(function, number),
            Expr::Local(variable) => match &self.syntax.variables[variable] {
                it if it.is_reassigned => lost.extend(it.value),
                it => return it.value.map_or(Meaning::Unknown, |it| self.single(it)),
            },
            Expr::Element(source) => {
                if let Meaning::Iterated(list) = self.meanings[source] {
                    return Meaning::Text([Part::Item(list, None)].into());
                }
            }
            Expr::Index(table, key) => return self.index(table, key, lost),
            Expr::Join(left, right) => {
                return Meaning::Text(join(self.text(left), self.text(right)));
            }
            Expr::Call(ref call) => return self.result(call, lost),
            Expr::Table(ref fields) => lost.extend(fields.iter().map(|(_, value)| value)),
            Expr::Other(ref values) => lost.extend(values),
            Expr::And(left, right) => lost.extend([left, right]),
            Expr::Or(left, right) => {
                lost.extend([left, right]);
                let first = if let Expr::And(_, it) = self.syntax.nodes[left] { it } else { left };
                return either(&self.meanings[first], &self.meanings[right]);
            }
            Expr::Compare(..) | Expr::Constant(_) | Expr::Not(_) | Expr::Length(_) => {}
        }
        Meaning::Unknown
    }

    fn single(&self, id: Id) -> Meaning<'a> {
        match &self.meanings[id] {
            Meaning::Unpacked(list, at) => Meaning::Text([Part::Item(*list, Some(*at))].into()),
            meaning => meaning.clone(),
        }
    }

    fn index(&self, table: Id, key: Id, lost: &mut Vec<Id>) -> Meaning<'a> {
        lost.push(key);
        let name = self.text(key);
        match (&self.meanings[table], &self.meanings[key]) {
            (Meaning::List(list), Meaning::Number(number)) => {
                Meaning::Text([Part::Item(*list, Some(*number))].into())
            }
            (Meaning::List(list), _) => Meaning::Text([Part::Item(*list, None)].into()),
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
            // An item by itself may be nil, which this never is.
            (Meaning::Global("tostring"), [Meaning::Text(text)]) => {
                Meaning::Text(join(text.clone(), literal(b"")))
            }
            (Meaning::Library(name), [Meaning::Text(text), ..]) => match spelling(name) {
                Some(b"lower" | b"upper") => Meaning::Recased(text.clone()),
                Some(b"format") => self.formatted(text, &call.arguments[1..]),
                _ => {
                    lost.extend(&call.arguments);
                    Meaning::Unknown
                }
            },
            _ => {
                let (callee, arguments) = self.target(call);
                let is_followed = |number| match callee {
                    Meaning::Function(it) => self.parameter(*it, number) != Meaning::Unknown,
                    _ => false,
                };
                let numbered = arguments.iter().zip(0..);
                lost.extend(numbered.filter(|(_, number)| !is_followed(*number)).map(|it| it.0));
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
                return Meaning::Text(join(text, [Part::Unknown].into()));
            };
            text = join(join(text, self.text(*value)), literal(rest));
        }
        Meaning::Text(text)
    }

    /// What a call runs in the end, and with which arguments.
    pub(super) fn target<'c>(&self, call: &'c Call) -> (&Meaning<'a>, &'c [Id]) {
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
            _ => [Part::Unknown].into(),
        }
    }

    pub fn literals(&self) -> impl Iterator<Item = &[u8]> {
        self.scope.iter().filter_map(|id| match &self.syntax.nodes[*id] {
            Expr::Text(text) => Some(&text[..]),
            _ => None,
        })
    }

    /// Each use of a global variable, with its place in the text.
    pub fn globals(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.syntax.nodes.iter().filter_map(|node| match node {
            Expr::Global(name, at) => Some((*name, *at)),
            _ => None,
        })
    }

    /// The place after `return` in each `return redis.call(...)`.
    pub fn tail_calls(&self) -> impl Iterator<Item = usize> {
        let is_command = |id: Id| {
            matches!(&self.syntax.nodes[id], Expr::Call(call)
                if self.meanings[call.callee] == Meaning::Caller(false))
        };
        self.syntax.returns.iter().filter(move |(id, _)| is_command(*id)).map(|(_, at)| *at)
    }
}

fn either<'a>(left: &Meaning<'a>, right: &Meaning<'a>) -> Meaning<'a> {
    let mut choices = Vec::new();
    for meaning in [left, right] {
        let texts = match meaning {
            Meaning::Text(text) => std::slice::from_ref(text),
            Meaning::Choice(texts) => texts,
            _ => return Meaning::Unknown,
        };
        for text in texts {
            if !choices.contains(text) {
                choices.push(text.clone());
            }
        }
    }
    if choices.len() <= MOST_CHOICES { Meaning::Choice(choices.into()) } else { Meaning::Unknown }
}

pub(super) fn literal(text: &[u8]) -> Text {
    let known = Part::Literal(text[..text.len().min(LONGEST_LITERAL)].into());
    [known].into_iter().chain((text.len() > LONGEST_LITERAL).then_some(Part::Unknown)).collect()
}

fn join(left: Text, right: Text) -> Text {
    let mut parts = [left, right].concat();
    if parts.len() > MOST_PARTS {
        parts.splice(MOST_PARTS - 1.., [Part::Unknown]);
    }
    parts.into()
}

pub(super) fn spelling(text: &Text) -> Option<&[u8]> {
    match &text[..] {
        [Part::Literal(text)] => Some(text),
        _ => None,
    }
}
