//! Requests, written the way a test finds shortest.

use std::fmt;

use super::value::Escaped;

/// Made from a string, which is split at whitespace (`"SET a 1"`), or from a list of arguments
/// (`["SET", "a", "two words"]`).
#[derive(Clone, PartialEq, Eq)]
pub struct Command(Vec<Vec<u8>>);

impl Command {
    pub fn new(words: &str) -> Self {
        Self(Vec::new()).args(words.split_whitespace())
    }

    pub fn arg(self, argument: impl AsRef<[u8]>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        self.0.extend(arguments.into_iter().map(|argument| argument.as_ref().to_vec()));
        self
    }

    /// The argument at `index` in upper case, or an empty string.
    pub fn word(&self, index: usize) -> String {
        let word = self.0.get(index).map_or(&[][..], Vec::as_slice);
        String::from_utf8_lossy(word).to_ascii_uppercase()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = format!("*{}\r\n", self.0.len()).into_bytes();
        for argument in &self.0 {
            bytes.extend_from_slice(format!("${}\r\n", argument.len()).as_bytes());
            bytes.extend_from_slice(argument);
            bytes.extend_from_slice(b"\r\n");
        }
        bytes
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        let mut list = f.debug_list();
        list.entries(self.0.iter().take(SHOWN).map(|argument| Escaped(argument)));
        if self.0.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}

impl From<&str> for Command {
    fn from(words: &str) -> Self {
        Self::new(words)
    }
}

impl From<String> for Command {
    fn from(words: String) -> Self {
        Self::new(&words)
    }
}

impl From<&Command> for Command {
    fn from(command: &Command) -> Self {
        command.clone()
    }
}

impl<A: AsRef<[u8]>, const N: usize> From<[A; N]> for Command {
    fn from(arguments: [A; N]) -> Self {
        Self(Vec::new()).args(arguments)
    }
}

impl<A: AsRef<[u8]>> From<Vec<A>> for Command {
    fn from(arguments: Vec<A>) -> Self {
        Self(Vec::new()).args(arguments)
    }
}
