//! Runs a command in one slot, its home, over copies of the operands that live in others.
//!
//! The copies are made, used and deleted within one transaction, so that no one else sees them
//! and no crash leaves them behind.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::coop::consume_budget;
use tokio::time::Instant;

use super::destination::{Commit, DESTINATION_CHANGED, DestinationWatch, TimeLimit};
use super::dump::{Dump, Limit, Size, size_of_key};
use super::large_query::LargeQuery;
use super::memory::{MemoryError, MemoryPermit, Need, small_size, wait_until_settled};
use super::scratch::{concurrently, scratch_key};
use crate::cluster::{Query, after_loss};
use crate::command::{Call, KeyAccess, Kind};
use crate::execute::fan_out::aside_if_large;
use crate::execute::{Context, rights};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{ABORTED, Reply};

/// How many masters a read tries as its home, if the first ones are too full.
const HOMES: usize = 3;
/// The large dumps of one command that are in flight at a time, where the nodes have room.
const CONCURRENT_DUMPS: usize = 4;

/// A key that the command reads, and that exists.
#[derive(Clone, Copy)]
struct Operand {
    /// Its place among the arguments.
    index: usize,
    slot: Slot,
    size: Size,
}

struct Gather<'a> {
    context: &'a Context,
    call: Arc<Call>,
    /// Those outside the destination's slot, each once.
    operands: Vec<Operand>,
    /// The sum of their sizes for each slot that the command reads.
    slots: BTreeMap<Slot, Size>,
    destination: Option<usize>,
    round_trip: Duration,
}

pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let gather = Gather::measure(context, call).await?;
    let homes = match gather.destination {
        Some(index) => vec![slot_of(call.view().arg(index))],
        None => gather.homes(),
    };
    let mut refusal = None;
    for home in homes {
        match gather.run_in(home).await {
            Err(MemoryError::Full(error)) => refusal = refusal.or(Some(error)),
            Err(MemoryError::Other(error)) => return Err(refusal.unwrap_or(error)),
            Ok(reply) => return Ok(reply),
        }
    }
    Err(refusal.unwrap_or_else(|| call.command.arity_error()))
}

/// The destination, and the keys to measure with their slots. Of several destinations of
/// GEORADIUS, the server heeds the last.
fn sort_keys(call: &Call) -> (Option<usize>, Vec<(usize, Slot)>) {
    let (request, keys) = (call.view(), call.key_positions.iter());
    let written = keys.clone().filter(|key| key.access != KeyAccess::Read).map(|key| key.index);
    let destination = written.max().filter(|_| !call.command.flags.read_only);
    let home = destination.map(|index| slot_of(request.arg(index)));
    let read = keys.filter(|key| key.access != KeyAccess::Overwrite);
    let read = read.map(|key| (key.index, slot_of(request.arg(key.index))));
    let mut read: Vec<_> = read.filter(|(_, slot)| Some(*slot) != home).collect();
    read.sort_unstable_by_key(|(index, _)| request.arg(*index));
    read.dedup_by_key(|(index, _)| request.arg(*index));
    (destination, read)
}

impl<'a> Gather<'a> {
    async fn measure(context: &'a Context, call: &Call) -> Result<Self, Reply> {
        let call = Arc::new(call.clone());
        let (began, shared) = (Instant::now(), call.clone());
        let (destination, keys) = aside_if_large(&call, move || sort_keys(&shared)).await;
        let (mut operands, mut slots) = (Vec::new(), BTreeMap::<_, Size>::new());
        {
            let mut sizes = pin!(concurrently(keys.into_iter().map(async |(index, slot)| {
                Ok::<_, Reply>((index, slot, size_of_key(context, call.view().arg(index)).await?))
            })));
            while let Some((index, slot, size)) = sizes.try_next().await? {
                *slots.entry(slot).or_default() += size.unwrap_or_default();
                operands.extend(size.map(|size| Operand { index, slot, size }));
                consume_budget().await;
            }
        }
        Ok(Self { context, call, operands, slots, destination, round_trip: began.elapsed() })
    }

    fn size_outside(&self, home: Option<Slot>) -> Size {
        let mut sum = Size::default();
        self.slots.iter().filter(|(slot, _)| Some(**slot) != home).for_each(|(_, it)| sum += *it);
        sum
    }

    /// A read goes to where most of its data is, unless that slot is migrating and would hold it
    /// up. The next best slots are each on another master.
    fn homes(&self) -> Vec<Slot> {
        let (cluster, total) = (self.context.cluster(), self.size_outside(None).bytes);
        let limit = self.context.settings().keyspace.gather_limit;
        let merit = |(slot, size): &(&Slot, &Size)| {
            (total - size.bytes <= limit && !cluster.is_migrating(**slot), size.bytes, **slot)
        };
        let master_of = |slot| cluster.owner(slot).map(|node| node.index);
        let (mut homes, mut masters) = (Vec::new(), Vec::new());
        for _ in 0..if total > small_size(self.context) { HOMES } else { 1 } {
            let others =
                self.slots.iter().filter(|(slot, _)| !masters.contains(&master_of(**slot)));
            let Some((&slot, _)) = others.max_by_key(merit) else { break };
            homes.push(slot);
            masters.push(master_of(slot));
        }
        homes
    }

    async fn run_in(&self, home: Slot) -> Result<Reply, MemoryError> {
        let (context, call, size) = (self.context, &self.call, self.size_outside(Some(home)));
        Limit::on_copies(context).check(call.keys(), size.bytes)?;
        let small = small_size(context);
        let is_large = size.memory > small;
        if is_large {
            wait_until_settled(context, home).await?;
        }
        // The reply to a read may hold all of its operands.
        let has_long_reply = is_large && self.destination.is_none();
        let reply_size = if has_long_reply { self.size_outside(None).bytes } else { 0 };
        let dumps = self.operands_outside(home).filter(|operand| operand.size.bytes > small);
        let dumps = dumps.map(|Operand { slot, size, .. }| Need {
            slot,
            expected: size.bytes,
            least: size.bytes,
            is_source: true,
        });
        // A value is in the connection's buffer, in the transaction, and then in its copy.
        let expected = size.memory + 2 * size.bytes;
        let load = Need { slot: home, expected, least: size.memory, is_source: false };
        let held = 2 * size.bytes + reply_size;
        let mut permit =
            MemoryPermit::take(context, size.memory, held, dumps.chain([load])).await?;

        let time_limit = TimeLimit::start(self.round_trip, size.bytes);
        let destination = self.destination.map(|index| call.view().arg(index));
        let watch = async { DestinationWatch::set(context, &context.gateway, destination?).await };
        let (watch, values) = join(watch, self.fetch(home, permit.is_tight)).await;
        let (values, bytes) = values?;
        permit.resize(2 * bytes + reply_size);
        permit.check_home(size.memory.max(bytes) + bytes)?;

        let shared = call.clone();
        let (steps, preparations) = aside_if_large(call, move || plan(&shared, home, values)).await;
        Limit::on_requests(context).check(call.keys(), steps.size())?;
        let large = (is_large || steps.size() > small).then_some(expected.max(bytes));
        let replies = match watch {
            Some(watch) => commit(context, watch, &steps, time_limit).await?,
            None => None,
        };
        let mut replies = match replies {
            Some(replies) => replies.elements(),
            None => run_unwatched(context, home, steps, large).await?.elements(),
        };
        for reply in replies.by_ref().take(preparations) {
            if reply.is_error() {
                return Err(MemoryError::Other(Reply::refusal(format!(
                    "the command did not run: one node could not load an operand that \
                     another had dumped, as happens while their versions differ: {}",
                    reply.text()
                ))));
            }
            consume_budget().await;
        }
        let too_short = || Reply::unfinished("a node's reply to EXEC was too short");
        Ok(replies.next().ok_or_else(too_short)?)
    }

    fn operands_outside(&self, home: Slot) -> impl Iterator<Item = Operand> {
        self.operands.iter().copied().filter(move |operand| operand.slot != home)
    }

    /// The operands' values by their places among the arguments, and the sum of their lengths.
    async fn fetch(
        &self,
        home: Slot,
        is_tight: bool,
    ) -> Result<(Vec<(usize, Dump)>, usize), Reply> {
        let (context, call, small) = (self.context, &self.call, small_size(self.context));
        let dump = async |Operand { index, size, .. }| {
            let (key, large) = (call.view().arg(index), Some(size.bytes).filter(|it| *it > small));
            let value = Dump::fetch(&context.gateway, key, large, takes_whole_key(call)).await?;
            Ok::<_, Reply>(value.map(|value| (index, value)))
        };
        let (large, small): (Vec<_>, Vec<_>) =
            self.operands_outside(home).partition(|operand| operand.size.bytes > small);
        let large = stream::iter(large).map(&dump);
        let large = large.buffered(if is_tight { 1 } else { CONCURRENT_DUMPS });
        let mut dumps = pin!(stream::select(large, concurrently(small.into_iter().map(&dump))));
        let (mut values, mut bytes) = (Vec::new(), 0);
        while let Some(dump) = dumps.try_next().await? {
            // The sizes were estimates, and the keys may have grown since.
            bytes += dump.as_ref().map_or(0, |(_, value)| value.payload.len());
            Limit::on_copies(context).check(call.keys(), bytes)?;
            values.extend(dump);
            consume_budget().await;
        }
        context.services().across.copied_bytes.inc_by(bytes as u64);
        Ok((values, bytes))
    }
}

/// COPY takes a value of any type, and its expiry too.
fn takes_whole_key(call: &Call) -> bool {
    call.command.kind == Kind::BetweenDatabases
}

/// The steps that run in the home slot, and how many of them come before the command itself.
fn plan(call: &Call, home: Slot, values: Vec<(usize, Dump)>) -> (LargeQuery, usize) {
    let (mut args, mut names): (Vec<_>, _) = (call.view().args().collect(), HashMap::new());
    for key in call.keys().filter(|key| slot_of(key) != home) {
        let number = names.len();
        names.entry(key).or_insert_with(|| scratch_key(home, &format!("operand:{number}")));
    }
    for key in &call.key_positions {
        args[key.index] = names.get(args[key.index]).map_or(args[key.index], Vec::as_slice);
    }
    // A transaction goes on after a failed RESTORE, and the command would take the operand for
    // empty. So each name first holds a hash, on which the command fails. COPY would accept the
    // hash, but does nothing without its source.
    let needs_decoys = !call.command.flags.read_only && !takes_whole_key(call);
    let (mut steps, mut unlink) = (LargeQuery::new(Query::from(call).effect), vec![&b"UNLINK"[..]]);
    for (index, Dump { payload, expiry }) in values {
        let name = args[index];
        if needs_decoys {
            steps.push(&[b"HSET", name, b"", b""]);
        }
        steps.push_with(&[b"RESTORE", name, expiry.as_bytes()], &payload, &[b"REPLACE", b"ABSTTL"]);
        unlink.push(name);
    }
    let preparations = steps.commands as usize;
    steps.push(&args);
    if preparations > 0 {
        steps.push(&unlink);
    }
    (steps, preparations)
}

/// The replies of the steps, as EXEC gives them. `None` if they may run without the watch instead.
async fn commit(
    context: &Context,
    watch: DestinationWatch,
    steps: &LargeQuery,
    time_limit: TimeLimit,
) -> Result<Option<Reply>, Reply> {
    match watch.commit(steps).await {
        Commit::Ran(replies) => return Ok(Some(replies)),
        Commit::Lost => after_loss(steps.effect).map_err(|it| context.cluster().count(it))?,
        Commit::Changed if time_limit.is_spent() => {
            return Err(Reply::refusal(DESTINATION_CHANGED));
        }
        Commit::Changed | Commit::Refused => {}
    }
    Ok(None)
}

/// `large` is what the node holds for the command, if that is much.
async fn run_unwatched(
    context: &Context,
    home: Slot,
    mut steps: LargeQuery,
    large: Option<usize>,
) -> Result<Reply, Reply> {
    if steps.commands == 1 {
        return Ok(Reply::array(&[steps.run(&context.gateway, home, large).await?]));
    }
    // A node that denies MULTI runs the commands behind it one by one.
    rights::check(context, &[b"MULTI"]).await?;
    steps.push(&[b"EXEC"]);
    let reply = steps.after_multi().run(&context.gateway, home, large).await?;
    // The client has sent no transaction, so it gets the bare cause.
    let bare = |error: Reply| error.text().strip_prefix(ABORTED).map_or(error, Reply::error);
    reply.into_result().map_err(bare)
}
