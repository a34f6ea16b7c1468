//! Where the intents of unfinished moves are kept: in a hash, by the move's id.
//!
//! The journals are in a few fixed slots, so that a few commands find every intent however slots
//! have moved. An empty journal is no key at all.

use super::intent::Intent;
use crate::cluster::{Cluster, Gateway, Query};
use crate::execute::Context;
use crate::execute::across::scratch::ask_as_proxy;
use crate::keyspace::{SLOT_COUNT, Slot, own_key, slot_of};
use crate::resp::Reply;

/// Part of the storage format.
const SPACING: usize = 1024;

#[derive(Clone, Copy)]
pub struct Journal(Slot);

pub async fn has_unfinished_moves(gateway: &std::rc::Rc<Gateway>) -> Result<bool, Reply> {
    let sizes = Journal::all().map(async |Journal(slot)| {
        gateway.try_run(slot, &Query::read(&[b"HLEN", &own_key(slot, "moves", b"")[..]])).await
    });
    Ok(futures_util::future::try_join_all(sizes).await?.iter().any(|it| it.as_integer() != Some(0)))
}

impl Journal {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..SLOT_COUNT as Slot).step_by(SPACING).map(Self)
    }

    /// One on a master that the move depends on anyway, if there is one. The source's is best, as
    /// the intent can then travel with the permit.
    pub fn near(cluster: &Cluster, intent: &Intent) -> Self {
        let owner_of = |slot| cluster.owner(slot).map(|node| node.index);
        let involved = intent.keys().map(|key| owner_of(slot_of(key)));
        let merit = |journal: &Self| {
            let is_near = involved.map(|owner| owner == owner_of(journal.0));
            let is_settled = !cluster.is_migrating(journal.0);
            (journal.is_reachable(cluster), is_settled, is_near, fastrand::u8(..))
        };
        Self::all().max_by_key(merit).unwrap_or(Self(0))
    }

    pub fn is_reachable(self, cluster: &Cluster) -> bool {
        cluster.owner(self.0).is_some_and(|node| !node.is_down() && !node.is_written_off())
    }

    pub fn slot(self) -> Slot {
        self.0
    }

    pub fn recording(self, id: &str, intent: &Intent) -> Query {
        let key = own_key(self.0, "moves", b"");
        Query::repeatable(&[b"HSET", &key[..], id.as_bytes(), &intent.encode()])
    }

    /// Returns whether the intent was still there.
    pub async fn clear(self, context: &Context, id: &str) -> Result<bool, Reply> {
        Ok(self.call(context, "HDEL", &[id.as_bytes()]).await?.as_integer() == Some(1))
    }

    pub async fn ids(self, context: &Context) -> Result<Vec<String>, Reply> {
        Ok(self.call(context, "HKEYS", &[]).await?.elements().map(|id| id.text()).collect())
    }

    /// The intents of those moves that are still unfinished.
    pub async fn intents(
        self,
        context: &Context,
        ids: Vec<String>,
    ) -> Result<Vec<(String, Intent)>, Reply> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let fields: Vec<_> = ids.iter().map(String::as_bytes).collect();
        let records = self.call(context, "HMGET", &fields).await?.elements();
        let records = records.map(|record| record.to_bytes().and_then(Intent::decode));
        Ok(ids.into_iter().zip(records).filter_map(|(id, intent)| Some((id, intent?))).collect())
    }

    async fn call(self, context: &Context, command: &str, args: &[&[u8]]) -> Result<Reply, Reply> {
        ask_as_proxy(context, command, &own_key(self.0, "moves", b""), args).await
    }
}
