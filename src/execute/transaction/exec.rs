//! Runs a transaction's plan.

use futures_util::{StreamExt, stream};

use super::plan::{self, Part, Phase};
use super::results::Results;
use super::step::{Route, Step};
use super::watch::Watch;
use crate::cluster::Query;
use crate::command::Call;
use crate::config::CrossSlot;
use crate::execute::{Context, across, scripts};
use crate::keyspace::{parse_stored, slot_of};
use crate::resp::Reply;

/// The real transactions of one EXEC that are in flight at a time.
const CONCURRENT_PARTS: usize = 1024;

/// The client that a transaction runs for.
pub trait Host {
    fn context(&self) -> Context;

    /// Runs one of the client's own calls by itself, without blocking.
    fn answer(&self, call: Call) -> impl Future<Output = Reply>;

    /// Called with each prepared call that is sent as part of a real transaction.
    fn before_sending(&self, prepared: &Call);

    fn after_running(&self, prepared: &Call);
}

pub async fn run(host: &impl Host, steps: &[Step], watch: &mut Watch) -> Reply {
    let context = host.context();
    let calls = steps.iter().filter_map(Step::prepared);
    scripts::fetch_bodies(&context, calls.clone()).await;
    if let Err(denial) = scripts::approve_digests(&context, calls).await {
        return Reply::aborted(denial.text());
    }
    let phases = plan::phases(&context, steps, watch.slot());
    if let Err(refusal) = check_atomicity(&context, steps, &phases, watch) {
        return refusal;
    }
    if watch.slot().is_some() || context.settings().keyspace.cross_slot == CrossSlot::Refuse {
        context.rehearse("exec", |other| try_out(other, steps, &watch.renamed(&context, other)));
    }
    let mut results = Results::new(steps);
    for (number, phase) in phases.iter().enumerate() {
        let (context, mut was_watch_broken) = (host.context(), false);
        let calls = || steps[phase.steps.clone()].iter().filter_map(Step::prepared);
        calls().for_each(|call| host.before_sending(call));
        match &phase.parts[..] {
            [part] if number == 0 && watch.slot().is_some() => {
                match watch.exec(&context, part, calls()).await {
                    Ok(reply) if reply.is_null() => was_watch_broken = true,
                    result => results.record_part(part, result),
                }
            }
            parts => {
                for can_wake in [false, true] {
                    let wave = parts.iter().filter(|part| part.can_wake == can_wake);
                    run_parts(&context, wave, &mut results).await;
                }
            }
        }
        calls().for_each(|call| host.after_running(call));
        if was_watch_broken {
            return Reply::null_array(context.protocol());
        }
        run_tail(host, steps, &phase.tail, &mut results).await;
    }
    results.into_reply(&host.context())
}

/// Fails if the steps, which were made under another layout, could not run together under this one.
fn try_out(context: &Context, steps: &[Step], watch: &Watch) -> Result<(), Reply> {
    let again = |it: &Step| Step::new(&context.in_database(it.db), it.original.clone(), false);
    let steps = steps.iter().map(again).collect::<Result<Vec<_>, _>>()?;
    if steps.iter().any(|step| matches!(step.route, Route::Atomic)) {
        return Ok(());
    }
    check_atomicity(context, &steps, &plan::phases(context, &steps, watch.slot()), watch)
}

async fn run_parts(
    context: &Context,
    parts: impl Iterator<Item = &Part>,
    results: &mut Results<'_>,
) {
    if results.has_failure() {
        return;
    }
    let run = async |part: &Part| {
        let retry = scripts::retry(context, part.slot, part.needs_whole_slot).await?;
        context.gateway.run_with(retry, &Query::transaction(part.queries())).await
    };
    let parts: Vec<_> = parts.collect();
    if let [part] = parts[..] {
        return results.record_part(part, run(part).await);
    }
    let runs = stream::iter(parts).map(async |part| (part, run(part).await));
    let mut runs = runs.buffer_unordered(CONCURRENT_PARTS);
    while let Some((part, result)) = runs.next().await {
        results.record_part(part, result);
    }
}

async fn run_tail(host: &impl Host, steps: &[Step], tail: &[usize], results: &mut Results<'_>) {
    let is_message = |number: &usize| matches!(steps[*number].route, Route::Publish(..));
    for numbers in tail.chunk_by(|left, right| is_message(left) && is_message(right)) {
        if results.has_failure() {
            return;
        }
        let (number, step) = (numbers[0], &steps[numbers[0]]);
        match &step.route {
            Route::Publish(..) => {
                run_parts(&host.context(), plan::messages(steps, numbers).iter(), results).await;
            }
            Route::Fails(error) => results.record_step(number, error.clone()),
            _ => results.record_step(number, host.answer(step.original.clone()).await),
        }
    }
}

/// Refuses or counts a transaction that reaches its keys in more than one piece.
fn check_atomicity(
    context: &Context,
    steps: &[Step],
    phases: &[Phase],
    watch: &Watch,
) -> Result<(), Reply> {
    let barriers = || steps.iter().filter(|step| matches!(step.route, Route::Barrier { .. }));
    let on_keys = |step: &&Step| matches!(step.route, Route::Barrier { touches_keys: true });
    let parts = || phases.iter().flat_map(|phase| &phase.parts);
    if parts().count() + barriers().filter(on_keys).count() <= 1 && !watch.spans_slots {
        if !watch.keys.is_empty() {
            let queued = steps.iter().filter_map(Step::prepared).flat_map(Call::keys);
            let stored = watch.keys.iter().map(Vec::as_slice).chain(queued);
            across::note_together(context, stored.filter_map(|key| Some(parse_stored(key)?.1)));
        }
        return Ok(());
    }
    let settings = context.settings();
    let stored_keys = barriers()
        .flat_map(|step| step.original.keys().map(|key| context.names().stored(step.db, key)));
    let stored_keys: Vec<_> = stored_keys.collect();
    let mut keys: Vec<&[u8]> = watch.keys.iter().map(Vec::as_slice).collect();
    keys.extend(steps.iter().filter_map(Step::prepared).flat_map(Call::keys));
    keys.extend(stored_keys.iter().map(|key| &key[..]));
    if watch.slot().is_none() && settings.keyspace.cross_slot == CrossSlot::Emulate {
        across::note_emulation(context, "exec", &keys);
        return Ok(());
    }
    let spans_slots = keys.windows(2).any(|pair| slot_of(pair[0]) != slot_of(pair[1]));
    match barriers().next() {
        Some(barrier) if !spans_slots => Err(Reply::aborted(format!(
            "ERR slotmux: '{}' cannot be atomic with commands on keys, which WATCH and \
             keyspace.cross_slot: refuse ask for; send it by itself",
            barrier.original.command.name
        ))),
        _ => Err(across::refuse(context, "exec", &keys)),
    }
}
