//! Which keys and calls are atomic.

use crate::command::{Call, KeyLayout, Kind, Script, sort_options};
use crate::execute::context::Context;
use crate::execute::{names, scripts};
use crate::resp::Reply;

tokio::task_local! {
    /// Set while a command runs in the usual way, under locks that its task holds.
    pub(super) static HOLDS_LOCKS: ();
}

/// Whether commands on a key must heed locks, as some proxy has the setting for it.
#[inline]
pub fn is_guarded(context: &Context, db: u32, key: &[u8]) -> bool {
    context.is_covered(&context.snapshot.atomic().guarded, db, key)
}

/// Whether every proxy has the setting for a key, so that a lock keeps all others from it.
pub fn is_agreed(context: &Context, db: u32, key: &[u8]) -> bool {
    context.is_covered(&context.snapshot.atomic().agreed, db, key)
}

/// Whether the client's database has keys that are guarded.
#[inline]
pub fn has_guarded_keys(context: &Context) -> bool {
    context.snapshot.atomic().guarded.prefixes_in(context.db).next().is_some()
}

/// Whether a client's call may use a guarded key.
pub fn concerns(context: &Context, call: &Call) -> bool {
    let guarded = &context.snapshot.atomic().guarded;
    if guarded.is_empty() || HOLDS_LOCKS.try_with(|()| ()).is_ok() {
        return false;
    }
    match call.command.kind {
        Kind::Local(_) | Kind::Wide(_) | Kind::Refused(_) | Kind::Unlisted | Kind::Publish => false,
        _ if keys_of(context, call).iter().any(|(db, key)| is_guarded(context, *db, key)) => true,
        Kind::Script(_)
            if call.keys().any(|key| context.names().pin_of(context.db, key).is_some()) =>
        {
            false
        }
        _ if is_unwatched_function(context, call) => true,
        Kind::Script(_) => scripts::may_build(context, call, guarded.prefixes_in(context.db)),
        _ => patterns_of(call).any(|pattern| {
            let start = pattern.split(|byte| *byte == b'*').next().unwrap_or_default();
            let overlaps = |prefix: &[u8]| start.starts_with(prefix) || prefix.starts_with(start);
            context.names().pin_of(context.db, start).is_none()
                && guarded.prefixes_in(context.db).any(overlaps)
        }),
    }
}

/// Whether a function may use atomic keys although it declares none. A script's prelude would stop
/// that, but a function has none.
pub fn is_unwatched_function(context: &Context, call: &Call) -> bool {
    call.command.kind == Kind::Script(Script::Function)
        && scripts::may_reach_atomic_keys(context, call)
}

/// Whether a script may be served in the usual way, if it turns out to begin with other keys.
pub fn may_be_foreign(context: &Context, call: &Call) -> bool {
    !call.keys().any(|key| is_guarded(context, context.db, key))
        && !is_unwatched_function(context, call)
}

/// Whether the fleet has agreed on all the guarded keys of a call that [`concerns`] it.
pub fn is_in_force(context: &Context, call: &Call) -> bool {
    let atomic = context.snapshot.atomic();
    let keys = keys_of(context, call);
    let mut guarded = keys.iter().filter(|(db, key)| is_guarded(context, *db, key)).peekable();
    match guarded.peek() {
        Some(_) => guarded.all(|(db, key)| is_agreed(context, *db, key)),
        None => atomic.agreed.prefixes_in(context.db).next().is_some(),
    }
}

/// The keys that a client's call names, each with its database.
pub fn keys_of<'a>(context: &Context, call: &'a Call) -> Vec<(u32, &'a [u8])> {
    let mut keys = Vec::from_iter(call.keys().map(|key| (context.db, key)));
    if call.command.kind == Kind::BetweenDatabases
        && let Ok(stored) = names::to_stored(context, call.clone())
        && let Some((db, _)) = stored.keys().last().and_then(|key| context.names().original(key))
        && let Some(&(_, key)) = keys.last()
    {
        keys.truncate(1);
        keys.push((db, key));
    }
    keys
}

/// What follows BY and GET in a SORT, which a node of a cluster refuses.
pub fn patterns_of(call: &Call) -> impl Iterator<Item = &[u8]> {
    let (request, is_sort) = (call.view(), call.command.keys == KeyLayout::Sort);
    let places = if is_sort { sort_options(request).patterns } else { Vec::new() };
    let is_pattern =
        move |at: &usize| request.is(at - 1, "get") || request.arg(*at).contains(&b'*');
    places.into_iter().filter(is_pattern).map(move |at| request.arg(at))
}

pub fn refuse_mixture(context: &Context, what: &str, key: &str) -> Reply {
    let why = format!(
        "{what} uses atomic keys and also '{key}', which keyspace.atomic does not cover or a pin \
         does; it changed nothing. Cover all of its keys with keyspace.atomic, or none"
    );
    crate::execute::across::note_refusal(context, "atomic", &[], &why);
    Reply::refusal(why)
}
