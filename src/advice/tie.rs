//! Keys that must share a slot.

use crate::keyspace::{Names, hash_tag, literal_prefix, slot_of};

/// The rest of a longer name is replaced by its digest.
const LONGEST_NAME: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tie {
    pub db: u32,
    pub members: Vec<Member>,
    pub anchor: Anchor,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub name: Vec<u8>,
    /// Otherwise it stands for all keys that begin with `name`.
    pub is_whole: bool,
}

/// How a proxy learns where to send the request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Anchor {
    #[default]
    DeclaredKey,
    /// A script has a key among its other arguments, which shows only if that key is pinned.
    Argument,
    /// A script builds every name, so its keys need a pin's own slot.
    Nothing,
}

impl Member {
    pub fn key(name: &[u8]) -> Self {
        let mut kept = name[..name.len().min(LONGEST_NAME)].to_vec();
        if name.len() > LONGEST_NAME {
            kept.extend(sha1_smol::Sha1::from(name).digest().to_string().bytes());
        }
        Self { name: kept, is_whole: true }
    }

    pub fn start(start: &[u8]) -> Self {
        Self { name: start[..start.len().min(LONGEST_NAME)].into(), is_whole: false }
    }

    /// Stands for the keys that a glob matches.
    pub fn matching(pattern: &[u8]) -> Self {
        let start = literal_prefix(pattern);
        if start == pattern { Self::key(start) } else { Self::start(start) }
    }

    /// What decides its slot where no pin covers it.
    pub(super) fn hashed(&self) -> Option<&[u8]> {
        hash_tag(&self.name).or(self.is_whole.then_some(&self.name))
    }
}

impl Tie {
    /// Whether it needs no pin.
    pub fn holds_by_itself(&self) -> bool {
        let first = self.members.first().and_then(Member::hashed);
        self.anchor == Anchor::DeclaredKey
            && self.members.iter().all(|member| first.is_some() && member.hashed() == first)
    }

    /// Whether these very keys are in one slot.
    pub fn holds_under(&self, names: &Names) -> bool {
        let mut slots = self.members.iter().map(|Member { name, is_whole }| {
            (*is_whole || names.decides_slot(self.db, name))
                .then(|| slot_of(&names.stored(self.db, name)))
        });
        slots.next().is_none_or(|first| first.is_some() && slots.all(|slot| slot == first))
    }
}
