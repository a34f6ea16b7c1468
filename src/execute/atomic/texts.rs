//! The texts that nodes get in place of a script's own. Each worker keeps those it has made, as
//! hashing one takes longer than all else that a call does.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
use memchr::memmem;

use super::commit::lua::Lua;
use crate::execute::scripts::Code;

/// For each worker. Past it, all are forgotten.
const BUDGET: usize = 8 << 20;
/// An entry has up to five texts, each with a runner or a prelude of at most this size.
const ADDED_BYTES: usize = 32 << 10;

pub struct Texts {
    /// What they were made of. It is held, so that its address stands for it.
    original: Bytes,
    /// That of the command table.
    version: usize,
    /// Without its shebang, but with the line that this stood on.
    pub code: Vec<u8>,
    pub may_publish: bool,
    /// Whether it may look at what a PUBLISH returns, which costs another run to find out.
    pub uses_message_counts: bool,
    /// With the number of the code's last line.
    pub on_copies: OnceCell<Rc<(Lua, usize)>>,
    /// Without the prelude and with it.
    pub in_place: [OnceCell<Rc<InPlace>>; 2],
}

/// A script behind the look at its lock.
pub struct InPlace {
    pub text: Vec<u8>,
    pub digest: String,
    /// Of the text without that look.
    pub plain_digest: String,
}

#[derive(Default)]
struct Cache {
    /// By the script's digest, or the function's name.
    entries: HashMap<String, Rc<Texts>>,
    bytes: usize,
}

impl Cache {
    fn get(
        &mut self,
        name: &str,
        original: &Bytes,
        version: usize,
        code: impl FnOnce() -> Vec<u8>,
    ) -> Rc<Texts> {
        let is_current =
            |it: &&Rc<Texts>| std::ptr::eq(&*it.original, &**original) && it.version == version;
        if let Some(texts) = self.entries.get(name).filter(is_current) {
            return texts.clone();
        }
        let (texts, bytes) =
            (Texts::new(original.clone(), version, code()), 5 * original.len() + 2 * ADDED_BYTES);
        if self.bytes + bytes > BUDGET {
            *self = Self::default();
        }
        if bytes <= BUDGET {
            self.entries.insert(name.into(), texts.clone());
            self.bytes += bytes;
        }
        texts
    }
}

impl Texts {
    pub fn of(original: &Code, version: usize, code: impl FnOnce() -> Vec<u8>) -> Rc<Self> {
        thread_local!(static CACHE: RefCell<Cache> = RefCell::default());
        CACHE.with_borrow_mut(|cache| cache.get(&original.name, &original.text, version, code))
    }

    fn new(original: Bytes, version: usize, code: Vec<u8>) -> Rc<Self> {
        let (lower, (on_copies, in_place)) = (code.to_ascii_lowercase(), Default::default());
        let places = ["publish'", "publish\""].map(|word| memmem::find_iter(&lower, word));
        let places = Vec::from_iter(places.into_iter().flatten());
        let may_publish = !places.is_empty();
        let uses_message_counts = places.into_iter().any(|at| is_result_used(&lower[..at]));
        Rc::new(Self {
            original,
            version,
            code,
            may_publish,
            uses_message_counts,
            on_copies,
            in_place,
        })
    }
}

/// Takes the code up to a place in the arguments of a call.
fn is_result_used(code: &[u8]) -> bool {
    let call = code.iter().rposition(|byte| *byte == b'(').unwrap_or(0);
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    let last_name = |text: &[u8]| text.iter().rposition(|it| !is_name(it)).map_or(0, |it| it + 1);
    let name = code[..call].trim_ascii_end();
    let before = name[..last_name(name)].trim_ascii_end();
    before.last().is_some_and(|byte| b"=(,{[+-*/<>".contains(byte))
        || [&b"return"[..], b"if", b"elseif", b"while", b"until", b"and", b"or", b"not"]
            .contains(&&before[last_name(before)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_made_once_for_each_original_and_stay_within_the_budget() {
        let (mut cache, [old, new]) = (Cache::default(), ["old", "new"].map(Bytes::from));
        cache.get("f", &old, 1, || "first".into());
        assert_eq!(cache.get("f", &old, 1, || unreachable!()).code, b"first");
        assert_eq!(cache.get("f", &new, 1, || "replaced".into()).code, b"replaced");
        assert_eq!(cache.get("f", &new, 2, || "reread".into()).code, b"reread");
        for number in 0..1000 {
            cache.get(&number.to_string(), &old, 2, Vec::new);
            assert!(cache.entries.len() * 2 * ADDED_BYTES <= BUDGET);
        }
    }
}
