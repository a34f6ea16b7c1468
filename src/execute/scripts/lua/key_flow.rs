//! Proves that the names in KEYS go to commands and nowhere else.
//!
//! Every use of a name must be one that is listed here, so what the parser does not follow fails
//! the proof.

use super::meaning::{Code, Meaning};
use super::sites::Site;
use super::syntax::{Expr, Id};

/// What an expression holds of KEYS.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Nothing,
    Table,
    Name,
    /// As `unpack(KEYS)` does.
    Names,
    /// As `ipairs(KEYS)` does.
    Iterator,
}

impl Code<'_> {
    /// Whether the code does nothing with the names in KEYS but give them to `sites` as they are.
    /// `accepts` is told for each argument of a site whether it is such a name, or several.
    pub fn only_passes_keys(
        &self,
        sites: &[Site],
        accepts: impl Fn(&Site, &[bool]) -> bool,
    ) -> bool {
        let nodes = &self.syntax.nodes;
        let mut holds = vec![Holds::Nothing; nodes.len()];
        let (mut uses, mut harmless) = (vec![0; nodes.len()], vec![0; nodes.len()]);
        for (id, node) in nodes.iter().enumerate() {
            operands(node).into_iter().for_each(|operand| uses[operand] += 1);
            let mut derive = |from: Id, result| {
                harmless[from] += 1;
                result
            };
            holds[id] = match *node {
                Expr::Global("KEYS", _) => Holds::Table,
                Expr::Local(it) => {
                    self.syntax.variables[it].value.map_or(Holds::Nothing, |it| holds[it])
                }
                Expr::Index(table, _) if holds[table] == Holds::Table => derive(table, Holds::Name),
                Expr::Length(table) if holds[table] == Holds::Table => {
                    derive(table, Holds::Nothing)
                }
                // The node before it lists what the `for` runs over.
                Expr::Element(source)
                    if holds[source] == Holds::Iterator
                        && matches!(&nodes[id - 1], Expr::Other(all) if all[..] == [source]) =>
                {
                    derive(source, Holds::Name)
                }
                Expr::Call(ref call) => {
                    let table = call.arguments.first().filter(|it| holds[**it] == Holds::Table);
                    match (&self.meanings[call.callee], table) {
                        (Meaning::Global("unpack"), Some(&it)) => derive(it, Holds::Names),
                        (Meaning::Global("ipairs" | "pairs"), Some(&it)) => {
                            derive(it, Holds::Iterator)
                        }
                        _ => Holds::Nothing,
                    }
                }
                _ => Holds::Nothing,
            };
        }
        for variable in &self.syntax.variables {
            let Some(value) = variable.value else { continue };
            uses[value] += 1;
            if !variable.is_reassigned && matches!(holds[value], Holds::Table | Holds::Name) {
                harmless[value] += 1;
            }
        }
        let mut previous = None;
        for site in sites {
            let Expr::Call(call) = &nodes[site.id] else { return false };
            let arguments = self.target(call).1;
            let is_key = |id: &Id| {
                holds[*id] == Holds::Name
                    || holds[*id] == Holds::Names && arguments.last() == Some(id)
            };
            // The text of an error can hold a name.
            let sees_errors = site.is_protected && uses[site.id] > 0;
            if sees_errors || !accepts(site, &Vec::from_iter(arguments.iter().map(is_key))) {
                return false;
            }
            // A call with a choice of commands is several sites.
            if previous.replace(site.id) != Some(site.id) {
                arguments.iter().filter(|id| is_key(id)).for_each(|id| harmless[*id] += 1);
            }
        }
        let is_safe =
            |id: Id| holds[id] == Holds::Nothing || uses[id] > 0 && uses[id] == harmless[id];
        !self.has_hidden_calls && !self.catches_errors && (0..nodes.len()).all(is_safe)
    }
}

fn operands(node: &Expr<'_>) -> Vec<Id> {
    match *node {
        Expr::Index(left, right)
        | Expr::Join(left, right)
        | Expr::Compare(left, _, right, _)
        | Expr::And(left, right)
        | Expr::Or(left, right) => vec![left, right],
        Expr::Not(inner) | Expr::Length(inner) => vec![inner],
        Expr::Call(ref call) => [&[call.callee], &call.arguments[..]].concat(),
        Expr::Table(ref fields) => fields.iter().map(|(_, value)| *value).collect(),
        Expr::Other(ref values) => values.clone(),
        Expr::Text(_)
        | Expr::Number(_)
        | Expr::Global(..)
        | Expr::Local(_)
        | Expr::Parameter { .. }
        | Expr::Element(_)
        | Expr::Constant(_)
        | Expr::Function(_) => Vec::new(),
    }
}
