//! Tells a client how its keys could be brought into one slot.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher};

use crate::advice::{Anchor, Bystanders, Entry, Member, Tie, Ties, solve};
use crate::execute::Context;
use crate::keyspace::{Names, Pin, hash_tag};

const REQUEST_BYTES: usize = 128 << 10;
/// Of a request's keys, this many are looked at.
const MOST_KEYS: usize = 256;

/// Remembers the kind of keys that a request needs in one slot, by the names that its client knows.
pub fn note_together<'a>(context: &Context, keys: impl Iterator<Item = &'a [u8]> + Clone) {
    thread_local!(static RECENT: RefCell<[u64; 256]> = const { RefCell::new([0; 256]) });
    let first_word =
        |key: &'a [u8]| &key[..key.iter().take_while(|it| it.is_ascii_alphabetic()).count()];
    let keys = keys.take(MOST_KEYS);
    let mut words = keys.clone().map(first_word);
    // Keys that begin alike end up in one pin anyway.
    let first = words.next();
    if words.all(|word| Some(word) == first) || !keys.clone().any(|key| hash_tag(key).is_some()) {
        return;
    }
    let mut hasher = ahash::RandomState::with_seed(0).build_hasher();
    context.db.hash(&mut hasher);
    keys.clone().for_each(|key| first_word(key).hash(&mut hasher));
    let digest = hasher.finish();
    if RECENT.with_borrow_mut(|it| std::mem::replace(&mut it[digest as usize % 256], digest))
        != digest
    {
        let tie =
            Tie { db: context.db, members: keys.map(Member::key).collect(), ..Tie::default() };
        if tie.holds_by_itself() {
            context.services().across.tagged.lock().add((), tie);
        }
    }
}

/// For keys by their stored names.
pub fn remedy(context: &Context, keys: &[&[u8]]) -> String {
    let (mut tie, mut keys) =
        (Tie::default(), keys.iter().filter_map(|key| context.names().original(key)).peekable());
    tie.db = keys.peek().map_or(context.db, |(db, _)| *db);
    let mut strays = 0;
    for (db, key) in keys {
        if db != tie.db {
            return "the keys are in different databases, which keyspace.pins keeps apart".into();
        }
        // Past the limit, only keys that begin otherwise than those before can change the advice.
        let is_stray = || tie.members.last().is_some_and(|last| last.name.get(..3) != key.get(..3));
        if tie.members.len() < MOST_KEYS || strays < MOST_KEYS && is_stray() {
            strays += usize::from(tie.members.len() >= MOST_KEYS);
            tie.members.push(Member::key(key));
        }
    }
    remedy_for(context, tie)
}

pub fn remedy_for(context: &Context, tie: Tie) -> String {
    let (names, db) = (context.names(), tie.db);
    let by_tag = match tie.anchor {
        Anchor::DeclaredKey
            if tie.members.iter().any(|it| names.pin_of(db, &it.name).is_some()) =>
        {
            ""
        }
        Anchor::DeclaredKey => "give the keys one hash tag, or ",
        _ => "declare the keys and give them one hash tag, or ",
    };
    let mut ties = Ties::new(REQUEST_BYTES, |(), ()| {});
    let has_work = |tie: &&Tie| tie.db == db && tie.holds_under(names);
    let working = Vec::from_iter(
        context.services().across.tagged.lock().iter().map(|it| it.1).filter(has_work).cloned(),
    );
    for tie in [tie].into_iter().chain(working) {
        ties.add((), tie);
    }
    let mut taken = Vec::from_iter(names.pins().iter().map(|pin| pin.name.clone()));
    let pins = solve(db, &ties, names, &Bystanders::default(), &mut taken);
    let offer = offer_of_atomic(context, &pins).unwrap_or_default();
    match changes(names, db, &pins) {
        Some(changes) => format!(
            "{by_tag}{changes}; if such keys exist already, `slotmux remap` must then move them{offer}"
        ),
        None => format!("{by_tag}pass one of the keys in KEYS"),
    }
}

/// For a new pin without groups, whose keys would all be on one shard.
fn offer_of_atomic(context: &Context, pins: &[Pin]) -> Option<String> {
    let is_new = |pin: &&Pin| context.names().pins().iter().all(|it| it.name != pin.name);
    let pin = pins.iter().filter(is_new).find(|pin| pin.groups.is_empty())?;
    let is_unpinned = |start| context.names().pin_of(pin.database, start).is_none();
    (context.settings().keyspace.atomic.is_empty() && pin.starts().all(is_unpinned)).then(|| {
        format!(
            ". If they are too many for one shard, add {} to keyspace.atomic instead",
            crate::advice::AtomicEntry(pin)
        )
    })
}

fn changes(names: &Names, db: u32, pins: &[Pin]) -> Option<String> {
    let is_in = |pins: &[Pin], pin: &Pin| {
        let covers = |wide: &Pin, narrow: &Pin| {
            narrow.starts().all(|it| wide.starts().any(|start| it.starts_with(start)))
        };
        let has_groups = |other: &Pin| other.groups.len() == pin.groups.len();
        pins.iter()
            .any(|it| it.name == pin.name && covers(it, pin) && covers(pin, it) && has_groups(it))
    };
    let added = Vec::from_iter(pins.iter().filter(|pin| !is_in(names.pins(), pin)));
    let replaced =
        Vec::from_iter(names.pins_in(db).filter(|pin| !is_in(pins, pin)).map(|pin| &pin.name[..]));
    let has_unlike_keys = added.first()?.prefixes.len() > 1;
    let entries = Vec::from_iter(added.iter().map(|pin| Entry(pin).to_string()));
    let mut text = format!("put {} in keyspace.pins", entries.join(" and "));
    if !replaced.is_empty() {
        text += &format!(" in place of {}", replaced.join(" and "));
    }
    // A numbered database often belongs to one application, of which this was one request.
    if db != 0 && has_unlike_keys && pins.len() == 1 && replaced.is_empty() {
        let whole = Pin { name: format!("db{db}"), database: db, ..Pin::default() };
        text += &format!(" (or, if more keys share no prefix, {} in keyspace.pins)", Entry(&whole));
    }
    Some(text)
}
