//! Serves a command that may wait for data by its form that does not.
//!
//! Waiters within one slot stand in the same lines as those across slots. Only the first of a line
//! takes a lease, and a node serves those that block on it before any other, so the order of
//! arrival is kept.

use std::cell::Cell;
use std::rc::Rc;

use super::lines::{Collection, Want};
use super::pops::Pop;
use super::streams::{Read, resolve_last_ids};
use super::waiting::{Availability, Waiter};
use super::{moves, pops};
use crate::cluster::{Lease, Node, Outcome, Query, Retry, Target, is_denial};
use crate::command::{AcrossSlots, Call, End, stream_options};
use crate::execute::blocking::{Timeout, put_back};
use crate::execute::{Cause, Context, Interrupt};
use crate::keyspace::Slot;
use crate::resp::Reply;

pub enum Served {
    Reply(Reply),
    Lease(Lease),
    /// The connection to this node ended while it may have been popping.
    Lost(Rc<Node>, String),
}

/// The wait of a command whose keys share a slot, until it has its reply or a lease.
pub struct SharedWait<'a> {
    context: &'a Context,
    call: &'a Call,
    slot: Slot,
    patience: (Timeout, &'a Interrupt),
    form: Form<'a>,
    /// Kept for when it loses its lease.
    number: u64,
    has_tried: Cell<bool>,
}

/// How the command is run without blocking.
enum Form<'a> {
    Pop(Pop<'a>),
    Move([End; 2]),
    Read(Read<'a>),
}

impl<'a> Form<'a> {
    fn parse(context: &'a Context, call: &'a Call) -> Result<Self, Reply> {
        match call.command.across_slots {
            AcrossSlots::Streams if stream_options(call.view()).keys.is_empty() => {
                Err(Reply::syntax_error())
            }
            AcrossSlots::Streams => Ok(Self::Read(Read::parse(context, call))),
            AcrossSlots::Move => call.moved_ends().map(Self::Move).ok_or_else(Reply::syntax_error),
            _ => Pop::parse(call).map(Self::Pop),
        }
    }

    fn wants(&self, call: &Call) -> Vec<Want> {
        let (kind, count) = match self {
            Self::Read(read) => return read.wants(),
            Self::Move(_) => (Collection::List, 1),
            Self::Pop(pop) if pop.end.is_of_list() => (Collection::List, usize::MAX),
            Self::Pop(_) => (Collection::SortedSet, usize::MAX),
        };
        call.keys().take(count).map(|key| Want { key: key.into(), kind, detail: vec![] }).collect()
    }
}

/// Runs a pop, a stream read or a blocking move across slots.
pub async fn run(
    context: &Context,
    call: &Call,
    interrupt: Option<&Interrupt>,
) -> Result<Reply, Reply> {
    // A server finds a wrong option before a wrong timeout.
    Form::parse(context, call)?;
    let patience = Timeout::start(call)?.zip(interrupt);
    let call = &match patience {
        Some((timeout, _)) => timeout.unless_held(context, resolve_last_ids(context, call)).await?,
        None => call.clone(),
    };
    let form = Form::parse(context, call)?;
    let number = context.services().across.lines.next_number();
    let waiter = Waiter::new(context, form.wants(call), patience, number);
    if let Form::Read(read) = &form {
        waiter.patiently(read.check_group()).await??;
    }
    let reply = waiter.serve(async || match &form {
        Form::Read(read) => read.attempt(&waiter).await,
        Form::Pop(pop) => pops::attempt(context, &waiter, pop, &Vec::from_iter(call.keys())).await,
        Form::Move(_) => match waiter.look_at_keys(1).await?.pop() {
            Some(Availability::Something) => {
                Ok(Some(Box::pin(moves::run(context, call)).await?).filter(|it| !it.is_null()))
            }
            Some(Availability::WrongType(error)) if !waiter.has_waited() => Err(error),
            _ => Ok(None),
        },
    });
    let reply = reply.await?.unwrap_or_else(|| Reply::null_array(context.protocol()));
    if interrupt.and_then(Interrupt::cause) == Some(Cause::ClientLeft) {
        put_back(context, call, &reply).await;
    }
    Ok(reply)
}

impl<'a> SharedWait<'a> {
    /// `None` for a call that a node will reject.
    pub fn new(
        context: &'a Context,
        call: &'a Call,
        patience: (Timeout, &'a Interrupt),
    ) -> Option<Self> {
        let (slot, form) = (call.slot()?, Form::parse(context, call).ok()?);
        let number = context.services().across.lines.next_number();
        Some(Self { context, call, slot, patience, form, number, has_tried: Cell::new(false) })
    }

    /// Also returns its place in the lines, to be dropped once the command is on its way.
    pub async fn serve(&self, target: Target) -> Result<(Served, Box<Waiter<'a>>), Reply> {
        let wants = self.form.wants(self.call);
        let waiter = Box::new(
            Waiter::new(self.context, wants, Some(self.patience), self.number).in_one_slot(),
        );
        if let Some(served) = self.try_at_once(&waiter).await {
            return Ok((served, waiter));
        }
        waiter.close_lines();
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
        let timed_out = || Served::Reply(Reply::null_array(self.context.protocol()));
        Ok((served.await?.unwrap_or_else(timed_out), waiter))
    }

    /// A queue that has work needs no lease. An error is left to the command itself to meet.
    async fn try_at_once(&self, waiter: &Waiter<'_>) -> Option<Served> {
        let keys = Vec::from_iter(self.call.keys());
        let (query, sources) = match &self.form {
            Form::Pop(pop) => (pop.query(&keys), keys.len()),
            Form::Move(ends) => (self.move_query(ends), 1),
            Form::Read(_) => return None,
        };
        let is_due = !self.has_tried.replace(true) && waiter.may_try_at_once(0..sources);
        let node = pops::ready_owner(&self.context.gateway, self.slot).filter(|_| is_due)?;
        let (run_id, taking) = (node.run_id(), self.context.gateway.ask(&node, &query, false));
        match (waiter.without_stalling_others(taking).await, &self.form) {
            (Outcome::Lost, _) => Some(Served::Lost(node, run_id)),
            (Outcome::Refused(_), _) => None,
            (Outcome::Replied(reply), _) if reply.is_error() || reply.is_null() => None,
            (Outcome::Replied(reply), Form::Pop(pop)) => {
                pop.whole_reply(&keys, reply).map(Served::Reply)
            }
            (Outcome::Replied(reply), _) => Some(Served::Reply(reply)),
        }
    }

    fn move_query(&self, ends: &[End; 2]) -> Query {
        let (request, [from, to]) = (self.call.view(), ends.map(|end| end.word().as_bytes()));
        Query::write(&[b"LMOVE", request.arg(1), request.arg(2), from, to])
    }

    async fn lease(
        &self,
        waiter: &Waiter<'_>,
        target: Option<Target>,
    ) -> Result<Option<Lease>, Reply> {
        let Some(target) = target.filter(|_| waiter.may_block_on_node()) else { return Ok(None) };
        let lease = self.context.gateway.spare_lease(&target);
        waiter.patiently(waiter.without_stalling_others(lease)).await
    }

    /// Pops or moves with one command, if it is this waiter's turn.
    async fn take(&self, waiter: &Waiter<'_>) -> Result<Option<Reply>, Reply> {
        let count =
            if matches!(self.form, Form::Move(_)) { 1 } else { self.call.key_positions.len() };
        let (mut keys, mut found) = (Vec::new(), None);
        for (key, state) in self.call.keys().zip(waiter.look_at_keys(count).await?) {
            match state {
                Availability::Pending if found.is_none() => return Ok(None),
                Availability::WrongType(error) if found.is_none() && !waiter.has_waited() => {
                    return Err(error);
                }
                Availability::Owed | Availability::Pending | Availability::WrongType(_) => continue,
                Availability::Something => found = found.or(Some(key)),
                Availability::Nothing => {}
            }
            keys.push(key);
        }
        let Some(found) = found else { return Ok(None) };
        let reply = match &self.form {
            Form::Pop(pop) => pop.take_from_first(self.context, &keys, found).await?,
            Form::Move(ends) => {
                Some(self.context.gateway.run(self.slot, &self.move_query(ends)).await?)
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
        let query = self.patience.0.briefest_query(self.call);
        let (lease, reply) =
            Retry::new(&self.context.gateway, self.slot).run_leased(&query).await?;
        lease.release();
        Ok(reply)
    }
}
