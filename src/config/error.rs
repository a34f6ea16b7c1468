//! Mistakes in the settings, and where they were made.

/// One line that says where the mistake is, which key it concerns and what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

/// A problem with one node, before its key and source are known.
pub(super) struct Mistake {
    pub line: usize,
    pub problem: String,
}

/// The file, variable or flag that a value came from.
#[derive(Clone)]
pub(super) enum Source {
    File(String),
    VariableOrFlag(String),
}

impl Source {
    /// `slotmux.yaml:12`, or the name of the variable or flag.
    pub fn place(&self, line: usize) -> String {
        match self {
            Self::File(name) => format!("{name}:{line}"),
            Self::VariableOrFlag(name) => name.clone(),
        }
    }

    pub fn error(&self, key: &str, Mistake { line, problem }: Mistake) -> ConfigError {
        let place = self.place(line);
        ConfigError(match key {
            "" => format!("{place}: {problem}"),
            key => format!("{place}: {key}: {problem}"),
        })
    }
}
