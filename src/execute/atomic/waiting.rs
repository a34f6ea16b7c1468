//! Blocking commands on atomic keys. A node would pop under a lock, so the proxy does the waiting,
//! and runs the form that does not block whenever a key may have something.

use std::cell::Cell;

use super::commit::nodes::Nodes;
use super::commit::protocol::together;
use super::commit::record::{Op, absent_key, record_key};
use super::single;
use crate::cluster::{Query, Waited};
use crate::command::{AcrossSlots, Call, Take, stream_options};
use crate::execute::across::{Availability, Collection, Read, Waiter, Want, resolve_last_ids};
use crate::execute::blocking::Timeout;
use crate::execute::context::Context;
use crate::execute::{self, Cause, Interrupt};
use crate::keyspace::{quoted, slot_of};
use crate::resp::{Reply, RequestBuf};

/// Takes a client's call that blocks.
pub async fn run(context: &Context, call: &Call, interrupt: &Interrupt) -> Result<Reply, Reply> {
    let timeout = match Timeout::start(call) {
        Ok(Some(timeout)) => timeout,
        Err(error) => return Err(rejection(context, call).await.unwrap_or(error)),
        Ok(None) => {
            let why = "a module's command cannot wait for keys that keyspace.atomic covers";
            return Err(execute::unsupported(call.command, why));
        }
    };
    let stored = execute::prepare(context, call.clone())?;
    let stored = timeout.unless_held(context, resolve_last_ids(context, &stored)).await?;
    let call = &with_own_keys(call, &stored);
    let wants = wants(context, &stored);
    let count = wants.len();
    let number = context.services().across.next_waiter();
    let mut waiter = Waiter::new(context, wants, Some((timeout, interrupt)), number);
    if !stored.spans_slots() {
        waiter = waiter.in_one_slot();
    }
    let is_first = Cell::new(true);
    let reads_several = stored.command.flags.read_only && stored.spans_slots();
    let plain_read = reads_several.then(|| Read::parse(context, &stored));
    let attempt = async || {
        let states = waiter.look_at_keys(count).await?;
        let is_first = is_first.replace(false);
        // An idle queue should cost no locks. Only the command itself checks its options, though.
        let seems_empty = match &plain_read {
            Some(read) => matches!(read.attempt(&waiter).await, Ok(None)),
            None if is_first && !matches!(call.command.takes, Some(Take::Pop(_))) => false,
            None => states.iter().all(|state| matches!(state, Availability::Nothing)),
        };
        if seems_empty && !waiter.patiently(is_any_locked(context, &stored)).await? {
            return Ok(None);
        }
        let Some(call) = on_available_keys(call, &states, is_first) else { return Ok(None) };
        let reply = single::run(context, &call).await?;
        let outwaits_type = !is_first && outwaits_type(&call);
        Ok(Some(reply).filter(|it| !(it.is_null() || outwaits_type && it.is_error_of("WRONGTYPE"))))
    };
    let reply =
        waiter.serve(attempt).await?.unwrap_or_else(|| Reply::null_array(context.protocol()));
    if interrupt.cause() == Some(Cause::ClientLeft) {
        put_back(context, call, &reply).await;
    }
    Ok(reply)
}

/// A transaction that has committed may be about to fill a key that looks empty.
async fn is_any_locked(context: &Context, call: &Call) -> bool {
    let gateway = context.plain_gateway();
    let looks = call.keys().map(slot_of).map(async |slot| {
        let holder = Query::read(&[&b"HGET"[..], &record_key(slot), b"holder"]);
        !gateway.run(slot, &holder).await.is_ok_and(|holder| holder.is_null())
    });
    together(looks).await.contains(&true)
}

/// Only a server knows which error a bad timeout leads to. It is asked about keys that never exist.
async fn rejection(context: &Context, call: &Call) -> Option<Reply> {
    let slot = context.cluster().any_slot();
    let (absent, mut args) = (absent_key(slot), Vec::from_iter(call.view().args()));
    call.key_positions.iter().for_each(|key| args[key.index] = &absent);
    let exec = context.own_gateway().run(slot, &Query::transaction([Query::read(&args)])).await;
    exec.ok()?.elements().next().filter(|it| it.is_error() && !it.is_error_of("NOGROUP"))
}

/// The stored call, whose ids are resolved, with the client's own names.
fn with_own_keys(call: &Call, stored: &Call) -> Call {
    let mut args = Vec::from_iter(stored.view().args());
    call.key_positions.iter().for_each(|key| args[key.index] = call.view().arg(key.index));
    Call { request: RequestBuf::new(&args), ..call.clone() }
}

/// Only a move has a second key that can be what is wrong, and a group is gone with its key.
fn outwaits_type(call: &Call) -> bool {
    call.command.across_slots == AcrossSlots::FirstOf || call.command.flags.read_only
}

fn wants(context: &Context, call: &Call) -> Vec<Want> {
    let (kind, count) = match call.command.takes {
        None if stream_options(call.view()).keys.is_empty() => return Vec::new(),
        None => return Read::parse(context, call).wants(),
        Some(Take::Pop(end) | Take::MultiPop([end, _])) if !end.is_of_list() => {
            (Collection::SortedSet, usize::MAX)
        }
        Some(Take::Element(_)) => (Collection::List, 1),
        Some(_) => (Collection::List, usize::MAX),
    };
    call.keys().take(count).map(|key| Want { key: key.into(), kind, detail: vec![] }).collect()
}

/// The call without the keys that are owed to earlier waiters, or whose wrong type it outwaits.
fn on_available_keys(call: &Call, states: &[Availability], is_first: bool) -> Option<Call> {
    let is_open = |state: &&Availability| match state {
        Availability::Nothing | Availability::Something => true,
        Availability::WrongType(_) => is_first || !outwaits_type(call),
        Availability::Owed | Availability::Pending => false,
    };
    if states.iter().all(|state| is_open(&state)) {
        return Some(call.clone());
    }
    if call.command.across_slots == AcrossSlots::Streams {
        let (request, keys) = (call.view(), stream_options(call.view()).keys);
        let open = keys.clone().zip(states).filter(|(_, state)| is_open(state)).map(|(at, _)| at);
        let places = (0..keys.start).chain(open.clone()).chain(open.map(|at| at + keys.len()));
        let args = Vec::from_iter(places.map(|at| request.arg(at)));
        return (args.len() > keys.start).then(|| Call::new(call.command, RequestBuf::new(&args)));
    } else if call.command.across_slots != AcrossSlots::FirstOf {
        return None;
    }
    let keys = call.keys().zip(states).take_while(|(_, it)| !matches!(it, Availability::Pending));
    let keys = Vec::from_iter(keys.filter(|(_, state)| is_open(state)).map(|(key, _)| key));
    let (first, count) = (call.key_positions.first()?.index, keys.len().to_string());
    let mut args = Vec::from_iter(call.view().args());
    args.splice(first..first + states.len(), keys.iter().copied());
    if matches!(call.command.takes, Some(Take::MultiPop(_))) {
        args[first - 1] = count.as_bytes();
    }
    (!keys.is_empty()).then(|| Call::new(call.command, RequestBuf::new(&args)))
}

/// Undoes a pop whose client has left. What a move or a group has taken is safe where it is.
async fn put_back(context: &Context, call: &Call, reply: &Reply) {
    fn strings_of(reply: &Reply) -> Vec<Vec<u8>> {
        match reply.as_bytes() {
            Some(string) => vec![string.into()],
            None => reply.elements().flat_map(|element| strings_of(&element)).collect(),
        }
    }
    let taken = strings_of(reply);
    let (Some(end), [key, taken @ ..]) =
        (call.popped_end().filter(|_| !reply.is_error()), &taken[..])
    else {
        return;
    };
    Waited::reset();
    let stored = context.names().stored(context.db, key);
    // The last element popped goes back first, and a score goes before its member.
    let undo = |values: &[Vec<u8>]| {
        let condition = (!end.is_of_list()).then_some(&b"NX"[..]);
        let start = [end.push().as_bytes(), &stored].into_iter().chain(condition);
        Op::write(&Vec::from_iter(start.chain(values.iter().rev().map(Vec::as_slice))))
    };
    let ops = Vec::from_iter(taken.rchunks(1024).map(undo));
    let result = Nodes::new(context).insert(slot_of(&stored), ops).await;
    if let Err(error) = result {
        let what = format!("what {} took from {}", call.command.name, quoted(key));
        tracing::error!("{what} for a client that had left was not put back: {}", error.text());
    }
}
