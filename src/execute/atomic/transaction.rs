//! Runs steps as one transaction: locks their slots, decides what they write, and commits that.

use bytes::Bytes;

use super::commit::lua::unwrapped;
use super::commit::nodes::Nodes;
use super::commit::protocol::{Answers, Locks};
use super::commit::record::{Op, Parts};
use super::copies::{Body, Copies};
use super::plan::{Outcome, Plan, Setback};
use super::scope;
use super::shortcuts::Shortcut;
use super::step::{Step, Work};
use super::watch::Watch;
use crate::command::{AcrossSlots, Command, KeyAccess, Kind};
use crate::execute::across;
use crate::execute::context::Context;
use crate::keyspace::readable;
use crate::resp::Reply;

const NO_ROOM: Reply =
    Reply::fixed(b"-OOM command not allowed when used memory > 'maxmemory'.\r\n");
/// A script that runs or copies more is worth a line in the log.
const MANY_RERUNS: u32 = 2;
const MANY_BYTES: usize = 256 << 10;

pub enum Ending {
    /// One for each step.
    Replies(Vec<Reply>),
    /// A watched key may have changed, so nothing ran.
    WatchBroken,
    /// The only step is a script about keys that are not atomic. It has not run.
    Foreign,
}

/// Whether all steps run where their keys are, and that is one slot.
pub fn is_in_one_slot(steps: &[Step]) -> bool {
    let mut slots = steps.iter().flat_map(Step::slots);
    let first = slots.next();
    !steps.iter().any(Step::needs_copies) && slots.all(|slot| Some(slot) == first)
}

/// `command` is the only step's, if the client sent that without MULTI. An error means that nothing
/// has changed, unless its fault says otherwise.
pub async fn run(
    context: &Context,
    command: Option<&Command>,
    steps: &[Step],
    watch: &mut Watch,
) -> Result<Ending, Reply> {
    let nodes = Nodes::new(context);
    if watch.is_empty() && is_in_one_slot(steps) {
        let (mut plan, mut answers) = (Plan::default(), Answers::new());
        steps.iter().for_each(|step| plan.add_step(step));
        nodes.check_size(&plan.parts, false)?;
        for (slot, ops) in &plan.parts {
            answers.insert(*slot, nodes.visit(*slot, ops).await?);
        }
        return plan.conclude(context, steps, &answers).await.map(Ending::Replies);
    }
    nodes.state().transactions.with_label_values(&[command.map_or("exec", |it| &it.name)]).inc();
    let mut copies = Copies::new(&nodes);
    loop {
        let mut locks = Locks::new(&nodes);
        let may_be_foreign = command.is_some_and(|it| matches!(it.kind, Kind::Script(_)));
        let setback = match decide(steps, watch, &mut copies, &mut locks, may_be_foreign).await {
            Ok(None) => {
                locks.release().await;
                return Ok(Ending::WatchBroken);
            }
            Ok(Some(mut plan)) => {
                let parts = std::mem::take(&mut plan.parts);
                let announce = plan.has_messages_of_scripts().then(|| plan.publish(context));
                if let Some(answers) = locks.commit_and(&parts, announce).await? {
                    note_cost(&nodes, steps, &copies);
                    return plan.conclude(context, steps, &answers).await.map(Ending::Replies);
                }
                Setback::Overtaken
            }
            Err(setback) => {
                locks.release().await;
                setback
            }
        };
        match setback {
            Setback::Overtaken => nodes.state().reruns.with_label_values(&["locks"]).inc(),
            Setback::Foreign => return Ok(Ending::Foreign),
            Setback::Failed(error) => return Err(error),
        }
        nodes.check_time()?;
    }
}

/// `None` if the watch is broken.
async fn decide(
    steps: &[Step],
    watch: &mut Watch,
    copies: &mut Copies<'_>,
    locks: &mut Locks<'_, Nodes<'_>>,
    may_be_foreign: bool,
) -> Result<Option<Plan>, Setback> {
    let slots = steps.iter().flat_map(Step::slots).chain(watch.slots());
    let mut wanted = Parts::from_iter(slots.map(|slot| (slot, Vec::new())));
    // Whatever comes before the last step that needs copies may change what that one reads.
    let last = steps.iter().rposition(Step::needs_copies);
    let shortcut = last.filter(|last| is_independent(&steps[..*last], &steps[*last]));
    let shortcut = shortcut.and_then(|last| Shortcut::begin(&steps[last], &mut wanted));
    let (copied, direct) =
        steps.split_at(last.filter(|_| shortcut.is_none()).map_or(0, |it| it + 1));
    copied.iter().try_for_each(|step| check_keys(step, false))?;
    direct.iter().filter(|it| it.needs_copies()).try_for_each(|step| check_keys(step, true))?;

    let has_keys = |step: &&Step| !matches!(step.work, Work::Fails(_) | Work::Message);
    let keys =
        copied.iter().filter(has_keys).flat_map(|step| scope::keys_of(&step.context, &step.call));
    let fetch = copies.begin(keys.map(|(db, key)| (db, Bytes::copy_from_slice(key))), &mut wanted);
    // The locks are confirmed beside the first run, or while the watch is asked. That costs the nodes
    // a request for each slot, and saves a round trip.
    let is_long = |step: &Step| matches!(&step.work, Work::Script(it) if it.may_take_long());
    let answers = match watch.is_empty() && !copied.iter().any(is_long) {
        true => locks.acquire(&wanted).await?,
        false => locks.acquire_at_once(&wanted).await?,
    };
    let answers = answers.ok_or(Setback::Overtaken)?;
    copies.accept(fetch, answers.clone()).await?;

    let mut plan = Plan::default();
    run_on_copies(copied, copies, locks, &mut plan, may_be_foreign).await?;
    for step in direct {
        match shortcut.as_ref().filter(|_| step.needs_copies()) {
            Some(shortcut) => shortcut.decide(&answers, &mut plan)?,
            None => plan.add_step(step),
        }
    }
    let grows =
        |step: &Step| !matches!(step.work, Work::Script(_)) && step.stored.command.flags.grows;
    let is_refused =
        |(slot, ops): (&_, &Vec<Op>)| locks.is_full(*slot) && ops.iter().any(Op::writes);
    if (plan.needs_room || steps.iter().any(grows)) && plan.parts.iter().any(is_refused) {
        return Err(NO_ROOM.into());
    }
    locks.slots().check_size(&plan.parts, plan.has_messages_of_scripts())?;
    let context = locks.slots().context;
    let holds = async { watch.is_empty() || watch.holds(context).await };
    let (holds, is_confirmed) = tokio::join!(holds, locks.confirm());
    match is_confirmed? {
        true => Ok(holds.then_some(plan)),
        false => Err(Setback::Overtaken),
    }
}

/// Whether a step would do the same without the earlier ones.
fn is_independent(earlier: &[Step], step: &Step) -> bool {
    let shares_key =
        |other: &Step| other.stored.keys().any(|key| step.stored.keys().any(|it| it == key));
    !earlier.iter().any(|other| other.needs_copies() || shares_key(other))
}

/// A key that is not atomic can change after it was read. So it may only be read, or be replaced
/// whatever it holds.
fn check_keys(step: &Step, has_shortcut: bool) -> Result<(), Reply> {
    let (context, command) = (&step.context, step.call.command);
    if matches!(step.work, Work::Fails(_) | Work::Message | Work::Script(_)) {
        return Ok(());
    }
    let may_replace = matches!(step.work, Work::Across)
        && command.takes.is_none()
        && command.kind == Kind::Keyed
        && !command.flags.pairs;
    // Without copies, these look at the key once more as they take from it.
    let decides_when_run =
        has_shortcut && matches!(command.across_slots, AcrossSlots::FirstOf | AcrossSlots::Streams);
    let accesses = step.call.key_positions.iter().map(|key| key.access).chain([KeyAccess::Update]);
    for ((db, key), access) in scope::keys_of(context, &step.call).into_iter().zip(accesses) {
        let is_harmless = command.flags.read_only
            || decides_when_run
            || access == KeyAccess::Read
            || access == KeyAccess::Overwrite && may_replace;
        if !is_harmless && !scope::is_agreed(context, db, key) {
            return Err(scope::refuse_mixture(
                context,
                &format!("'{}'", step.command.name),
                &readable(key),
            ));
        }
    }
    Ok(())
}

/// Each script has a run of its own, and the commands between them share one.
async fn run_on_copies(
    steps: &[Step],
    copies: &mut Copies<'_>,
    locks: &mut Locks<'_, Nodes<'_>>,
    plan: &mut Plan,
    may_be_foreign: bool,
) -> Result<(), Setback> {
    let is_command =
        |step: &Step| matches!(step.work, Work::Direct(..) | Work::FanOut(_) | Work::Across);
    let go_together = |left: &Step, right: &Step| {
        is_command(left) && is_command(right) && left.context.db == right.context.db
    };
    for group in steps.chunk_by(go_together) {
        let (first, has_more) = (&group[0], plan.outcomes.len() + group.len() < steps.len());
        let context = &first.context;
        match &first.work {
            Work::Fails(_) | Work::Message => plan.add_step(first),
            Work::Script(source) => {
                let body = Body::Script(source, first.lists(source));
                let rejection = match source.is_strange {
                    true => source.rejection(context).await,
                    false => None,
                };
                let options =
                    [has_more, may_be_foreign && scope::may_be_foreign(context, &first.call)];
                let reply = match rejection {
                    Some(error) => error,
                    None => match copies.run(context, &body, locks, plan, options).await {
                        Err(Setback::Failed(error)) if error.is_error_of("ERR Error compiling") => {
                            error
                        }
                        result => result?,
                    },
                };
                plan.outcomes.push(Outcome::Known(reply));
            }
            _ => {
                if let Some(long) =
                    group.iter().find(|it| it.call.view().arg_count() > Op::MOST_ARGUMENTS)
                {
                    return Err(Setback::Failed(Reply::refusal(format!(
                        "'{}' has over {} arguments, which is too many to run on copies of atomic \
                         keys; send it in pieces",
                        long.command.name,
                        Op::MOST_ARGUMENTS
                    ))));
                }
                let body = Body::Commands(group.iter().map(|step| &step.call).collect());
                let replies = copies.run(context, &body, locks, plan, [has_more, false]).await?;
                let mut replies = replies.into_result()?.elements();
                for _ in group {
                    let reply = replies
                        .next()
                        .ok_or_else(|| Reply::refusal("a node's reply was too short"))?;
                    plan.outcomes.push(Outcome::Known(unwrapped(&reply, context.protocol())));
                }
            }
        }
    }
    Ok(())
}

/// Counts, and now and then logs, a script that a group would make much faster.
fn note_cost(nodes: &Nodes<'_>, steps: &[Step], copies: &Copies<'_>) {
    let Some(script) = steps.iter().find(|step| matches!(step.work, Work::Script(_))) else {
        return;
    };
    if copies.reruns < MANY_RERUNS && copies.bytes < MANY_BYTES {
        return;
    }
    nodes.state().slow_scripts.inc();
    if nodes.state().log_limit.admits(&script.command.name) {
        let keys = copies.used_keys();
        let remedy =
            across::remedy(&script.context, &Vec::from_iter(keys.iter().map(Vec::as_slice)));
        let line = format!(
            "a script on {} atomic keys ran {} times and copied {} bytes; to make it much faster, {remedy}",
            keys.len(),
            copies.reruns + 1,
            copies.bytes
        );
        tracing::info!("{line}");
        *nodes.state().slow_script.lock() = Some(line);
    }
}
