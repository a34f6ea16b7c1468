//! EVALSHA inside a transaction, where a NOSCRIPT cannot be repaired afterwards.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;

use super::digest::Digest;
use super::in_cluster;
use super::prepared::Body;
use super::wrapping::{EVALSHA, FIRST_KEY, marked_digest};
use crate::command::Call;
use crate::execute::{Context, rights};
use crate::keyspace::Slot;
use crate::resp::{Reply, RequestBuf};

/// A node keeps the 500 scripts that EVAL has used last, so one that ran this recently is there.
const SURE_TO_BE_CACHED: usize = 400;

/// The digest of a prepared EVALSHA that needs the prelude, if this proxy does not have its body.
pub fn missing_body(context: &Context, call: &Call) -> Option<Digest> {
    let digest = marked_digest(call.view()).filter(|_| call.command.kind == EVALSHA)?;
    context.services().scripts.get(digest).is_none().then_some(digest)
}

/// Gets the bodies that prepared calls need and that were loaded through other proxies.
pub async fn fetch_bodies(context: &Context, calls: impl Iterator<Item = &Call>) {
    let digests: HashSet<_> = calls.filter_map(|call| missing_body(context, call)).collect();
    join_all(digests.into_iter().map(|digest| in_cluster::fetch(context, digest))).await;
}

/// Fails if the proxy's own user may not run an EVALSHA among these, which nodes will see as EVAL.
/// Other users' commands are approved as they are queued.
pub async fn approve_digests(
    context: &Context,
    calls: impl Iterator<Item = &Call>,
) -> Result<(), Reply> {
    let calls =
        calls.filter(|it| it.command.kind == EVALSHA && context.gateway.profile.user.is_none());
    let commands: HashMap<_, _> = calls.map(|call| (call.command.index, call.command)).collect();
    for command in commands.into_values() {
        let call = Call::new(command, RequestBuf::new(&[&command.name[..], "", "0"]));
        rights::approve(context, &call).await?;
    }
    Ok(())
}

/// Sends each script's body once in the real transaction of each slot, and then its digest.
#[derive(Default)]
pub struct Bodies {
    /// The number of the step that last ran it.
    last_uses: HashMap<(Slot, Digest), usize>,
}

impl Bodies {
    /// What to send for the prepared call of a step. `None` if it goes as it is.
    pub fn request(
        &mut self,
        context: &Context,
        slot: Slot,
        step: usize,
        call: &Call,
    ) -> Option<RequestBuf> {
        // The server rejects a wrong key count before it compiles the script.
        let key_count = Some(call.key_positions.len() as i64);
        if call.command.kind != EVALSHA || call.view().integer(FIRST_KEY - 1) != key_count {
            return None;
        }
        let body = Body::of(context, call.view())?;
        Some(match self.last_uses.insert((slot, body.digest()), step) {
            Some(last) if step - last < SURE_TO_BE_CACHED => body.as_evalsha(call),
            _ => body.as_eval(call),
        })
    }
}
