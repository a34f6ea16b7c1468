//! The errors that clients got, by code, for INFO errorstats.

use std::collections::BTreeMap;

use dashmap::DashMap;

/// A script can make up any number of codes. Those after this many are counted as [`OTHER`].
const MAX_CODES: usize = 128;
const OTHER: &str = "OTHER";
const MAX_CODE_BYTES: usize = 32;

#[derive(Default)]
pub struct Errors(DashMap<String, u64>);

impl Errors {
    /// `reply` is an encoded error.
    #[cold]
    pub fn note(&self, reply: &[u8]) {
        let code = code_of(reply);
        if let Some(mut count) = self.0.get_mut(code) {
            return *count += 1;
        }
        let code = if self.0.len() < MAX_CODES { code } else { OTHER };
        *self.0.entry(code.into()).or_default() += 1;
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.0.clone().into_iter().collect()
    }

    pub(super) fn reset(&self) {
        self.0.clear();
    }
}

/// The first word, if more follows and it is fit to be part of a field's name in INFO.
fn code_of(reply: &[u8]) -> &str {
    let text = reply.strip_prefix(b"-").unwrap_or_default();
    let is_plain = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    match text.split_at(text.iter().take(MAX_CODE_BYTES).take_while(is_plain).count()) {
        (code @ [_, ..], [b' ', ..]) => str::from_utf8(code).unwrap_or(OTHER),
        _ => "ERR",
    }
}
