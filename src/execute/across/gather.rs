//! Runs a command in one slot, its home, over copies of the operands that live in others.
//!
//! The copies are made, used and deleted within one transaction, so that no one else sees them
//! and no crash leaves them behind.

use std::collections::HashMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::join;
use tokio::time::Instant;

use super::guard::{Allowance, DESTINATION_CHANGED, Guard, Guarded};
use super::parcel::{Parcel, check_size, size_of_key};
use super::{concurrently, scratch_key};
use crate::cluster::{Effect, Failure, Unit};
use crate::command::{Call, KeyAccess};
use crate::execute::{Context, rights};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{ABORTED, Reply};

/// A key that the command reads, and that exists.
struct Operand<'a> {
    key: &'a [u8],
    size: usize,
}

/// An operand's value, and the name that it has in the home slot.
struct StandIn {
    name: Vec<u8>,
    parcel: Parcel,
}

/// Where the command runs, and what keeps it from overwriting a later write there.
struct Home {
    slot: Slot,
    guard: Option<Guard>,
    allowance: Allowance,
}

pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (destination, began) = (destination_of(call), Instant::now());
    let mut operands = measure(context, call, destination.map(slot_of)).await?;
    let home = destination.map_or_else(|| cheapest_home(context, call, &operands), slot_of);
    operands.retain(|operand| slot_of(operand.key) != home);
    let bytes = operands.iter().map(|operand| operand.size).sum();
    check_size(context, &call.keys().collect::<Vec<_>>(), bytes)?;
    let allowance = Allowance::start(began.elapsed(), bytes);
    let guard = async { Guard::set(context, &context.gateway, destination?).await };
    let (guard, parcels) = join(guard, fetch(context, call, &operands)).await;
    let parcels = parcels?;

    let (mut args, mut names): (Vec<_>, _) = (call.view().args().collect(), HashMap::new());
    for key in call.keys().filter(|key| slot_of(key) != home) {
        let number = names.len();
        names.entry(key).or_insert_with(|| scratch_key(home, &format!("operand:{number}")));
    }
    for key in &call.key_positions {
        args[key.index] = names.get(args[key.index]).map_or(args[key.index], Vec::as_slice);
    }
    let command = Unit::new(Unit::from(call).effect, &args);
    let stand_ins =
        parcels.into_iter().map(|(key, parcel)| StandIn { name: names[key].clone(), parcel });
    let home = Home { slot: home, guard, allowance };
    compute(context, call, home, command, &stand_ins.collect::<Vec<_>>()).await
}

/// Of several destinations of GEORADIUS, the server heeds the last.
fn destination_of(call: &Call) -> Option<&[u8]> {
    let written = call.key_positions.iter().filter(|key| key.access != KeyAccess::Read);
    let index = written.map(|key| key.index).max().filter(|_| !call.command.flags.read_only)?;
    Some(call.view().arg(index))
}

/// The operands outside the destination's slot, each once.
async fn measure<'a>(
    context: &Context,
    call: &'a Call,
    destination: Option<Slot>,
) -> Result<Vec<Operand<'a>>, Reply> {
    let read = call.key_positions.iter().filter(|key| key.access != KeyAccess::Overwrite);
    let mut keys: Vec<_> = read.map(|key| call.view().arg(key.index)).collect();
    keys.retain(|key| Some(slot_of(key)) != destination);
    keys.sort_unstable();
    keys.dedup();
    let operands = keys.into_iter().map(async |key| {
        Ok::<_, Reply>(size_of_key(context, key).await?.map(|size| Operand { key, size }))
    });
    Ok(concurrently(operands).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

/// A read goes to where most of its data is, unless that slot is migrating and would hold it up.
fn cheapest_home(context: &Context, call: &Call, operands: &[Operand<'_>]) -> Slot {
    let mut sizes: HashMap<_, _> = call.keys().map(|key| (slot_of(key), 0)).collect();
    for operand in operands {
        *sizes.entry(slot_of(operand.key)).or_default() += operand.size;
    }
    let total: usize = sizes.values().sum();
    let limit = context.settings().keyspace.gather_limit;
    let merit = |(slot, size): &(Slot, usize)| {
        (total - size <= limit && !context.cluster().is_migrating(*slot), *size, *slot)
    };
    sizes.into_iter().max_by_key(merit).map_or(0, |(slot, _)| slot)
}

async fn fetch<'a>(
    context: &Context,
    call: &Call,
    operands: &[Operand<'a>],
) -> Result<Vec<(&'a [u8], Parcel)>, Reply> {
    let keys: Vec<_> = call.keys().collect();
    let mut dumps = pin!(concurrently(operands.iter().map(async |Operand { key, .. }| {
        let parcel = match takes_whole_key(call) {
            true => Parcel::copy_of(&context.gateway, key).await?,
            false => Parcel::value_of(&context.gateway, key).await?,
        };
        Ok::<_, Reply>(parcel.map(|parcel| (*key, parcel)))
    })));
    let (mut parcels, mut bytes) = (Vec::new(), 0);
    while let Some(dump) = dumps.try_next().await? {
        // The sizes were estimates, and the keys may have grown since.
        bytes += dump.as_ref().map_or(0, |(_, parcel)| parcel.payload.len());
        check_size(context, &keys, bytes)?;
        parcels.extend(dump);
    }
    context.services().across.report.copied_bytes.inc_by(bytes as u64);
    Ok(parcels)
}

/// COPY takes a value of any type, and its expiry too.
fn takes_whole_key(call: &Call) -> bool {
    call.command.name == "copy"
}

async fn compute(
    context: &Context,
    call: &Call,
    home: Home,
    command: Unit,
    stand_ins: &[StandIn],
) -> Result<Reply, Reply> {
    // A transaction goes on after a failed RESTORE, and the command would take the operand for
    // empty. So each name first holds a hash, on which the command fails. COPY would accept the
    // hash, but does nothing without its source.
    let needs_decoys = !call.command.flags.read_only && !takes_whole_key(call);
    let mut steps = Vec::new();
    for StandIn { name, parcel: Parcel { payload, expiry } } in stand_ins {
        steps.extend(needs_decoys.then(|| Unit::write(&[&b"HSET"[..], name, b"", b""])));
        let restore = [&b"RESTORE"[..], name, expiry.as_bytes(), payload, b"REPLACE", b"ABSTTL"];
        steps.push(Unit::write(&restore));
    }
    let (preparations, effect) = (steps.len(), command.effect);
    steps.push(command);
    if !stand_ins.is_empty() {
        let names = stand_ins.iter().map(|stand_in| stand_in.name.as_slice());
        steps.push(Unit::write(&[&b"UNLINK"[..]].into_iter().chain(names).collect::<Vec<_>>()));
    }

    let mut replies = home.run(context, steps, effect).await?.elements();
    if let Some(error) = replies.by_ref().take(preparations).find(Reply::is_error) {
        return Err(Reply::error(format!(
            "ERR slotmux: the command did not run: one node could not load an operand that \
             another had dumped, as happens while their versions differ: {}",
            error.text()
        )));
    }
    replies.next().ok_or_else(|| Reply::error("ERR slotmux: a node's reply to EXEC was too short"))
}

impl Home {
    /// The replies of the steps, as EXEC gives them.
    async fn run(
        self,
        context: &Context,
        steps: Vec<Unit>,
        effect: Effect,
    ) -> Result<Reply, Reply> {
        if let Some(guard) = self.guard {
            match guard.commit(&steps).await {
                Guarded::Ran(replies) => return Ok(replies),
                Guarded::Lost => {
                    return Err(context.cluster().count(Failure::OutcomeUnknown).into());
                }
                Guarded::Changed if self.allowance.is_spent() => {
                    return Err(Reply::error(DESTINATION_CHANGED));
                }
                Guarded::Changed | Guarded::Refused => {}
            }
        }
        if let [command] = &steps[..] {
            return Ok(Reply::array(&[context.gateway.run(self.slot, command).await?]));
        }
        // A node that denies MULTI runs the commands behind it one by one.
        rights::check(context, &[b"MULTI"]).await?;
        let transaction = Unit { effect, ..Unit::transaction(steps) };
        // The client has sent no transaction, so it gets the bare cause.
        let bare = |error: Reply| error.text().strip_prefix(ABORTED).map_or(error, Reply::error);
        context.gateway.run(self.slot, &transaction).await?.into_result().map_err(bare)
    }
}
