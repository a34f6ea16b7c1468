//! WATCH of atomic keys. One connection on each master watches them, and is asked for the result
//! while their slots are locked. Nothing can change them between that and the commit.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokio::task::spawn_local;

use super::commit::lua::whole;
use super::commit::record::absent_key;
use crate::cluster::{Lease, Outcome, Query};
use crate::command::Call;
use crate::execute::context::Context;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

#[derive(Default)]
pub struct Watch {
    /// Each with the index of the node that watches its keys, if one does.
    slots: BTreeMap<Slot, Option<usize>>,
    /// By the index of the node, each with that node's term.
    leases: BTreeMap<usize, (Lease, u32)>,
    /// The proxy cannot tell whether a key has changed.
    is_broken: bool,
}

impl Watch {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.slots.keys().copied()
    }

    /// Runs a prepared WATCH. After an error the keys count as changed.
    pub async fn add(&mut self, context: &Context, call: &Call) -> Reply {
        let mut keys = BTreeMap::<Slot, Vec<&[u8]>>::new();
        call.keys().for_each(|key| keys.entry(slot_of(key)).or_default().push(key));
        for slot in keys.keys() {
            self.slots.entry(*slot).or_default();
        }
        for (slot, keys) in keys {
            if let Err(error) = self.add_slot(context, slot, &keys).await {
                self.is_broken = true;
                return error;
            }
        }
        Reply::OK
    }

    async fn add_slot(
        &mut self,
        context: &Context,
        slot: Slot,
        keys: &[&[u8]],
    ) -> Result<(), Reply> {
        let (gateway, absent) = (context.plain_gateway(), absent_key(slot));
        let query = Query::read(&[&[b"WATCH", &absent[..]], keys].concat());
        let mut retry = whole(&gateway, slot);
        loop {
            let node = retry.target().await?.node;
            let known = self.leases.remove(&node.index);
            let was_known = known.is_some();
            let (mut lease, term) = match known {
                Some(known) => known,
                None => match gateway.lease(&node).await? {
                    Ok(lease) => (lease, node.term()),
                    Err(refusal) => {
                        retry.absorb(refusal).await?;
                        continue;
                    }
                },
            };
            let outcome = lease.exchange_promptly(&query).await;
            match outcome {
                Outcome::Lost => self.is_broken |= was_known,
                _ => drop(self.leases.insert(node.index, (lease, term))),
            }
            match outcome.or_refusal(&node) {
                Ok(reply) => {
                    let earlier = self.slots.insert(slot, Some(node.index)).flatten();
                    self.is_broken |= earlier.is_some_and(|index| index != node.index);
                    return reply.into_result().map(drop);
                }
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }

    /// Whether the keys are sure to be unchanged. It can be asked once, with their slots locked.
    pub(super) async fn holds(&mut self, context: &Context) -> bool {
        let is_where_watched = |(slot, index): (&Slot, &Option<usize>)| {
            let (owner, lease) =
                (context.cluster().owner(*slot), index.and_then(|it| self.leases.get(&it)));
            owner.zip(lease).is_some_and(|(owner, (lease, term))| {
                owner.id == lease.node.id && owner.term() == *term
            })
        };
        if std::mem::replace(&mut self.is_broken, true) || !self.slots.iter().all(is_where_watched)
        {
            return false;
        }
        let checks =
            std::mem::take(&mut self.leases).into_values().map(async |(mut lease, _)| match lease
                .exchange_promptly(&Query::transaction([]))
                .await
            {
                Outcome::Replied(reply) if !reply.is_error() => {
                    lease.release();
                    !reply.is_null()
                }
                _ => false,
            });
        !join_all(checks).await.contains(&false)
    }

    /// The leases are cleaned in the background, so that a sick node does not hold the client up.
    pub fn end(&mut self) {
        for (mut lease, _) in std::mem::take(self).leases.into_values() {
            spawn_local(async move {
                let outcome = lease.exchange_promptly(&Query::read(&["UNWATCH"])).await;
                if matches!(outcome, Outcome::Replied(reply) if !reply.is_error()) {
                    lease.release();
                }
            });
        }
    }
}
