//! Reads Lua 5.1 without running it, to learn which commands a script or function can call.
//!
//! [`tokens`] and [`syntax`] turn the text into a list of expressions. [`meaning`] works out what
//! can be known of their values, [`sites`] finds the calls of commands, and [`conditions`] says when
//! they are made. [`key_flow`] follows the names in KEYS, and [`library`] picks one function's code.
//! Code that is too large for all that is left to [`skim`].

mod conditions;
mod key_flow;
mod library;
mod meaning;
mod sites;
pub mod skim;
mod syntax;
mod tokens;

pub use conditions::{Condition, Conditions, Quantity};
pub use meaning::{Code, List, Part, Text};
pub use sites::{Argument, Site};
pub use syntax::Unread;
pub use tokens::Token;

/// A script's first line, if that is a shebang, and the rest.
pub fn split_shebang(body: &[u8]) -> (&[u8], &[u8]) {
    let length = match body {
        [b'#', b'!', ..] => memchr::memchr(b'\n', body).map_or(body.len(), |end| end + 1),
        _ => 0,
    };
    body.split_at(length)
}
