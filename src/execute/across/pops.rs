//! Pops from the first of several keys that has something.

use super::waiting::{Availability, Waiter};
use crate::cluster::Query;
use crate::command::{Call, End, Take};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// The form of a command that takes one key and does not block.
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
    let mut states = waiter.look_at_keys(keys.len()).await?;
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
        let (name, count, end) =
            (self.end.multi_pop().as_bytes(), keys.len().to_string(), [self.end.word().as_bytes()]);
        let args =
            [&[name, count.as_bytes()], keys, self.options.as_deref().unwrap_or(&end)].concat();
        let Some(reply) =
            context.gateway.run_unless_torn(slot_of(found), &Query::write(&args)).await?
        else {
            return self.take_from(context, found).await;
        };
        Ok(self.whole_reply(reply, |reply| {
            let mut parts = reply.elements();
            parts.next().zip(parts.next()?.elements().next())
        }))
    }

    /// The whole command's reply. `None` if someone else was quicker.
    async fn take_from(&self, context: &Context, key: &[u8]) -> Result<Option<Reply>, Reply> {
        let args = match &self.options {
            Some(options) => [&[self.end.multi_pop().as_bytes(), b"1", key], &options[..]].concat(),
            None => vec![self.end.pop().as_bytes(), key],
        };
        let reply = context.gateway.run(slot_of(key), &Query::write(&args)).await?;
        Ok(self.whole_reply(reply, |taken| Some((Reply::bulk(key), taken))))
    }

    /// `split` finds the key and what was taken in the reply of a command that stood in.
    fn whole_reply(
        &self,
        reply: Reply,
        split: impl Fn(Reply) -> Option<(Reply, Reply)>,
    ) -> Option<Reply> {
        if reply.is_null() || reply.raw() == "*0\r\n" {
            return None;
        } else if reply.is_error() || self.options.is_some() {
            return Some(reply);
        }
        let (key, taken) = split(reply)?;
        let taken = if self.end.is_of_list() { vec![taken] } else { taken.elements().collect() };
        Some(Reply::array(&[vec![key], taken].concat()))
    }
}
