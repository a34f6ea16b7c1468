//! The part of a library that one of its functions can run.

use std::collections::HashSet;
use std::ops::Range;

use super::meaning::{Code, Meaning, spelling};
use super::syntax::{Expr, Id, Point};

/// A call of `redis.register_function`.
struct Registration {
    name: Id,
    callback: Id,
    nodes: Range<Id>,
}

impl Code<'_> {
    /// Leaves out what the registered function does not use. All of the library counts if the
    /// function's name is not written out where it is registered.
    pub fn narrow_to(&mut self, name: &[u8]) {
        let all =
            Vec::from_iter((0..self.syntax.nodes.len()).filter_map(|id| self.registration(id)));
        let is_named = |it: &&Registration| {
            spelling(&self.text(it.name)).is_some_and(|given| given.eq_ignore_ascii_case(name))
        };
        let Some(own) = all.iter().find(is_named) else { return };
        let callbacks = HashSet::<Id>::from_iter(all.iter().map(|it| it.callback));
        let strays = self.escapes.iter().filter(|it| !callbacks.contains(&it.0)).map(|it| it.1);
        let strays = HashSet::<Point>::from_iter(strays);

        let mut scope = self.reached_from(vec![own.nodes.clone()]);
        // Other code can have put any function that is passed around into a shared table.
        if scope.iter().any(|id| self.is_shared_state(*id)) {
            if self.has_hidden_calls {
                return;
            }
            let bodies = strays.iter().map(|it| self.syntax.bodies[it].nodes.clone());
            scope = self.reached_from(bodies.chain([own.nodes.clone()]).collect());
            self.strays = strays;
        }
        // If the library calls it too, its parameters are not always the keys and the arguments.
        let is_called = |function| {
            self.strays.contains(&function)
                || self.escapes.iter().any(|(id, it)| {
                    *it == function && !callbacks.contains(id) && scope.binary_search(id).is_ok()
                })
                || scope.iter().any(|id| match &self.syntax.nodes[*id] {
                    Expr::Call(call) => *self.target(call).0 == Meaning::Function(function),
                    _ => false,
                })
        };
        let entry = match self.meanings[own.callback] {
            Meaning::Function(entry) if !is_called(entry) => entry,
            _ => 0,
        };
        self.interpret(entry, scope);
    }

    /// The nodes in `ranges`, and those that define the variables that they use. In order.
    fn reached_from(&self, mut ranges: Vec<Range<Id>>) -> Vec<Id> {
        let (mut is_reached, mut variables) =
            (vec![false; self.syntax.nodes.len()], HashSet::new());
        while let Some(range) = ranges.pop() {
            for id in range {
                is_reached[id] = true;
                if let Expr::Local(variable) = self.syntax.nodes[id]
                    && variables.insert(variable)
                {
                    ranges.extend(self.syntax.variables[variable].definitions.iter().cloned());
                }
            }
        }
        (0..is_reached.len()).filter(|id| is_reached[*id]).collect()
    }

    fn is_shared_state(&self, id: Id) -> bool {
        matches!(self.syntax.nodes[id], Expr::Local(it) if self.syntax.variables[it].is_captured)
            && self.meanings[id] == Meaning::Unknown
    }

    fn registration(&self, id: Id) -> Option<Registration> {
        let Expr::Call(call) = &self.syntax.nodes[id] else { return None };
        let Meaning::Library(callee) = &self.meanings[call.callee] else { return None };
        spelling(callee).filter(|callee| *callee == b"register_function")?;
        let (name, callback) = match (&call.arguments[..], &self.syntax.nodes[id - 1]) {
            (&[name, callback], _) => (name, callback),
            ([_], Expr::Table(fields)) => {
                let field = |name| fields.iter().find(|field| field.0 == name).map(|it| it.1);
                (field("function_name")?, field("callback")?)
            }
            _ => return None,
        };
        Some(Registration { name, callback, nodes: call.first..id + 1 })
    }
}
