//! Tells operators and clients what was not atomic, and what was refused.

use super::advice::suggest_pin;
use crate::config::CrossSlot;
use crate::execute::Context;
use crate::keyspace::{parse_stored, quoted, slot_of};
use crate::resp::{Fault, Reply};

/// The CROSSSLOT error for `command` on these stored keys, with the pin that would help. Counted.
pub fn refuse(context: &Context, command: &str, keys: &[&[u8]]) -> Reply {
    let keyspace = &context.settings().keyspace;
    let because = match keyspace.cross_slot {
        CrossSlot::Emulate => "",
        CrossSlot::Refuse => " (keyspace.cross_slot is refuse)",
    };
    let remedy = remedy(context, keys);
    if context.services().across.refusals.count(command) {
        let example = example(keys);
        tracing::warn!("{command} was refused across slots{because}, as on {example}: {remedy}");
    }
    Reply::error(format!(
        "CROSSSLOT Keys in request don't hash to the same slot. slotmux runs '{command}' only \
         within one slot{because}: {remedy}"
    ))
    .with_fault(Some(Fault::Refused))
}

/// Counts and now and then logs a refusal that is worded elsewhere.
pub fn note_refusal(context: &Context, command: &str, why: &str) {
    if context.services().across.refusals.count(command) {
        tracing::warn!("{command} was refused: {why}");
    }
}

/// Counts and now and then logs that `command` ran on these stored keys without being atomic.
pub fn note_emulation(context: &Context, command: &str, keys: &[&[u8]]) {
    if context.services().across.emulations.count(command) {
        tracing::info!(
            "{command} ran across slots, as on {}, and so was not atomic; if it must be, {}",
            example(keys),
            remedy(context, keys)
        );
    }
}

/// How these stored keys could be brought into one slot.
pub fn remedy(context: &Context, keys: &[&[u8]]) -> String {
    match suggest_pin(context.names(), keys) {
        Some(pin) => format!("give the keys one hash tag, or {pin}"),
        None => "the keys are in different databases, which keyspace.pins keeps apart".into(),
    }
}

/// Two keys of different slots, by the names that clients know.
fn example(keys: &[&[u8]]) -> String {
    let mut keys = keys.iter().filter_map(|key| Some((slot_of(key), parse_stored(key)?.1)));
    let Some((slot, first)) = keys.next() else { return "no keys".into() };
    match keys.find(|(other, _)| *other != slot) {
        Some((_, second)) => format!("{} and {}", quoted(first), quoted(second)),
        None => quoted(first),
    }
}
