//! Pops from the first of several keys that has something.

use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};

use super::waiting::{Availability, Waiter};
use crate::cluster::{Failure, Gateway, Node, Outcome, Query};
use crate::command::{Call, End, Take};
use crate::execute::Context;
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

/// The form of a command that does not block.
pub struct Pop<'a> {
    pub end: End,
    /// What follows the keys of LMPOP and ZMPOP; `None` for the pops that do not count their keys.
    options: Option<Vec<&'a [u8]>>,
}

/// Looks at the keys in order, and pops from one at a time.
pub async fn attempt(
    context: &Context,
    waiter: &Waiter<'_>,
    pop: &Pop<'_>,
    keys: &[&[u8]],
) -> Result<Option<Reply>, Reply> {
    let node =
        ready_owner(&context.gateway, slot_of(keys[0])).filter(|_| waiter.may_try_at_once(0..1));
    let mut states = match node {
        None => waiter.look_at_keys(keys.len()).await?,
        // The first key needs no look, as nothing comes before it.
        Some(node) => {
            let taking = context.gateway.ask(&node, &pop.query(&keys[..1]), false);
            let looks = pin!(waiter.look_among(1..keys.len()));
            let (outcome, looks) = match select(pin!(taking), looks).await {
                Either::Left((outcome, looks)) => (outcome, Either::Left(looks)),
                Either::Right((states, taking)) => (taking.await, Either::Right(async { states })),
            };
            match outcome {
                Outcome::Lost => {
                    return Err(context.cluster().count(Failure::OutcomeUnknown).into());
                }
                Outcome::Replied(reply) if !reply.is_error() => {
                    match pop.whole_reply(&keys[..1], reply) {
                        None => [Availability::Nothing].into_iter().chain(looks.await?).collect(),
                        reply => return Ok(reply),
                    }
                }
                _ => waiter.look_at_keys(keys.len()).await?,
            }
        }
    };
    // The keys were looked at in no particular order. An earlier one that was filled before a
    // later one may still have been seen empty, so those ahead of the find get a second look.
    if let Some(found) = states.iter().position(|state| matches!(state, Availability::Something)) {
        states.splice(..found, waiter.look_at_keys(found).await?);
    }
    for (key, state) in keys.iter().zip(states) {
        let reply = match state {
            Availability::Nothing | Availability::Owed => None,
            Availability::Pending => break,
            Availability::WrongType(error) => Some(error),
            Availability::Something => pop.take_from(context, key).await?,
        };
        let counts = |reply: &Reply| !(waiter.has_waited() && reply.is_error_of("WRONGTYPE"));
        if let Some(reply) = reply.filter(counts) {
            return Ok(Some(reply));
        }
    }
    Ok(None)
}

/// The slot's owner, if a write can go on its shared link at once, and no reply can cost the link.
pub fn ready_owner(gateway: &Rc<Gateway>, slot: Slot) -> Option<Rc<Node>> {
    let cluster = &gateway.cluster;
    let is_calm = !cluster.is_migrating(slot) && cluster.client_memory().is_none();
    cluster.owner(slot).filter(|node| is_calm && !node.is_down() && gateway.is_linked(node))
}

impl<'a> Pop<'a> {
    pub fn parse(call: &'a Call) -> Result<Self, Reply> {
        let popped_end = call.popped_end().ok_or_else(Reply::syntax_error)?;
        if let Some(Take::Pop(end)) = call.command.takes {
            return Ok(Self { end, options: None });
        }
        // Checked here, because no server sees the options while all keys are empty.
        let (request, end) = (call.view(), call.key_positions.last().map_or(0, |it| it.index + 1));
        let options: Vec<_> = request.args().skip(end).collect();
        let has_count = options.len() >= 3 && request.is(end + 1, "count");

        if has_count && request.integer(end + 2).is_none_or(|count| count < 1) {
            return Err(Reply::error("ERR count should be greater than 0"));
        }
        if options.len() != if has_count { 3 } else { 1 } {
            return Err(Reply::syntax_error());
        }
        Ok(Self { end: popped_end, options: Some(options) })
    }

    /// Like [`Self::take_from`], in one step for keys of one slot. `found` is the first that had
    /// something, and is used alone while a migration keeps them apart.
    pub async fn take_from_first(
        &self,
        context: &Context,
        keys: &[&[u8]],
        found: &[u8],
    ) -> Result<Option<Reply>, Reply> {
        // If the first key yields, the others do not matter.
        if keys[0] == found {
            return self.take_from(context, found).await;
        }
        match context.gateway.run_unless_torn(slot_of(found), &self.query(keys)).await? {
            Some(reply) => Ok(self.whole_reply(keys, reply)),
            None => self.take_from(context, found).await,
        }
    }

    /// The whole command's reply. `None` if someone else was quicker.
    async fn take_from(&self, context: &Context, key: &[u8]) -> Result<Option<Reply>, Reply> {
        let reply = context.gateway.run(slot_of(key), &self.query(&[key])).await?;
        Ok(self.whole_reply(&[key], reply))
    }

    /// Pops from the first of these keys of one slot that has something.
    pub fn query(&self, keys: &[&[u8]]) -> Query {
        if let (None, &[key]) = (&self.options, keys) {
            return Query::write(&[self.end.pop().as_bytes(), key]);
        }
        let (name, count, end) =
            (self.end.multi_pop().as_bytes(), keys.len().to_string(), [self.end.word().as_bytes()]);
        Query::write(
            &[&[name, count.as_bytes()], keys, self.options.as_deref().unwrap_or(&end)].concat(),
        )
    }

    /// The client's reply, from the one to [`Self::query`]. `None` if the keys had nothing.
    pub fn whole_reply(&self, keys: &[&[u8]], reply: Reply) -> Option<Reply> {
        if reply.is_null() || reply.raw() == "*0\r\n" {
            return None;
        } else if reply.is_error() || self.options.is_some() {
            return Some(reply);
        }
        let (key, taken) = match keys {
            [key] => (Reply::bulk(key), reply),
            _ => {
                let mut parts = reply.elements();
                parts.next().zip(parts.next()?.elements().next())?
            }
        };
        let taken = if self.end.is_of_list() { vec![taken] } else { taken.elements().collect() };
        Some(Reply::array(&[vec![key], taken].concat()))
    }
}
