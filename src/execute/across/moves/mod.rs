//! Moves an element or a whole key from one slot to another: once, and even if the proxy dies.
//!
//! The client's command runs twice: in the source's slot with a staging key as its destination,
//! and in the destination's slot with a copy of that key as its source.
//!
//! ```text
//!    source's slot                    a ledger             destination's slot
//! 1  set a permit
//! 2                                   record the intent    open a ticket
//! 3  use up the permit, and take
//! 4                                                        deliver; write the reply on the ticket
//! 5  drop the staging key, or put it back
//! 6                                                        drop the ticket
//! 7                                   clear the intent
//! ```
//!
//! Any proxy that finds the intent may go on from step 4, even while the mover is alive. It first
//! withdraws the permit, so that nothing is taken once the intent is gone. It reads the ticket's
//! token before the staging key, and delivers only while the ticket has that token and no reply.
//! A ticket outlives its staging key, and no token is used twice, so there is one delivery.

mod intent;
mod ledger;
mod rescue;
mod steps;

use std::time::Duration;

use futures_util::future::{join, try_join3};
use tokio::task::spawn_local;
use tokio::time::timeout;

pub use rescue::{cancel_moves, finish_abandoned_moves};

use super::ask_as_proxy;
use super::lines::{Collection, Want};
use super::parcel::{check_size, size_of_key};
use super::waiting::{Stock, Waiter};
use crate::command::Call;
use crate::execute::blocking::Timeout;
use crate::execute::{Context, Interrupt};
use crate::resp::Reply;
use intent::{Action, Intent};
use steps::{Ending, Move, Taken, Ticket};

/// How often a move starts over because it was so slow that its permit or ticket lapsed.
const ATTEMPTS: usize = 3;
/// How long a reply waits for the clearing up after its move, which then goes on without it.
const CLEARING_PATIENCE: Duration = Duration::from_secs(2);

pub async fn run(
    context: &Context,
    call: &Call,
    interrupt: Option<&Interrupt>,
) -> Result<Reply, Reply> {
    let intent = Intent::of(call)?;
    let Some(patience) = Timeout::start(call)?.zip(interrupt) else {
        return attempt(context, &intent).await;
    };
    let want = Want { key: intent.source.clone(), kind: Collection::List, detail: vec![] };
    let waiter = Waiter::new(context, vec![want], Some(patience));
    let reply = waiter.serve(async || match waiter.take_stock(1).await?.pop() {
        Some(Stock::Something) => {
            Ok(Some(attempt(context, &intent).await?).filter(|reply| !reply.is_null()))
        }
        Some(Stock::WrongType(error)) if !waiter.has_waited() => Err(error),
        _ => Ok(None),
    });
    Ok(reply.await?.unwrap_or_else(|| Timeout::reply(context.protocol())))
}

async fn attempt(context: &Context, intent: &Intent) -> Result<Reply, Reply> {
    for _ in 0..ATTEMPTS {
        if let Some(reply) = foregone_reply(context, intent).await? {
            return Ok(reply);
        }
        let this_move = Move::begin(context, intent);
        let (reply, ending) = carry_out(context, &this_move).await?;
        // What was refused is back in its source before the client hears of it.
        if ending == Ending::Refused {
            this_move.settle(ending).await.map_err(unfinished)?;
        }
        let clearing = spawn_local(async move {
            if ending != Ending::Refused {
                this_move.settle(ending).await?;
            }
            this_move.close().await
        });
        // Whatever fails here is left to a rescuer.
        let _ = timeout(CLEARING_PATIENCE, clearing).await;
        if let Some(reply) = reply {
            return Ok(reply);
        }
    }
    Err(Reply::error("ERR slotmux: the command did not run: the cluster is too slow for a move"))
}

/// The reply, if the keys as they are now mean that nothing is to be taken.
async fn foregone_reply(context: &Context, intent: &Intent) -> Result<Option<Reply>, Reply> {
    let type_of = async |key: &[u8]| {
        let name = ask_as_proxy(context, &["TYPE"], key, &[]).await;
        Ok::<_, Reply>(Some(name?.text()).filter(|name| name != "none"))
    };
    let size = async {
        match intent.action {
            Action::Key { .. } => size_of_key(context, &intent.source).await,
            _ => Ok(None),
        }
    };
    let (source, destination, size) =
        try_join3(type_of(&intent.source), type_of(&intent.destination), size).await?;
    let wrong_type = |wanted: &str| {
        let is_wrong = [&source, &destination].into_iter().flatten().any(|name| name != wanted);
        is_wrong.then(|| {
            Reply::error("WRONGTYPE Operation against a key holding the wrong kind of value")
        })
    };
    Ok(match (&intent.action, &source) {
        (Action::Element { .. }, None) => Some(Reply::null(context.protocol())),
        (Action::Member(_), None) => Some(Reply::integer(0)),
        (Action::Key { .. }, None) => Some(Reply::error("ERR no such key")),
        (Action::Element { .. }, _) => wrong_type("list"),
        (Action::Member(_), _) => wrong_type("set"),
        (Action::Key { replaces: false }, _) if destination.is_some() => Some(Reply::integer(0)),
        (Action::Key { .. }, _) => check_size(context, &intent.keys(), size.unwrap_or(0)).err(),
    })
}

/// Steps 1 to 4. Without a reply the move should start over; with `Err` it is left to a rescuer.
async fn carry_out(context: &Context, this_move: &Move) -> Result<(Option<Reply>, Ending), Reply> {
    let untaken = |reply| Ok((reply, Ending::Untaken));
    let recovered = async |otherwise: Reply| {
        let verdict = this_move.recover().await.map_err(unfinished)?;
        let ending = Ending::of(verdict.as_ref());
        Ok((Some(verdict.unwrap_or(otherwise)), ending))
    };
    this_move.permit().await?;
    let token = match join(this_move.record(), this_move.open_ticket()).await {
        (Ok(()), Ok(Ticket::Open(token))) => token,
        (Ok(()), Ok(Ticket::Answered(_))) => return untaken(None),
        (Err(error), _) | (_, Err(error)) => return untaken(Some(error)),
    };
    let parcel = match this_move.take(&context.gateway).await {
        Taken::Staged(parcel) => parcel,
        Taken::Nothing(reply) => return untaken(Some(reply)),
        Taken::NoPermit => return untaken(None),
        Taken::InDoubt(error) => return recovered(error).await,
    };
    match this_move.deliver(&context.gateway, &token, &parcel).await.map_err(unfinished)? {
        Ok(Some(verdict)) => Ok((Some(verdict.clone()), Ending::of(Some(&verdict)))),
        // The ticket has lapsed, or the node stopped the script, as it does for want of a right.
        Ok(None) | Err(_) => recovered(Reply::error(OVERTAKEN)).await,
    }
}

const OVERTAKEN: &str = "ERR slotmux: a flush or another proxy ended the move between slots while \
                         it was held up; its outcome is unknown";

fn unfinished(cause: impl Into<Reply>) -> Reply {
    Reply::error(format!(
        "ERR slotmux: the move between slots was interrupted and its outcome is unknown; nothing \
         is lost, as a proxy will finish it once the cluster allows. The cause: {}",
        cause.into().text()
    ))
}
