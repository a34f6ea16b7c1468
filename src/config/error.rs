//! Mistakes in the settings, and where they were made.

use std::rc::Rc;

use super::yaml::{self, NodeId};

/// One line that says where the mistake is, which key it concerns and what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

/// A problem with one node, before its key and source are known.
pub(super) struct Mistake {
    pub node: NodeId,
    pub problem: String,
}

/// The file, variable or flag that a value came from.
#[derive(Clone)]
pub(super) struct Source {
    pub name: String,
    /// Kept to find the line of a mistake.
    pub file_text: Option<Rc<str>>,
}

impl Source {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), file_text: None }
    }

    /// `slotmux.yaml:12`, or the name of the variable or flag.
    pub fn place(&self, node: NodeId) -> String {
        match self.file_text.as_ref().and_then(|text| yaml::line_of(text, node)) {
            Some(line) => format!("{}:{line}", self.name),
            None => self.name.clone(),
        }
    }

    pub fn error(&self, key: &str, Mistake { node, problem }: Mistake) -> ConfigError {
        let place = self.place(node);
        ConfigError(match key {
            "" => format!("{place}: {problem}"),
            key => format!("{place}: {key}: {problem}"),
        })
    }
}
