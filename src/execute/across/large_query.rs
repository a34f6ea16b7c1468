//! Sends commands that carry or fetch a large value on a borrowed connection.
//!
//! On a shared link they would keep other clients' requests waiting, and a node that finds them too
//! large ends the connection. The values are written from where they are, a little at a time.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use crate::cluster::{Effect, Failure, Gateway, Lease, Outcome, Query, Retry, Target, after_loss};
use crate::keyspace::Slot;
use crate::net::LARGE;
use crate::resp::{Reply, RespWrite};

/// How often a node may end the connection before the command is taken to be the cause.
const ATTEMPTS: u32 = 3;
/// A node keeps a buffer as large as the last value that a connection sent, so one that has sent
/// this much is closed.
const MOST_BEFORE_REUSE: usize = 1 << 20;
/// How long a connection is waited for where the shared link will do.
const LEASE_PATIENCE: Duration = Duration::from_secs(1);

/// Like a [`Query`], in pieces.
#[derive(Clone)]
pub struct LargeQuery {
    pieces: Vec<Bytes>,
    tail: Vec<u8>,
    pub commands: u32,
    pub effect: Effect,
}

impl LargeQuery {
    pub fn new(effect: Effect) -> Self {
        Self { pieces: Vec::new(), tail: Vec::new(), commands: 0, effect }
    }

    pub fn of(effect: Effect, args: &[&[u8]]) -> Self {
        let mut query = Self::new(effect);
        query.push(args);
        query
    }

    pub fn push(&mut self, args: &[&[u8]]) {
        self.tail.put_strings(args);
        self.end_command();
    }

    /// Adds a command with a value among its arguments.
    pub fn push_with(&mut self, before: &[&[u8]], value: &Bytes, after: &[&[u8]]) {
        self.tail.put_array(before.len() + 1 + after.len());
        before.iter().for_each(|arg| self.tail.put_bulk(arg));
        if value.len() < LARGE {
            self.tail.put_bulk(value);
        } else {
            self.tail.put_header(b'$', value.len());
            self.pieces.extend([std::mem::take(&mut self.tail).into(), value.clone()]);
            self.tail.put_raw(b"\r\n");
        }
        after.iter().for_each(|arg| self.tail.put_bulk(arg));
        self.end_command();
    }

    fn end_command(&mut self) {
        self.commands += 1;
        if self.tail.len() >= LARGE {
            self.pieces.push(std::mem::take(&mut self.tail).into());
        }
    }

    pub fn size(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum::<usize>() + self.tail.len()
    }

    pub fn after_multi(mut self) -> Self {
        self.pieces.insert(0, Query::read(&["MULTI"]).bytes);
        self.commands += 1;
        self
    }

    /// Runs it on the slot's owner. `size` is that of the values that it carries or fetches, if
    /// they are large.
    pub async fn run(
        &self,
        gateway: &Rc<Gateway>,
        slot: Slot,
        size: Option<usize>,
    ) -> Result<Reply, Failure> {
        let cluster = &gateway.cluster;
        let may_end_link =
            size.zip(cluster.client_memory()).is_some_and(|(it, limit)| it > limit / 2);
        // What a borrowed connection reads is not tracked.
        if !may_end_link && (size.is_none() || gateway.profile.tracking) {
            return gateway.run(slot, &self.to_query().await).await;
        }
        let patience = cluster.discovery.dialer().settings.timeout;
        let (mut retry, mut endings) = (Retry::new(gateway, slot), 0);
        loop {
            let lease = match may_end_link {
                true => Some(retry.lease().await?),
                false => borrow(gateway, retry.target().await?).await,
            };
            let Some(mut lease) = lease else {
                return gateway.run_with(retry, &self.to_query().await).await;
            };
            let (node, began) = (lease.node.clone(), Instant::now());
            let refusal = match self.exchange(gateway, &mut lease).await {
                Some(Outcome::Replied(reply)) => {
                    self.release(lease);
                    return Ok(reply);
                }
                Some(Outcome::Refused(refusal)) => refusal,
                // Without an outcome it was not sent in full, and so did not run.
                ended => {
                    if ended.is_some() {
                        after_loss(self.effect).map_err(|failure| cluster.count(failure))?;
                    }
                    endings += u32::from(!node.is_written_off());
                    node.connection_lost()
                }
            };
            drop(lease);
            match endings {
                ATTEMPTS if began.elapsed() >= patience => {
                    return Err(cluster.count(Failure::TooSlow(patience)));
                }
                ATTEMPTS => return Err(cluster.count(Failure::EndsConnection)),
                _ => retry.absorb(refusal).await?,
            }
        }
    }

    /// `None` if the connection ended before all was sent, so that the last command did not run.
    pub async fn exchange(&self, gateway: &Gateway, lease: &mut Lease) -> Option<Outcome> {
        if let Some(error) = gateway.refuse_transaction(self.commands) {
            return Some(Outcome::Replied(error));
        }
        let patience = gateway.cluster.discovery.dialer().settings.timeout;
        let asking = std::mem::take(&mut lease.asking).then(|| Query::read(&["ASKING"]).bytes);
        // A small piece at the end, such as a lone MULTI, is not worth a write of its own.
        let is_whole = self.size() < LARGE;
        let pieces = asking.iter().chain(self.pieces.iter().filter(|_| !is_whole));
        for chunk in pieces.flat_map(|piece| piece.chunks(2 * LARGE)) {
            timeout(patience, lease.connection.send(chunk)).await.ok()?.ok()?;
            yield_now().await;
        }
        let bytes = if is_whole { self.to_query().await.bytes } else { self.tail.clone().into() };
        let commands = self.commands + u32::from(asking.is_some());
        Some(lease.exchange_promptly(&Query { bytes, commands, effect: self.effect }).await)
    }

    pub fn release(&self, lease: Lease) {
        if self.size() <= MOST_BEFORE_REUSE {
            lease.release();
        }
    }

    async fn to_query(&self) -> Query {
        let mut bytes = Vec::with_capacity(self.size());
        for chunk in self.pieces.iter().flat_map(|piece| piece.chunks(2 * LARGE)) {
            bytes.put_raw(chunk);
            if chunk.len() >= LARGE {
                yield_now().await;
            }
        }
        bytes.put_raw(&self.tail);
        Query { bytes: bytes.into(), commands: self.commands, effect: self.effect }
    }
}

async fn borrow(gateway: &Rc<Gateway>, target: Target) -> Option<Lease> {
    let mut lease = timeout(LEASE_PATIENCE, gateway.lease(&target.node)).await.ok()?.ok()?.ok()?;
    lease.asking = target.asking;
    Some(lease)
}
