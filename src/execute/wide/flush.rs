//! FLUSHDB and FLUSHALL.

use std::rc::Rc;

use futures_util::future::join_all;

use super::scan::{database_page, split_page};
use super::{Context, inspector, read_from, until_settled, visible};
use crate::cluster::{Hold, Node, Refusal, Unit};
use crate::command::{Call, Wide};
use crate::execute::{across, fan_out};
use crate::resp::{Reply, Request, RequestBuf};

pub async fn flush(context: &Context, wide: Wide, request: Request<'_>) -> Result<Reply, Reply> {
    let is_valid = match request.arg_count() {
        2 => request.is(1, "sync") || request.is(1, "async"),
        count => count == 1,
    };
    if !is_valid {
        return Err(Reply::syntax_error());
    }
    let own = Context { gateway: inspector(context), ..context.clone() };
    if wide == Wide::FlushAll || context.settings().keyspace.databases == 1 {
        across::cancel_moves(&own, None).await?;
        let unit = Unit::write(&request.args().collect::<Vec<_>>());
        until_settled(context, async || {
            let replies = context.gateway.on_masters(&unit).await?;
            replies.into_iter().try_for_each(|(_, reply)| reply.into_result().map(drop))
        })
        .await?;
    } else {
        across::cancel_moves(&own, Some(context.db)).await?;
        until_settled(context, async || empty_database(&own).await).await?;
    }
    Ok(Reply::OK)
}

/// Databases share the nodes' one, so their keys have to be found and deleted by name.
async fn empty_database(context: &Context) -> Result<(), Reply> {
    let mut hold = Hold::new(context.cluster());
    loop {
        let masters = context.cluster().survey().await?.masters;
        let results = join_all(masters.iter().map(|master| empty_on(context, master))).await;
        match results.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().next() {
            Some(refusal) => hold.wait_for(&refusal).await?,
            None => return Ok(()),
        }
    }
}

/// Returns what kept it from finishing, if anything.
async fn empty_on(context: &Context, master: &Rc<Node>) -> Result<Option<Refusal>, Reply> {
    let unlink = context.cluster().view().commands.named("unlink");
    let unlink =
        unlink.ok_or_else(|| Reply::error("ERR slotmux: FLUSHDB needs the UNLINK command"))?;
    let mut cursor = 0;
    loop {
        let (next, mut keys) =
            match read_from(context, master, &database_page(context, cursor)).await {
                Ok(page) => split_page(page)?,
                Err(refusal) => return Ok(Some(refusal)),
            };
        keys.retain(|key| visible(context, key, None).is_some());
        if !keys.is_empty() {
            keys.insert(0, "UNLINK".into());
            fan_out::run(context, &Call::new(unlink, RequestBuf::new(&keys)))
                .await
                .into_result()?;
        }
        if next == 0 {
            return Ok(None);
        }
        cursor = next;
    }
}
