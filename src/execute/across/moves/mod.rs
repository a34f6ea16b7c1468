//! Moves an element or a whole key from one slot to another: once, and even if the proxy dies.
//!
//! The client's command runs twice: in the source's slot with a staging key as its destination,
//! and in the destination's slot with a copy of that key as its source.
//!
//! ```text
//!    source's slot                    a journal             destination's slot
//! 1  set a permit
//! 2                                   record the intent    open a ticket
//! 3  use up the permit, and take
//! 4                                                        deliver; write the reply on the ticket
//! 5  drop the staging key, or put it back
//! 6                                                        drop the ticket
//! 7                                   clear the intent
//! ```
//!
//! Steps 1 and 2 share a round trip if the journal is on the source's node, and the client of a
//! small element need not wait for steps 5 to 7.
//!
//! Any proxy that finds the intent may go on from step 4, even while the mover is alive. It first
//! withdraws the permit, so that nothing is taken once the intent is gone. It reads the ticket's
//! token before the staging key, and delivers only while the ticket has that token and no reply.
//! A ticket outlives its staging key, and no token is used twice, so there is one delivery.
//!
//! Only the mover's delivery overwrites, and only under a watch or before the ticket expires, which
//! without a watch is soon. Every other delivery is late, and is judged by the destination's fingerprint.
//! While the mover still has its permit no rescuer has seen the value, so it may call the move off.

mod fingerprint;
mod intent;
mod journal;
mod mover;
mod rescue;
mod steps;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join3;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::destination::{DESTINATION_CHANGED, TimeLimit};
use super::dump::{Dump, Limit, Size, size_of_key};
use super::scratch::ask_as_proxy;
use crate::command::Call;
use crate::execute::Context;
use crate::execute::blocking::Timeout;
use crate::resp::Reply;
use intent::{Action, Fingerprint, Intent};
use mover::Mover;
use steps::{ATTEMPTS, Ending, Move, check_size, reserve_memory};

pub use journal::has_unfinished_moves;
pub use rescue::{cancel_moves, finish_abandoned_moves};

/// How long a reply waits for the clearing up after its move, which then goes on without it.
const CLEARING_PATIENCE: Duration = Duration::from_secs(2);

/// With more moves than this clearing up on a worker, replies wait for that.
const MOST_CLEARINGS: usize = 64;

thread_local! {
    /// The numbers of the moves that are clearing up.
    static CLEARINGS: RefCell<BTreeSet<u64>> = const { RefCell::new(BTreeSet::new()) };
}

/// Completes when the moves that this worker has answered have been cleared up.
pub async fn until_cleared_up() {
    let latest = CLEARINGS.with_borrow(|it| it.last().copied());
    while CLEARINGS.with_borrow(|it| it.first().is_some_and(|first| Some(*first) <= latest)) {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Does not wait for data.
pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let intent = &Intent::of(call)?;
    // A bad timeout is an error even inside MULTI.
    Timeout::start(call)?;
    let (mut first_seen, mut number) = (None, 0);
    // The size that an earlier attempt found, and the memory that was waited for.
    let (mut found, mut awaited) = (0, None);
    // A whole key's move waits for its watch in any case.
    let may_hurry = &Cell::new(!intent.action.takes_whole_key());
    while number < ATTEMPTS {
        let began = Instant::now();
        let keys = Keys::inspect(context, intent).await?;
        if let Some(reply) = keys.foregone_reply(context, intent) {
            return Ok(reply);
        }
        let round_trip = began.elapsed();
        let size = Size { bytes: keys.size.bytes.max(found), memory: keys.size.memory.max(found) };
        let was_awaited = awaited.is_some();
        let (permit, capacity) = match awaited.take() {
            Some(memory) => memory,
            None => reserve_memory(context, intent, size).await?,
        };
        // The keys may have changed during the wait.
        if permit.is_large() && !was_awaited {
            try_dump(context, intent, size).await?;
            awaited = Some((permit, capacity));
            continue;
        }
        let fingerprint = keys.destination.in_detail(context, intent).await?;
        if *first_seen.get_or_insert(fingerprint.clone()) != fingerprint && intent.action.replaces()
        {
            return Err(Reply::refusal(DESTINATION_CHANGED));
        }
        let time_limit = TimeLimit::start(round_trip, size.bytes);
        let recorded = Intent { fingerprint: Some(fingerprint), ..intent.clone() };
        let steps = Move::begin(context, recorded, (permit, capacity));
        let (may_start_over, could_hurry) = (number == 0, may_hurry.get());
        let mover = Mover { context, steps: &steps, time_limit, may_start_over, may_hurry };
        let outcome = mover.carry_out().await;
        let serial = context.services().across.ended_moves.fetch_add(1, Relaxed);
        let (reply, ending) = outcome?;
        let excess = steps.excess_size.get();
        // With one database, DBSIZE may go by the nodes' counts, which include the move's keys.
        let is_unnoticed = ending == Ending::Delivered
            && !intent.action.takes_whole_key()
            && steps.large().is_none()
            && context.databases() > 1;
        steps.memory.take();
        CLEARINGS.with_borrow_mut(|it| it.insert(serial));
        let clearing = spawn_local(async move {
            // Whatever fails here is left to a rescuer.
            if steps.settle(ending).await.is_ok() {
                let _ = steps.close().await;
            }
            CLEARINGS.with_borrow_mut(|it| it.remove(&serial));
        });
        if !is_unnoticed || CLEARINGS.with_borrow(BTreeSet::len) > MOST_CLEARINGS {
            let _ = timeout(CLEARING_PATIENCE, clearing).await;
        }
        if let Some(reply) = reply {
            return Ok(reply);
        }
        match excess {
            // It grows each time, up to the limits.
            Some(bytes) => {
                check_size(context, intent, bytes)?;
                found = bytes.max(capacity);
            }
            None if could_hurry != may_hurry.get() => {}
            None => number += 1,
        }
    }
    Err(Reply::refusal("the command did not run: the cluster is too slow for a move"))
}

/// Finds out before anything is taken whether the source's node would hang up on the dump.
async fn try_dump(context: &Context, intent: &Intent, size: Size) -> Result<(), Reply> {
    let limit = context.cluster().client_memory();
    if intent.action.takes_whole_key() && limit.is_some_and(|limit| size.bytes > limit / 2) {
        Dump::fetch(&context.own_gateway(), &intent.source, Some(size.bytes), false).await?;
    }
    Ok(())
}

/// The two keys before a move.
struct Keys {
    source_type: Option<String>,
    /// Of what moves, unless that is an element of a list.
    size: Size,
    destination: Fingerprint,
}

impl Keys {
    async fn inspect(context: &Context, intent: &Intent) -> Result<Self, Reply> {
        let source_type = ask_as_proxy(context, "TYPE", &intent.source, &[]);
        let size = async {
            match &intent.action {
                Action::Key { .. } => size_of_key(context, &intent.source).await,
                Action::Member(member) => Ok(Some(Size::plain(member.len()))),
                Action::Element { .. } => Ok(None),
            }
        };
        let (source_type, destination, size) =
            try_join3(source_type, Fingerprint::of_type(context, intent), size).await?;
        let source_type = Some(source_type.text()).filter(|name| name != "none");
        Ok(Self { source_type, size: size.unwrap_or_default(), destination })
    }

    /// The reply, if nothing is to be taken.
    fn foregone_reply(&self, context: &Context, intent: &Intent) -> Option<Reply> {
        let (source, destination) = (self.source_type.as_deref(), self.destination.type_name());
        let wrong_type = |wanted: &str| {
            let is_wrong = [source, destination].into_iter().flatten().any(|name| name != wanted);
            is_wrong.then(|| {
                Reply::error("WRONGTYPE Operation against a key holding the wrong kind of value")
            })
        };
        match (&intent.action, source) {
            (Action::Element { .. }, None) => Some(Reply::null(context.protocol())),
            (Action::Member(_), None) => Some(Reply::integer(0)),
            (Action::Key { .. }, None) => Some(Reply::error("ERR no such key")),
            (Action::Element { .. }, _) => wrong_type("list"),
            (Action::Member(_), _) => wrong_type("set"),
            (Action::Key { replaces: false }, _) if destination.is_some() => {
                Some(Reply::integer(0))
            }
            (Action::Key { .. }, _) => {
                Limit::on_copies(context).check(intent.keys(), self.size.bytes).err()
            }
        }
    }
}
