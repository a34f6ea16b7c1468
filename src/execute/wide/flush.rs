//! FLUSHDB and FLUSHALL.

use bytes::Bytes;

use super::walk::{Page, Walk, all_slots};
use crate::cluster::{Failure, Hold, Query, Survey};
use crate::command::{Call, Wide};
use crate::execute::{Context, across, fan_out};
use crate::resp::{Reply, Request, RequestBuf};

pub async fn flush(context: &Context, wide: Wide, request: Request<'_>) -> Result<Reply, Reply> {
    let is_valid = match request.arg_count() {
        2 => request.is(1, "sync") || request.is(1, "async"),
        count => count == 1,
    };
    if !is_valid {
        return Err(Reply::syntax_error());
    }
    let is_whole = wide == Wide::FlushAll || context.settings().keyspace.databases == 1;
    let mut own = context.clone();
    own.caller.gateway = context.plain_gateway();
    across::cancel_moves(&own, (!is_whole).then_some(context.db)).await?;
    let survey = context.cluster().survey().await?;
    let result = if is_whole {
        let query = Query::write(&Vec::from_iter(request.args()));
        context.services().fleet.keeping_members(flush_masters(context, survey, &query)).await
    } else {
        empty_database(&own, survey).await
    };
    if is_whole {
        context.services().fleet.restore_record().await;
    }
    match result {
        Ok(()) => Ok(Reply::OK),
        // Its usual text, that the command did not run, would be untrue.
        Err(error) if Failure::did_not_run_in_time(&error) => Err(Reply::unfinished(
            "the flush may have left some keys, because a master was unavailable or \
             slots kept moving for cluster.hold; send it again",
        )),
        Err(error) => Err(error),
    }
}

/// A key survives a pass only by moving from a master that is flushed late to one that was flushed
/// early. So this ends when each slot has stayed in place for one pass.
async fn flush_masters(context: &Context, mut before: Survey, query: &Query) -> Result<(), Reply> {
    let (mut slots, mut hold) = (all_slots(), Hold::new(context.cluster()));
    loop {
        // In a slot that is migrating all along, one pass empties the source and the next the rest.
        for _ in 0..1 + usize::from(before.is_migrating) {
            context.gateway.try_on_masters(query).await?;
        }
        let after = context.cluster().survey().await?;
        slots.retain(|slot| !before.still_holds(&after, *slot));
        if slots.is_empty() {
            return Ok(());
        }
        hold.pause("slots keep moving").await?;
        before = after;
    }
}

/// Databases share the nodes' one, so their keys have to be found and deleted by name.
async fn empty_database(context: &Context, survey: Survey) -> Result<(), Reply> {
    let unlink = context.commands().named("unlink");
    let unlink = unlink.ok_or_else(|| Reply::refusal("FLUSHDB needs the UNLINK command"))?;
    let delete = async |Page { mut keys, .. }: Page| {
        keys.retain(|key| context.visible_name(key, None).is_some());
        if !keys.is_empty() {
            keys.insert(0, Bytes::from_static(b"UNLINK"));
            let call = Call::new(unlink, RequestBuf::new(&keys));
            fan_out::run(context, &call).await?;
        }
        Ok(())
    };
    let pattern = context.names().scan_pattern(context.db, None);
    Walk::new(context.plain_gateway(), survey, pattern).over(all_slots(), &delete).await
}
