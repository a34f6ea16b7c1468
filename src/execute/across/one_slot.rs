//! The wait of a command whose keys share a slot, until it has its reply or a leased connection.
//!
//! It stands in the same lines as the waiters across slots. Only the first of a line takes a lease,
//! and a node serves those that block on it before any other, so the order of arrival is kept.

use std::cell::Cell;

use super::first_of::Pop;
use super::lines::{Collection, Want};
use super::streams::Read;
use super::waiting::{Stock, Waiter};
use crate::cluster::{Lease, Query, Retry, Target, is_denial};
use crate::command::{AcrossSlots, Call, End, stream_options};
use crate::execute::blocking::{Timeout, end_refused_lease};
use crate::execute::{Context, Interrupt};
use crate::keyspace::Slot;
use crate::resp::Reply;

pub enum Served {
    Reply(Reply),
    Lease(Lease),
}

pub struct SharedWait<'a> {
    context: &'a Context,
    call: &'a Call,
    slot: Slot,
    patience: (Timeout, &'a Interrupt),
    form: Form<'a>,
    /// Kept for when it loses its lease.
    number: u64,
}

/// How the command is run without blocking.
enum Form<'a> {
    Pop(Pop<'a>),
    Move([End; 2]),
    Read(Read<'a>),
}

impl<'a> SharedWait<'a> {
    /// `None` for a call that a node will reject.
    pub fn new(
        context: &'a Context,
        call: &'a Call,
        patience: (Timeout, &'a Interrupt),
    ) -> Option<Self> {
        let (request, slot) = (call.view(), call.slot()?);
        let form = match call.command.across_slots {
            AcrossSlots::Streams => {
                let is_balanced = !stream_options(request).keys.is_empty();
                is_balanced.then(|| Form::Read(Read::parse(context, call)))?
            }
            AcrossSlots::Move => Form::Move(call.moved_ends()?),
            _ => Form::Pop(Pop::parse(call).ok()?),
        };
        let number = context.services().across.lines.next_number();
        Some(Self { context, call, slot, patience, form, number })
    }

    /// Also returns its place in the lines, to be dropped once the command is on its way.
    pub async fn serve(&self, target: Target) -> Result<(Served, Box<Waiter<'a>>), Reply> {
        let wants = match &self.form {
            Form::Pop(pop) => pop.wants(self.call),
            Form::Read(read) => read.wants(),
            Form::Move(_) => {
                let key = self.call.view().arg(1).to_vec();
                vec![Want { key, kind: Collection::List, detail: vec![] }]
            }
        };
        let waiter = Box::new(Waiter::in_one_slot(self.context, wants, self.patience, self.number));
        if let Some(lease) = self.lease(&waiter, Some(target)).await? {
            return Ok((Served::Lease(lease), waiter));
        }
        let is_checked = Cell::new(false);
        let served = Box::pin(waiter.serve(async || {
            let reply = match &self.form {
                Form::Read(read) => {
                    if !is_checked.replace(true) {
                        waiter.patiently(read.check_group()).await??;
                    }
                    read.attempt(&waiter).await?
                }
                _ => self.take(&waiter).await?,
            };
            if let Some(reply) = reply {
                return Ok(Some(Served::Reply(reply)));
            }
            // Without a lease, it comes after all who block on the node through other proxies.
            let cluster = self.context.cluster();
            let owner = cluster.owner(self.slot).filter(|_| !cluster.is_migrating(self.slot));
            let target = owner.map(|node| Target { node, asking: false });
            Ok(self.lease(&waiter, target).await?.map(Served::Lease))
        }));
        let served = served.await?;
        Ok((
            served.unwrap_or_else(|| Served::Reply(Timeout::reply(self.context.protocol()))),
            waiter,
        ))
    }

    async fn lease(
        &self,
        waiter: &Waiter<'_>,
        target: Option<Target>,
    ) -> Result<Option<Lease>, Reply> {
        let Some(target) = target.filter(|_| waiter.may_block_on_node()) else { return Ok(None) };
        waiter
            .patiently(waiter.without_stalling_others(self.context.gateway.spare_lease(&target)))
            .await
    }

    /// Pops or moves with one command, if it is this waiter's turn.
    async fn take(&self, waiter: &Waiter<'_>) -> Result<Option<Reply>, Reply> {
        let count =
            if matches!(self.form, Form::Move(_)) { 1 } else { self.call.key_positions.len() };
        let (mut keys, mut found) = (Vec::new(), None);
        for (key, stock) in self.call.keys().zip(waiter.take_stock(count).await?) {
            match stock {
                Stock::Pending if found.is_none() => return Ok(None),
                Stock::WrongType(error) if found.is_none() && !waiter.has_waited() => {
                    return Err(error);
                }
                Stock::Owed | Stock::Pending | Stock::WrongType(_) => continue,
                Stock::Something => found = found.or(Some(key)),
                Stock::Nothing => {}
            }
            keys.push(key);
        }
        let Some(found) = found else { return Ok(None) };
        let reply = match &self.form {
            Form::Pop(pop) => pop.take_from_first(self.context, &keys, found).await?,
            Form::Move(ends) => {
                let (request, [from, to]) =
                    (self.call.view(), ends.map(|end| end.word().as_bytes()));
                let query = Query::write(&[b"LMOVE", request.arg(1), request.arg(2), from, to]);
                Some(self.context.gateway.run(self.slot, &query).await?)
            }
            Form::Read(_) => None,
        };
        let reply = match reply {
            Some(reply) if is_denial(&reply) => Some(self.run_briefly().await?),
            reply => reply,
        };
        // Only a move has a second key that can be what is wrong.
        let outwaits_type = waiter.has_waited() && matches!(self.form, Form::Pop(_));
        Ok(reply.filter(|it| !(it.is_null() || outwaits_type && it.is_error_of("WRONGTYPE"))))
    }

    /// For a user who may run only the form that blocks.
    async fn run_briefly(&self) -> Result<Reply, Reply> {
        let bytes = self.patience.0.briefest_request(self.call).raw().clone();
        let query = Query { bytes, ..Query::from(self.call) };
        let mut retry = Retry::new(&self.context.gateway, self.slot);
        loop {
            let mut lease = retry.lease().await?;
            let outcome = lease.exchange_promptly(&query).await;
            match self.context.gateway.judge(&lease.node, &query, outcome)? {
                Ok(reply) => {
                    lease.release();
                    return Ok(reply);
                }
                Err(refusal) => {
                    end_refused_lease(lease, &refusal);
                    retry.absorb(refusal).await?;
                }
            }
        }
    }
}
