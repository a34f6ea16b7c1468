//! The code of a library that one of its functions can reach.

use std::collections::HashSet;
use std::ops::Range;

use super::meaning::{Code, Meaning, spelling};
use super::syntax::{Id, Node, Point};

impl Code<'_> {
    /// Leaves out what the registered function does not use. All of the library counts if the
    /// function's name is not written out where it is registered.
    pub fn narrow_to(&mut self, name: &[u8]) {
        let nodes = 0..self.syntax.nodes.len();
        let Some((entry, start)) = nodes.into_iter().find_map(|id| self.registration(id, name))
        else {
            return;
        };
        let (mut ranges, mut variables) = (vec![start], HashSet::new());
        let mut is_reached = vec![false; self.syntax.nodes.len()];
        while let Some(range) = ranges.pop() {
            for id in range {
                is_reached[id] = true;
                if let Node::Local(variable) = self.syntax.nodes[id]
                    && variables.insert(variable)
                {
                    ranges.extend(self.syntax.variables[variable].definitions.iter().cloned());
                }
            }
        }
        self.interpret(entry, (0..is_reached.len()).filter(|id| is_reached[*id]).collect());
    }

    /// The function and the nodes of the arguments, if this node registers `name`.
    fn registration(&self, id: Id, name: &[u8]) -> Option<(Point, Range<Id>)> {
        let Node::Call(call) = &self.syntax.nodes[id] else { return None };
        let Meaning::Library(callee) = &self.meanings[call.callee] else { return None };
        spelling(callee).filter(|callee| *callee == b"register_function")?;
        let (given, callback) = match (&call.arguments[..], &self.syntax.nodes[id - 1]) {
            (&[given, callback], _) => (given, callback),
            ([_], Node::Table(fields)) => {
                let field = |name| fields.iter().find(|field| field.0 == name).map(|it| it.1);
                (field("function_name")?, field("callback")?)
            }
            _ => return None,
        };
        spelling(&self.text(given)).filter(|given| given.eq_ignore_ascii_case(name))?;
        let entry = if let Meaning::Function(entry) = self.meanings[callback] { entry } else { 0 };
        Some((entry, call.first..id))
    }
}
