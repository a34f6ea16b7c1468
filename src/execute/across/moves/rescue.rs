//! Finishes the moves that their movers did not.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::sleep;

use super::fingerprint::{HELD_UP, OVERWRITTEN};
use super::journal::Journal;
use super::steps::{Ending, Move, PutBack};
use crate::execute::across::scratch::concurrently;
use crate::execute::{Caller, Context};
use crate::keyspace::{parse_stored, quoted};
use crate::resp::Reply;

/// The seconds between two rounds, which vary so that proxies that started together drift apart.
const ROUND_INTERVAL: std::ops::Range<u64> = 25..35;
/// A move that is still unfinished this long after it was noticed counts as abandoned. Helping a
/// live one is safe, but wasted.
const GRACE: Duration = Duration::from_secs(1);

/// Runs for the life of the process.
pub async fn finish_abandoned_moves(caller: Caller) {
    let cluster = caller.cluster();
    while !cluster.view().is_ready {
        cluster.changed().await;
    }
    loop {
        let context = caller.context();
        let next_round = sleep(Duration::from_secs(fastrand::u64(ROUND_INTERVAL)));
        let journals = Journal::all().filter(|journal| journal.is_reachable(cluster));
        let outcomes = join_all(journals.map(|journal| inspect(&context, journal))).await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::debug!("could not look for abandoned moves: {}", error.text());
        }
        next_round.await;
    }
}

async fn inspect(context: &Context, journal: Journal) -> Result<(), Reply> {
    let ids = journal.ids(context).await?;
    if !ids.is_empty() {
        sleep(GRACE).await;
    }
    let rescues = journal.intents(context, ids).await?.into_iter().map(async |(id, intent)| {
        let [source, destination] = intent.keys().map(quoted);
        match finish(context, Move::resume(context, journal, id, intent)).await {
            Ok(false) => {}
            Ok(true) => {
                context.services().across.rescued_moves.inc();
                tracing::info!("finished an abandoned move from {source} to {destination}");
            }
            Err(error) => tracing::warn!(
                "an abandoned move from {source} to {destination} cannot be finished yet: {}",
                error.text()
            ),
        }
    });
    concurrently(rescues).collect::<()>().await;
    Ok(())
}

/// Called before a flush of one database, or of all, so that no unfinished move brings data back.
/// A move that has taken nothing is called off; any other is finished, for the flush to undo.
pub async fn cancel_moves(context: &Context, db: Option<u32>) -> Result<(), Reply> {
    let is_flushed = |key: &[u8]| db.is_none() || parse_stored(key).map(|(db, _)| db) == db;
    let journals = Journal::all().map(async |journal| {
        let mut intents = journal.intents(context, journal.ids(context).await?).await?;
        intents.retain(|(_, intent)| intent.keys().into_iter().any(is_flushed));
        let moves = intents.into_iter().map(|(id, it)| Move::resume(context, journal, id, it));
        concurrently(moves.map(|it| finish(context, it))).try_collect::<Vec<_>>().await
    });
    try_join_all(journals).await.map(drop)
}

/// Returns whether something had been taken, and no one else was quicker.
async fn finish(context: &Context, found: Move) -> Result<bool, Reply> {
    let outcome = async {
        let answer = found.recover().await?;
        let ending = Ending::of(answer.as_ref());
        match answer.filter(|_| ending == Ending::Refused) {
            Some(refusal) => drop(found.put_back(manner_after(&refusal)).await?),
            None => found.settle(ending).await?,
        }
        match ending {
            Ending::Untaken => found.close().await.map(|_| false),
            Ending::Delivered | Ending::Refused => found.close_with_receipt().await,
        }
    };
    let outcome = outcome.await;
    found.intent.keys().into_iter().for_each(|key| context.executor.hot_keys.key_written(key));
    outcome
}

fn manner_after(refusal: &Reply) -> PutBack {
    match refusal {
        _ if refusal.is_error_of(OVERWRITTEN) => PutBack::Strand,
        // Both lists of a healthy queue are often empty, and its element must not be set aside.
        _ if refusal.is_error_of(HELD_UP) => PutBack::Return,
        _ => PutBack::Late,
    }
}
