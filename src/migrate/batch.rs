//! Many small commands at the cost of one write and one read for each node.
//!
//! A future for each command would take longer than the servers do. Only a command that a node
//! redirects goes that way.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::error::Error;
use crate::cluster::{Connection, Effect, Gateway, Node, Query, Reason};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Reply, RespWrite};

/// For a whole batch, which may hold the dump of a very large value.
const DEADLINE: Duration = Duration::from_secs(120);
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(500);

/// Collects commands and runs them. A server runs those on its keys in order.
pub trait Pipeline {
    /// Adds a command that does no harm if it runs twice. `db` is one of the server's own databases.
    fn add(&mut self, db: u32, key: &[u8], args: &[&[u8]]);

    /// The replies, in the order of the commands. After a failure, any of them may have run.
    async fn run(&mut self) -> Result<Vec<Reply>, Error>;

    /// Describes an error reply.
    fn error(reply: Reply) -> Error {
        reply.into()
    }
}

/// Runs commands that answer with 0 or 1.
pub async fn flags(batch: &mut Batch) -> Result<Vec<bool>, Error> {
    let replies = batch.run().await?.into_iter();
    replies.map(|reply| Ok(reply.into_result()?.as_integer() != Some(0))).collect()
}

/// The pipeline to whatever a gateway leads to.
pub struct Batch {
    gateway: Rc<Gateway>,
    resends: bool,
    /// By the node's index, each with the database that it has selected.
    connections: HashMap<usize, (Rc<Node>, Connection, u32)>,
    parts: Vec<Part>,
    count: usize,
}

struct Part {
    /// `None` for slots without an owner.
    node: Option<Rc<Node>>,
    bytes: Vec<u8>,
    /// Each command's number, slot and place in `bytes`. A SELECT has none of them.
    entries: Vec<Option<(usize, Slot, Range<usize>)>>,
    db: u32,
}

impl Batch {
    pub fn new(gateway: &Rc<Gateway>) -> Self {
        let (connections, parts) = Default::default();
        Self { gateway: gateway.clone(), resends: false, connections, parts, count: 0 }
    }

    /// Sends commands again if their connection breaks. The first ones may still run later, so this
    /// is not for writes that replace a key.
    pub fn resending(gateway: &Rc<Gateway>) -> Self {
        Self { resends: true, ..Self::new(gateway) }
    }
}

impl Pipeline for Batch {
    fn add(&mut self, db: u32, key: &[u8], args: &[&[u8]]) {
        let slot = slot_of(key);
        let node = self.gateway.cluster.owner(slot);
        let index = |node: &Option<Rc<Node>>| node.as_ref().map(|it| it.index);
        let place = self.parts.iter().position(|it| index(&it.node) == index(&node));
        let place = place.unwrap_or_else(|| {
            let kept = index(&node).and_then(|index| self.connections.get(&index));
            let db = kept.map_or(0, |(_, _, db)| *db);
            self.parts.push(Part { node, bytes: Vec::new(), entries: Vec::new(), db });
            self.parts.len() - 1
        });
        let part = &mut self.parts[place];
        if std::mem::replace(&mut part.db, db) != db {
            part.bytes.put_strings(&["SELECT", &db.to_string()]);
            part.entries.push(None);
        }
        let start = part.bytes.len();
        part.bytes.put_strings(args);
        part.entries.push(Some((self.count, slot, start..part.bytes.len())));
        self.count += 1;
    }

    async fn run(&mut self) -> Result<Vec<Reply>, Error> {
        let (parts, count) = (std::mem::take(&mut self.parts), std::mem::take(&mut self.count));
        let (gateway, connections, resends) = (&self.gateway, &mut self.connections, self.resends);
        // A connection is taken out while it owes replies, so that none is left unread.
        let exchanges = parts.iter().map(|part| {
            let kept = part.node.as_ref().and_then(|node| connections.remove(&node.index));
            async move {
                match part.exchange(gateway, kept).await {
                    Err(_) if resends => Ok((None, Vec::new())),
                    exchanged => exchanged,
                }
            }
        });
        let exchanged = try_join_all(Vec::from_iter(exchanges)).await?;
        let mut all = vec![Reply::OK; count];
        for (part, (kept, replies)) in parts.iter().zip(exchanged) {
            connections.extend(kept.map(|(node, it)| (node.index, (node, it, part.db))));
            let mut replies = replies.into_iter();
            for entry in &part.entries {
                let (reply, Some((number, slot, place))) = (replies.next(), entry) else {
                    continue;
                };
                let is_refusal = |it: &Reply| it.is_error() && Reason::in_reply(it.raw()).is_some();
                all[*number] = match reply {
                    Some(reply) if !is_refusal(&reply) => reply,
                    Some(reply) if gateway.cluster.view().is_standalone => return Err(reply.into()),
                    None if gateway.cluster.view().is_standalone => {
                        return Err(Error::Unavailable("the server has not been reached".into()));
                    }
                    _ => {
                        let bytes = part.bytes[place.clone()].to_vec().into();
                        gateway
                            .run(*slot, &Query { bytes, commands: 1, effect: Effect::Read })
                            .await?
                    }
                };
            }
        }
        Ok(all)
    }
}

type Exchanged = (Option<(Rc<Node>, Connection)>, Vec<Reply>);

impl Part {
    /// Has no replies if the node of a cluster cannot be reached.
    async fn exchange(
        &self,
        gateway: &Gateway,
        kept: Option<(Rc<Node>, Connection, u32)>,
    ) -> Result<Exchanged, Error> {
        let Some(node) = &self.node else { return Ok((None, Vec::new())) };
        let cluster = &gateway.cluster;
        let failed =
            |why: &dyn std::fmt::Display| Error::Unavailable(format!("{}: {why}", node.address));
        let work = async {
            let db = kept.as_ref().map_or(0, |it| it.2);
            let kept = kept
                .and_then(|(of, mut it, _)| (Rc::ptr_eq(&of, node) && it.is_quiet()).then_some(it));
            let mut connection = match kept {
                Some(connection) => connection,
                None => match gateway.connect(node).await {
                    Ok(mut connection) if db != 0 => {
                        connection
                            .call(&["SELECT", &db.to_string()])
                            .await
                            .map_err(|it| failed(&it))?;
                        connection
                    }
                    Ok(connection) => connection,
                    Err(_) if !cluster.view().is_standalone => return Ok((None, Vec::new())),
                    Err(error) => return Err(failed(&error)),
                },
            };
            connection.send(&self.bytes).await.map_err(|it| failed(&it))?;
            let mut replies = Vec::with_capacity(self.entries.len());
            for entry in &self.entries {
                let reply = connection.receive().await.map_err(|it| failed(&it))?;
                if entry.is_none() && reply.is_error() {
                    return Err(failed(&reply.text()));
                }
                replies.push(reply);
            }
            Ok((Some((node.clone(), connection)), replies))
        };
        let watch = async {
            while !node.is_written_off() {
                sleep(SUSPICIOUS_SILENCE).await;
                cluster.discovery.refresh_urgently();
            }
        };
        tokio::select! {
            result = timeout(DEADLINE, work) => result.map_err(|_| failed(&"it did not answer in time"))?,
            () = watch => Err(failed(&"the cluster has declared it failed")),
        }
    }
}
