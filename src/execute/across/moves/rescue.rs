//! Finishes the moves that their movers did not.

use std::sync::atomic::Ordering::Relaxed;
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

/// After so many requests a proxy looks anyway, as one that never was a member may have died.
const BUSY: u64 = 1000;

/// Runs for the life of the process.
pub async fn finish_abandoned_moves(caller: Caller) {
    let cluster = caller.cluster();
    while !cluster.view().is_ready {
        cluster.changed().await;
    }
    loop {
        let (context, before) = (caller.context(), Signs::read(&caller));
        let next_round = sleep(Duration::from_secs(fastrand::u64(ROUND_INTERVAL)));
        let journals = Journal::all().map(async |journal| {
            Ok(journal.is_reachable(cluster) && inspect(&context, journal).await?)
        });
        let outcomes: Vec<Result<_, Reply>> = join_all(journals).await;
        if let Some(error) = outcomes.iter().find_map(|it| it.as_ref().err()) {
            tracing::debug!("could not look for abandoned moves: {}", error.text());
        }
        drop(context);
        next_round.await;
        let was_clean = outcomes.iter().all(|it| *it == Ok(true));
        while was_clean && !Signs::read(&caller).call_for_round(&before) {
            sleep(GRACE).await;
        }
    }
}

/// What an idle proxy goes by, to save itself the rounds that would find nothing.
struct Signs {
    requests: u64,
    own_moves: u64,
    lost_proxies: Option<u64>,
}

impl Signs {
    fn read(caller: &Caller) -> Self {
        let services = caller.services();
        Self {
            requests: services.discovery.metrics.commands.requests(),
            own_moves: services.across.ended_moves.load(Relaxed),
            lost_proxies: services.fleet.losses(),
        }
    }

    fn call_for_round(&self, before: &Self) -> bool {
        self.requests >= before.requests + BUSY
            || self.own_moves != before.own_moves
            || self.lost_proxies.is_none_or(|lost| lost != before.lost_proxies.unwrap_or(0))
    }
}

/// Returns whether the journal was empty.
async fn inspect(context: &Context, journal: Journal) -> Result<bool, Reply> {
    let ids = journal.ids(context).await?;
    if ids.is_empty() {
        return Ok(true);
    }
    sleep(GRACE).await;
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
    Ok(false)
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
