//! EXEC of a transaction on atomic keys.

use super::exec::{self, Host};
use super::step::{Route, Step};
use super::watch::Watch;
use crate::command::{Call, Kind, Scripting, Wide};
use crate::execute::{Context, atomic, names};
use crate::keyspace::{readable, slot_of};
use crate::resp::{Fault, Reply};

/// Runs any transaction.
pub async fn run(host: &impl Host, steps: &[Step], watch: &mut Watch) -> Reply {
    let context = &host.context();
    let at = |step: &Step| context.in_database(step.db);
    let concerned =
        Vec::from_iter(steps.iter().filter(|it| atomic::concerns(&at(it), &it.original)));
    let was_in_force = steps.iter().any(|step| matches!(step.route, Route::Atomic));
    if concerned.is_empty() && !was_in_force && watch.atomic.is_empty() {
        return exec::run(host, steps, watch).await;
    }
    let is_in_force = concerned.iter().all(|step| atomic::is_in_force(&at(step), &step.original));
    let mut watched = watch.keys.iter().filter_map(|key| context.names().original(key));
    let unagreed = watched.find(|(db, key)| !atomic::is_agreed(context, *db, key));
    let result = match unagreed {
        Some((db, key)) if is_in_force && !atomic::is_guarded(context, db, key) => {
            Err(atomic::refuse_mixture(context, "the watched transaction", &readable(key)))
        }
        // The setting has changed since WATCH.
        Some(_) if is_in_force || !watch.atomic.is_empty() => Ok(None),
        None if is_in_force && watch.atomic.is_empty() && !watch.keys.is_empty() => Ok(None),
        None if !is_in_force && !watch.atomic.is_empty() => Ok(None),
        _ if is_in_force => Box::pin(run_atomically(host, steps, watch)).await,
        _ if was_in_force => Err(Reply::refusal(
            "keyspace.atomic has changed since MULTI; send the transaction again",
        )),
        _ => {
            let keys = steps
                .iter()
                .flat_map(|it| it.original.keys().map(|key| context.names().stored(it.db, key)));
            let slots = Vec::from_iter(keys.map(|key| slot_of(&key)).chain(watch.slot()));
            let work = Box::pin(exec::run(host, steps, watch));
            let reply = atomic::under_locks(context, slots.into_iter(), work).await;
            return atomic::with_reason(context, reply.unwrap_or_else(|error| error));
        }
    };
    match result {
        Ok(Some(replies)) => Reply::array(&replies),
        Ok(None) => Reply::null_array(context.protocol()),
        Err(error) if error.is_error_of("EXECABORT") => error,
        Err(error) if error.fault().is_some_and(|it| it != Fault::Refused) => error,
        Err(error) => Reply::aborted(error.text()).with_fault(error.fault()),
    }
}

/// When a step runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// Before the transaction, as later steps may need its script.
    Early,
    Within,
    /// After the steps before it, and so between two transactions.
    Between,
    /// After the transaction, as neither affects the other.
    Late,
}

fn timing_of(call: &Call, is_among_writes: bool) -> Timing {
    match call.command.kind {
        Kind::Wide(Wide::Scripting(Scripting::LoadScript | Scripting::LoadLibrary)) => {
            Timing::Early
        }
        Kind::Wide(Wide::Keys | Wide::DbSize | Wide::RandomKey) if is_among_writes => {
            Timing::Within
        }
        Kind::Wide(wide) if wide.touches_keys() => Timing::Between,
        Kind::Wide(_) | Kind::Local(_) | Kind::AnyMaster => Timing::Late,
        _ => Timing::Within,
    }
}

/// `None` if the watch is broken.
async fn run_atomically(
    host: &impl Host,
    steps: &[Step],
    watch: &mut Watch,
) -> Result<Option<Vec<Reply>>, Reply> {
    let writes = |step: &Step| {
        !step.original.command.flags.read_only && timing_of(&step.original, false) == Timing::Within
    };
    // A watch holds only for the first transaction.
    let first = if watch.atomic.is_empty() { steps.iter().position(writes) } else { Some(0) };
    let writing =
        first.zip(steps.iter().rposition(writes)).map_or(0..0, |(first, last)| first..last);
    let timing = |number: usize| timing_of(&steps[number].original, writing.contains(&number));
    if let Some(number) = writing.clone().find(|number| timing(*number) == Timing::Between) {
        return Err(Reply::refusal(format!(
            "'{}' cannot be atomic with the writes around it, which keyspace.atomic asks for; send \
             it by itself",
            steps[number].original.command.name
        )));
    }
    let mut replies = vec![Reply::OK; steps.len()];
    let numbers = Vec::from_iter(0..steps.len());
    let mut phases = Vec::from_iter(numbers.split_inclusive(|it| timing(*it) == Timing::Between));
    phases.resize(phases.len().max(1), &[]);
    for (index, phase) in phases.into_iter().enumerate() {
        let those = |wanted: &'static [Timing]| {
            phase.iter().copied().filter(move |it| wanted.contains(&timing(*it)))
        };
        for number in those(&[Timing::Early]) {
            replies[number] = host.answer(steps[number].original.clone()).await;
        }
        let calls =
            Vec::from_iter(those(&[Timing::Within]).map(|it| (steps[it].db, &steps[it].original)));
        let results = match run_phase(host, &calls, &mut std::mem::take(&mut watch.atomic)).await {
            Ok(Some(results)) => results,
            Err(error) if index > 0 => vec![error; calls.len()],
            other => return other,
        };
        those(&[Timing::Within]).zip(results).for_each(|(number, reply)| replies[number] = reply);
        for number in those(&[Timing::Late, Timing::Between]) {
            replies[number] = host.answer(steps[number].original.clone()).await;
        }
    }
    Ok(Some(replies))
}

async fn run_phase(
    host: &impl Host,
    calls: &[(u32, &Call)],
    watch: &mut atomic::Watch,
) -> Result<Option<Vec<Reply>>, Reply> {
    let context: &Context = &host.context();
    let stored =
        calls.iter().map(|(db, call)| names::with_stored_keys(&context.in_database(*db), call));
    let stored = Vec::from_iter(stored);
    stored.iter().for_each(|call| host.before_sending(call));
    let result = atomic::exec(context, calls, watch).await;
    watch.end();
    stored.iter().for_each(|call| host.after_running(call));
    result
}
