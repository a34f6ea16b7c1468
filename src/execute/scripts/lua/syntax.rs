//! Parses Lua into a flat list of expressions, in which each comes after those that it is made of.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ops::Range;

use super::tokens::{Token, Tokens};

/// Lua's own limit.
const DEEPEST_NESTING: usize = 200;
/// More than Lua has registers for.
const LONGEST_LIST: usize = 256;

pub enum Unread {
    NotLua,
    TooLarge,
}

/// A place in [`Syntax::nodes`].
pub type Id = usize;
/// A moment in the running of the code. Point 0 follows nothing.
pub type Point = usize;

pub enum Expr<'a> {
    Text(Vec<u8>),
    Number(u32),
    /// With its place in the text.
    Global(&'a str, usize),
    Local(usize),
    Parameter {
        function: Point,
        number: usize,
    },
    /// The second variable of a `for` over this expression.
    Element(Id),
    Index(Id, Id),
    Join(Id, Id),
    /// With `false` it is the opposite, as `~=` and `<=` are of `==` and `>`.
    Compare(Id, Ordering, Id, bool),
    /// `None` is nil.
    Constant(Option<bool>),
    Not(Id),
    And(Id, Id),
    Or(Id, Id),
    Length(Id),
    Call(Call),
    /// Named by the point at which it begins. The next point stands for all that it does.
    Function(Point),
    /// Values, with the names of those that have one.
    Table(Vec<(&'a str, Id)>),
    /// Anything else. What it does with these values is not followed.
    Other(Vec<Id>),
}

pub struct Call {
    pub callee: Id,
    pub arguments: Vec<Id>,
    /// The first of the nodes that make up the arguments.
    pub first: Id,
    pub branch: usize,
    pub function: Point,
    pub before: Point,
    pub after: Point,
}

#[derive(Default)]
pub struct Variable {
    pub value: Option<Id>,
    pub is_reassigned: bool,
    /// Another function uses it than the one that declares it.
    pub is_captured: bool,
    function: Point,
    /// The nodes of the statements that give it, or a field of it, a value.
    pub definitions: Vec<Range<Id>>,
}

pub struct Body {
    pub nodes: Range<Id>,
    pub named_parameters: usize,
}

/// Code that runs only sometimes. Branch 0, and that of each function's body, is its own parent.
pub struct Branch {
    pub parent: usize,
    /// It runs if its parent does and this expression has this truth.
    pub condition: Option<(Id, bool)>,
}

#[derive(Default)]
pub struct Syntax<'a> {
    pub nodes: Vec<Expr<'a>>,
    pub variables: Vec<Variable>,
    pub branches: Vec<Branch>,
    pub bodies: HashMap<Point, Body>,
    /// For each point, those that can come next.
    pub successors: Vec<Vec<Point>>,
    /// Each value that is returned by itself, with the place in the text after its `return`.
    pub returns: Vec<(Id, usize)>,
    /// Each value that is given to a named field, with whether the name is a node of its own.
    pub fields: Vec<(Vec<u8>, Id, bool)>,
}

pub fn parse(code: &[u8], most_tokens: usize) -> Result<Syntax<'_>, Unread> {
    let mut parser =
        Parser { tokens: Tokens::new(code), tokens_left: most_tokens + 2, ..Parser::default() };
    parser.out.branches.push(Branch { parent: 0, condition: None });
    parser.out.successors.resize(2, Vec::new());
    parser.advance();
    match parser.block() {
        _ if parser.tokens_left == 0 => Err(Unread::TooLarge),
        Some(()) if parser.token == Token::End => Ok(parser.out),
        _ => Err(Unread::NotLua),
    }
}

#[derive(Default)]
struct Parser<'a> {
    tokens: Tokens<'a>,
    tokens_left: usize,
    token: Token<'a>,
    at: usize,
    out: Syntax<'a>,
    visible: HashMap<&'a str, usize>,
    /// The names in scope, each with the variable that it hides.
    declared: Vec<(&'a str, Option<usize>)>,
    depth: usize,
    branch: usize,
    function: Point,
    point: Point,
    /// Counts the `return` statements of the current function.
    exits: usize,
}

impl<'a> Parser<'a> {
    fn block(&mut self) -> Option<()> {
        self.scoped(Self::statements)
    }

    fn statements(&mut self) -> Option<()> {
        while !self.is_at_end_of_block() {
            let exits = self.exits;
            let passed = self.statement()?;
            self.take(";");
            if self.exits != exits && !self.is_at_end_of_block() {
                self.enter_branch(passed);
            }
        }
        Some(())
    }

    /// Returns the condition under which a statement with a `return` goes on, if that is known.
    fn statement(&mut self) -> Option<Option<(Id, bool)>> {
        let (first, at) = (self.out.nodes.len(), self.at);
        if self.take("if") {
            return self.choice();
        } else if self.take("do") {
            self.block()?;
            self.expect("end")?;
        } else if matches!(self.token, Token::Sign("while" | "for" | "repeat")) {
            self.scoped(Self::repetition)?;
        } else if self.take("function") {
            let (at, name) = (self.at, self.name()?);
            let mut target = self.variable(name, at);
            while self.take(".") {
                target = self.field(target)?;
            }
            let is_method = self.take(":");
            if is_method {
                target = self.field(target)?;
            }
            let value = self.function(is_method)?;
            self.assign(&[target], vec![value], first);
        } else if self.take("local") {
            self.local(first)?;
        } else if self.take("return") {
            let is_bare = self.is_at_end_of_block() || self.token == Token::Sign(";");
            let values = if is_bare { Vec::new() } else { self.expressions()? };
            if let [value] = values[..] {
                self.out.returns.push((value, at + "return".len()));
            }
            self.add(Expr::Other(values));
            (self.exits, self.point) = (self.exits + 1, 0);
        } else if !self.take("break") {
            let targets = self.list(Self::suffixed)?;
            if self.take("=") {
                let values = self.expressions()?;
                self.assign(&targets, values, first);
            } else if let Expr::Call(call) = &self.out.nodes[targets[0]]
                && let Some(&Expr::Local(table)) =
                    call.arguments.first().map(|it| &self.out.nodes[*it])
            {
                // As in `table.insert(handlers, handler)`.
                self.define(table, first);
            }
        }
        Some(None)
    }

    fn choice(&mut self) -> Option<Option<(Id, bool)>> {
        let (outer, mut ends) = (self.branch, Vec::new());
        let mut passed;
        loop {
            let test = self.expression(0)?;
            let (branch, point) = (self.branch, self.point);
            self.expect("then")?;
            self.enter_branch(Some((test, true)));
            self.block()?;
            passed = (ends.is_empty() && self.point == 0).then_some((test, false));
            ends.push(self.point);
            (self.branch, self.point) = (branch, point);
            self.enter_branch(Some((test, false)));
            if !self.take("elseif") {
                break;
            }
        }
        if self.take("else") {
            passed = None;
            self.block()?;
        }
        self.expect("end")?;
        self.branch = outer;
        let merged = self.step();
        ends.into_iter().for_each(|end| self.link(end, merged));
        Some(passed)
    }

    fn repetition(&mut self) -> Option<()> {
        let keyword = self.advance();
        if keyword == Token::Sign("for") {
            let names = self.list(Self::name)?;
            (self.take("=") || self.take("in")).then_some(())?;
            let sources = self.expressions()?;
            self.add(Expr::Other(sources.clone()));
            for (number, name) in names.into_iter().enumerate() {
                let element = (number == 1).then(|| self.add(Expr::Element(sources[0])));
                self.declare(name, element);
            }
        }
        let start = self.step();
        if keyword == Token::Sign("repeat") {
            self.statements()?;
            self.expect("until")?;
            self.expression(0)?;
        } else {
            if keyword == Token::Sign("while") {
                self.expression(0)?;
            }
            self.expect("do")?;
            self.enter_branch(None);
            self.statements()?;
            self.expect("end")?;
        }
        self.link(self.point, start);
        self.point = start;
        Some(())
    }

    fn local(&mut self, first: Id) -> Option<()> {
        let mut variables = Vec::new();
        if self.take("function") {
            let name = self.name()?;
            // Its own body can name it, so its value comes first.
            let value = self.add(Expr::Function(self.out.successors.len()));
            variables.push(self.declare(name, Some(value)));
            self.function(false)?;
        } else {
            let names = self.list(Self::name)?;
            let mut values =
                if self.take("=") { self.expressions()? } else { Vec::new() }.into_iter();
            variables.extend(names.into_iter().map(|name| self.declare(name, values.next())));
        }
        variables.into_iter().for_each(|variable| self.define(variable, first));
        Some(())
    }

    fn assign(&mut self, targets: &[Id], mut values: Vec<Id>, first: Id) {
        for (&target, &value) in targets.iter().zip(&values) {
            if let Expr::Index(_, key) = self.out.nodes[target] {
                self.note_field(key, value);
            }
        }
        // Part of each definition, as it says that the values are not followed.
        let others = self.add(Expr::Other(Vec::new()));
        for &target in targets {
            let mut root = target;
            while let Expr::Index(table, _) = self.out.nodes[root] {
                root = table;
            }
            if let Expr::Local(variable) = self.out.nodes[root] {
                self.out.variables[variable].is_reassigned |= root == target;
                self.define(variable, first);
            }
            values.push(root);
        }
        self.out.nodes[others] = Expr::Other(values);
    }

    fn note_field(&mut self, key: Id, value: Id) {
        if let Expr::Text(name) = &self.out.nodes[key] {
            self.out.fields.push((name.clone(), value, true));
        }
    }

    fn function(&mut self, is_method: bool) -> Option<Id> {
        let (outer, entry) = ((self.function, self.point, self.exits), self.out.successors.len());
        self.out.successors.resize(entry + 2, Vec::new());
        (self.function, self.point) = (entry, entry);
        let (first, mut named_parameters) = (self.out.nodes.len(), 0);
        self.scoped(|parser| {
            parser.enter_branch(None);
            parser.out.branches[parser.branch].parent = parser.branch;
            parser.expect("(")?;
            if is_method {
                parser.declare("self", None);
            }
            for number in 0.. {
                if let Token::Name(name) = parser.token {
                    parser.advance();
                    let value = parser.add(Expr::Parameter { function: entry, number });
                    parser.declare(name, Some(value));
                    named_parameters += 1;
                }
                if parser.take("...") {
                    // Lua 5.1 has the further arguments in a local of this name.
                    parser.declare("arg", None);
                }
                if !parser.take(",") {
                    break;
                }
            }
            parser.expect(")")?;
            parser.statements()?;
            parser.expect("end")
        })?;
        (self.function, self.point, self.exits) = outer;
        let nodes = first..self.out.nodes.len();
        self.out.bodies.insert(entry, Body { nodes, named_parameters });
        Some(self.add(Expr::Function(entry)))
    }

    fn expressions(&mut self) -> Option<Vec<Id>> {
        self.list(|parser| parser.expression(0))
    }

    /// One or more items, with commas between them.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        (items.len() <= LONGEST_LIST).then_some(items)
    }

    /// Reads on while operators bind more tightly than `limit`.
    fn expression(&mut self, limit: u8) -> Option<Id> {
        self.scoped(|parser| {
            let mut left = parser.operand()?;
            while let Token::Sign(sign) = parser.token
                && let Some((_, binding)) = binding(sign).filter(|(left, _)| *left > limit)
            {
                parser.advance();
                let branch = parser.branch;
                if matches!(sign, "and" | "or") {
                    parser.enter_branch(Some((left, sign == "and")));
                }
                let right = parser.expression(binding)?;
                parser.branch = branch;
                left = parser.add(match sign {
                    ".." => Expr::Join(left, right),
                    "==" | "~=" => Expr::Compare(left, Ordering::Equal, right, sign == "=="),
                    "<" | ">=" => Expr::Compare(left, Ordering::Less, right, sign == "<"),
                    ">" | "<=" => Expr::Compare(left, Ordering::Greater, right, sign == ">"),
                    "and" => Expr::And(left, right),
                    "or" => Expr::Or(left, right),
                    _ => Expr::Other(vec![left, right]),
                });
            }
            Some(left)
        })
    }

    fn operand(&mut self) -> Option<Id> {
        if matches!(self.token, Token::Name(_) | Token::Sign("(")) {
            return self.suffixed();
        }
        let node = match self.advance() {
            Token::Text(text) => Expr::Text(text),
            Token::Number(Some(number)) => Expr::Number(number),
            Token::Number(None) | Token::Sign("...") => Expr::Other(vec![]),
            Token::Sign(word @ ("nil" | "true" | "false")) => Expr::Constant(word.parse().ok()),
            Token::Sign("not") => Expr::Not(self.expression(8)?),
            Token::Sign("#") => Expr::Length(self.expression(8)?),
            Token::Sign("-") => self.expression(8).map(|_| Expr::Other(vec![]))?,
            Token::Sign("function") => return self.function(false),
            Token::Sign("{") => self.table()?,
            _ => return None,
        };
        Some(self.add(node))
    }

    fn table(&mut self) -> Option<Expr<'a>> {
        let mut fields = Vec::new();
        while self.token != Token::Sign("}") {
            let (mut name, mut key) = ("", None);
            if self.take("[") {
                fields.push(("", *key.insert(self.expression(0)?)));
                self.expect("]")?;
                self.expect("=")?;
            } else if matches!(self.token, Token::Name(_))
                && self.tokens.clone().read().1 == Token::Sign("=")
            {
                name = self.name()?;
                self.advance();
            }
            let value = self.expression(0)?;
            fields.push((name, value));
            match key {
                Some(key) => self.note_field(key, value),
                None if name.is_empty() => {}
                None => self.out.fields.push((name.into(), value, false)),
            }
            if !self.take(",") && !self.take(";") {
                break;
            }
        }
        self.expect("}").map(|()| Expr::Table(fields))
    }

    fn suffixed(&mut self) -> Option<Id> {
        let at = self.at;
        let mut value = match self.advance() {
            Token::Name(name) => self.variable(name, at),
            Token::Sign("(") => self.expression(0).filter(|_| self.take(")"))?,
            _ => return None,
        };
        loop {
            value = if self.take(".") {
                self.field(value)?
            } else if self.take("[") {
                let key = self.expression(0).filter(|_| self.take("]"))?;
                self.add(Expr::Index(value, key))
            } else if self.take(":") {
                let method = self.field(value)?;
                self.call(method, vec![value])?
            } else if matches!(self.token, Token::Sign("(" | "{") | Token::Text(_)) {
                self.call(value, Vec::new())?
            } else {
                return Some(value);
            };
        }
    }

    fn call(&mut self, callee: Id, mut arguments: Vec<Id>) -> Option<Id> {
        let first = self.out.nodes.len();
        if !self.take("(") {
            matches!(self.token, Token::Sign("{") | Token::Text(_)).then_some(())?;
            arguments.push(self.operand()?);
        } else if !self.take(")") {
            arguments.extend(self.expressions()?);
            self.expect(")")?;
        }
        let (branch, function, before) = (self.branch, self.function, self.point);
        let call = Call { callee, arguments, first, branch, function, before, after: self.step() };
        Some(self.add(Expr::Call(call)))
    }

    fn field(&mut self, table: Id) -> Option<Id> {
        let name = self.name()?;
        let key = self.add(Expr::Text(name.into()));
        Some(self.add(Expr::Index(table, key)))
    }

    fn variable(&mut self, name: &'a str, at: usize) -> Id {
        let Some(&number) = self.visible.get(name) else { return self.add(Expr::Global(name, at)) };
        let variable = &mut self.out.variables[number];
        variable.is_captured |= variable.function != self.function;
        self.add(Expr::Local(number))
    }

    fn declare(&mut self, name: &'a str, value: Option<Id>) -> usize {
        let variable = self.out.variables.len();
        self.out.variables.push(Variable { value, function: self.function, ..Variable::default() });
        self.declared.push((name, self.visible.insert(name, variable)));
        variable
    }

    fn define(&mut self, variable: usize, first: Id) {
        self.out.variables[variable].definitions.push(first..self.out.nodes.len());
    }

    /// Afterwards, the names and branches that `parse` began are over.
    fn scoped<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let (names, branch) = (self.declared.len(), self.branch);
        self.depth += 1;
        let parsed = (self.depth <= DEEPEST_NESTING).then(|| parse(self))??;
        (self.depth, self.branch) = (self.depth - 1, branch);
        for (name, hidden) in self.declared.drain(names..).rev() {
            match hidden {
                Some(variable) => self.visible.insert(name, variable),
                None => self.visible.remove(name),
            };
        }
        Some(parsed)
    }

    fn enter_branch(&mut self, condition: Option<(Id, bool)>) {
        self.out.branches.push(Branch { parent: self.branch, condition });
        self.branch = self.out.branches.len() - 1;
        self.step();
    }

    fn step(&mut self) -> Point {
        let next = self.out.successors.len();
        self.out.successors.push(Vec::new());
        self.link(self.point, next);
        self.point = next;
        next
    }

    fn link(&mut self, from: Point, to: Point) {
        self.out.successors[from].push(to);
    }

    fn add(&mut self, node: Expr<'a>) -> Id {
        self.out.nodes.push(node);
        self.out.nodes.len() - 1
    }

    fn name(&mut self) -> Option<&'a str> {
        let Token::Name(name) = self.advance() else { return None };
        Some(name)
    }

    fn is_at_end_of_block(&self) -> bool {
        matches!(self.token, Token::End | Token::Sign("end" | "else" | "elseif" | "until"))
    }

    fn expect(&mut self, sign: &str) -> Option<()> {
        self.take(sign).then_some(())
    }

    fn take(&mut self, sign: &str) -> bool {
        let is_there = self.token == Token::Sign(sign);
        if is_there {
            self.advance();
        }
        is_there
    }

    fn advance(&mut self) -> Token<'a> {
        let next;
        self.tokens_left = self.tokens_left.saturating_sub(1);
        (self.at, next) =
            if self.tokens_left > 0 { self.tokens.read() } else { (0, Token::Invalid) };
        std::mem::replace(&mut self.token, next)
    }
}

/// How tightly an operator holds its left and its right operand.
fn binding(sign: &str) -> Option<(u8, u8)> {
    Some(match sign {
        "or" => (1, 1),
        "and" => (2, 2),
        "<" | ">" | "<=" | ">=" | "~=" | "==" => (3, 3),
        ".." => (5, 4),
        "+" | "-" => (6, 6),
        "*" | "/" | "%" => (7, 7),
        "^" => (10, 9),
        _ => return None,
    })
}
