//! A transaction as one request, which is pipelined like a plain command.
//!
//! That suits the usual one: writes to one slot, no WATCH, and replies that hold no key names and no
//! values. The reply to a write cannot be shed, so large ones must come one at a time.

use bytes::Bytes;

use super::step::{Route, Step};
use crate::cluster::{Effect, Query};
use crate::command::{AcrossSlots, Call, Command, CommandTable, KeyPosition, Kind};
use crate::config::CrossSlot;
use crate::execute::{Context, atomic};
use crate::keyspace::Slot;
use crate::resp::{Reply, RequestBuf, split_frame};

pub struct Whole<'a> {
    pub slot: Slot,
    pub query: Query,
    pub calls: Vec<&'a Call>,
}

impl<'a> Whole<'a> {
    pub(super) fn of(context: &Context, steps: &'a [Step]) -> Option<Self> {
        let Route::Slot(slot, _) = steps.first()?.route else { return None };
        let calls = steps.iter().map(|step| match &step.route {
            Route::Slot(own, call) if *own == slot && is_plain(&step.original) => Some(call),
            _ => None,
        });
        let calls = calls.collect::<Option<Vec<_>>>()?;
        let query = Query::transaction(calls.iter().map(|call| Query::from(*call)));
        let needs_judging = context.snapshot.has_guards
            && steps.iter().any(|step| atomic::concerns(context, &step.original))
            || context.snapshot.rehearsal.is_some()
                && context.settings().keyspace.cross_slot == CrossSlot::Refuse
            || context.gateway.refuse_transaction(query.commands).is_some();
        // One that only reads may be sent again, which the pipeline would not know.
        (query.effect == Effect::Write && !needs_judging).then_some(Self { slot, query, calls })
    }
}

fn is_plain(call: &Call) -> bool {
    let command = call.command;
    command.kind == Kind::Keyed
        && !command.may_return_data(call.view())
        && !(command.needs_amending() || command.flags.names_in_reply || command.flags.hides_keys)
        && command.across_slots != AcrossSlots::FirstOf
}

fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (frame, rest) = split_frame(bytes)?;
        bytes = rest;
        Some(frame)
    })
}

/// The request as a call of EXEC, whose arguments are the request itself and then its keys.
pub fn as_call(commands: &CommandTable, exec: &'static Command, request: &Bytes) -> Call {
    let calls = frames(request).filter_map(|frame| {
        let request = RequestBuf::decode(request.slice_ref(frame))?;
        Some(Call::new(commands.find(request.view())?, request))
    });
    let calls = Vec::from_iter(calls);
    let keys = calls.iter().flat_map(|call| {
        call.key_positions.iter().map(move |key| (key, call.view().arg(key.index)))
    });
    let (mut args, mut key_positions) = (vec![exec.name.as_bytes(), &request[..]], Vec::new());
    for (key, name) in keys {
        key_positions.push(KeyPosition { index: args.len(), ..*key });
        args.push(name);
    }
    Call { command: exec, request: RequestBuf::new(&args), key_positions }
}

/// Sends a call that [`as_call`] has made.
pub async fn run(context: &Context, call: &Call) -> Reply {
    let bytes = call.request.raw().slice_ref(call.view().arg(1));
    let query = Query { commands: frames(&bytes).count() as u32, bytes, effect: Effect::Write };
    let slot = crate::execute::slot_for(context, call);
    context.gateway.run(slot, &query).await.unwrap_or_else(Reply::from)
}
