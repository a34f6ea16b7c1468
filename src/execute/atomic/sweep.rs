//! Finds what dead proxies have left behind. A client that meets a lock frees it anyway, so this
//! is for the slots that nobody uses, and for those who read the cluster without a guard.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::commit::nodes::Nodes;
use super::commit::protocol::{Locks, complete, together};
use super::commit::record::{Claim, record_key};
use crate::cluster::{Gateway, Query};
use crate::execute::context::{Caller, Context};
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::Reply;

const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// For a proxy that was never a member, and after a sweep that failed.
const LONGEST_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

async fn fields_of(gateway: &Rc<Gateway>, slot: Slot) -> Result<Vec<Reply>, Reply> {
    let fields = gateway.try_run(slot, &Query::read(&[&b"HKEYS"[..], &record_key(slot)])).await?;
    Ok(fields.elements().collect())
}

/// Whether a transaction has committed and may not have run in all of its slots. It takes one
/// request for each slot.
pub async fn has_unfinished(gateway: &Rc<Gateway>) -> Result<bool, Reply> {
    let records = together((0..SLOT_COUNT as Slot).map(|slot| fields_of(gateway, slot))).await;
    let fields = records.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
    Ok(fields.iter().any(|field| field.as_bytes().and_then(Claim::parse).is_some()))
}

/// Completes or stops every transaction that has a trace in the cluster. It waits for those that
/// are running. Afterwards none is half done that began before the call.
async fn finish_abandoned(context: &Context) -> Result<(), Reply> {
    let gateway = context.plain_gateway();
    let sweeps = (0..SLOT_COUNT as Slot).map(async |slot| {
        let fields = fields_of(&gateway, slot).await?;
        let claims = Vec::from_iter(fields.iter().filter_map(|it| Claim::parse(it.as_bytes()?)));
        let nodes = Nodes::new(context);
        for claim in &claims {
            nodes.note_completed(complete(&nodes, *claim).await?);
        }
        if fields.len() > claims.len() {
            let mut locks = Locks::new(&nodes);
            locks.acquire(&[(slot, Vec::new())].into()).await?;
            locks.release().await;
        }
        Ok(())
    });
    together(sweeps).await.into_iter().collect()
}

/// Runs for the life of the process.
pub async fn keep_sweeping(caller: Caller) {
    let services = caller.services();
    let (mut losses, mut swept_at) = (0, Instant::now());
    loop {
        let is_asked = timeout(CHECK_PERIOD, services.atomic.sweep_is_due.notified()).await.is_ok();
        let (context, lost) = (caller.context(), services.fleet.losses().unwrap_or(losses));
        let has_lost = std::mem::replace(&mut losses, lost) != lost;
        let is_due = has_lost || swept_at.elapsed() > LONGEST_INTERVAL;
        if !(is_asked || is_due && !context.snapshot.atomic().guarded.is_empty()) {
            continue;
        }
        swept_at = Instant::now();
        if !context.is_standalone()
            && let Err(error) = finish_abandoned(&context).await
        {
            tracing::debug!("could not look for abandoned transactions: {}", error.text());
            sleep(RETRY_PAUSE).await;
            if !error.is_error_of("NOPERM") {
                services.atomic.ask_for_sweep();
            }
        }
    }
}
