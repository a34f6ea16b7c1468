//! Tells operators and clients what was not atomic, and what was refused.

use super::advice::remedy;
use super::state::Example;
use crate::command::{Kind, Script};
use crate::config::CrossSlot;
use crate::execute::Context;
use crate::keyspace::{parse_stored, quoted, readable, slot_of};
use crate::resp::{Fault, Reply};

/// The CROSSSLOT error for `command` on these stored keys, with the pin that would help. Counted.
pub fn refuse(context: &Context, command: &str, keys: &[&[u8]]) -> Reply {
    let is_function = context
        .commands()
        .named(command)
        .is_some_and(|it| it.kind == Kind::Script(Script::Function));
    let by_eval =
        if is_function { "; a function cannot use pinned keys, so also use EVAL" } else { "" };
    refuse_with(context, command, keys, &(remedy(context, keys) + by_eval))
}

pub fn refuse_with(context: &Context, command: &str, keys: &[&[u8]], remedy: &str) -> Reply {
    let keyspace = &context.settings().keyspace;
    let because = match keyspace.cross_slot {
        CrossSlot::Emulate => "",
        CrossSlot::Refuse => " (keyspace.cross_slot is refuse)",
    };
    count(context, &context.services().across.refusals, command, || {
        let logged = two_of(keys, quoted).join(" and ");
        tracing::warn!("{command} was refused across slots{because}, as on {logged}: {remedy}");
        Example { keys: two_of(keys, readable), advice: format!("{remedy}{because}") }
    });
    Reply::error(format!(
        "CROSSSLOT Keys in request don't hash to the same slot. slotmux runs '{command}' only \
         within one slot{because}: {remedy}"
    ))
    .with_fault(Some(Fault::Refused))
}

/// Counts and now and then logs a refusal that is worded elsewhere.
pub fn note_refusal(context: &Context, command: &str, keys: &[&[u8]], why: &str) {
    count(context, &context.services().across.refusals, command, || {
        tracing::warn!("{command} was refused: {why}");
        Example { keys: two_of(keys, readable), advice: why.into() }
    });
}

/// Counts and now and then logs that `command` ran on these stored keys without being atomic.
pub fn note_emulation(context: &Context, command: &str, keys: &[&[u8]]) {
    count(context, &context.services().across.emulations, command, || {
        let logged = two_of(keys, quoted).join(" and ");
        let advice = format!("not atomic; if it must be, {}", remedy(context, keys));
        tracing::info!("{command} ran across slots, as on {logged}, and so was {advice}");
        Example { keys: two_of(keys, readable), advice }
    });
}

fn count(
    context: &Context,
    counter: &super::state::LoggedCounter,
    command: &str,
    log: impl FnOnce() -> Example,
) {
    if !context.snapshot.is_rehearsal {
        counter.count(command, log);
    }
}

/// Two keys of different slots, by the names that clients know.
fn two_of(keys: &[&[u8]], show: fn(&[u8]) -> String) -> Vec<String> {
    let mut keys = keys.iter().filter_map(|key| Some((slot_of(key), parse_stored(key)?.1)));
    let Some(first) = keys.next() else { return Vec::new() };
    let second = keys.find(|(slot, _)| *slot != first.0);
    [first].into_iter().chain(second).map(|(_, key)| show(key)).collect()
}
