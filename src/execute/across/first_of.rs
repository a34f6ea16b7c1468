//! Pops from the first of several keys that has something.

use super::lines::{Collection, Want};
use super::waiting::{Stock, Waiter};
use crate::cluster::Unit;
use crate::command::Call;
use crate::execute::blocking::{Timeout, put_back};
use crate::execute::{Cause, Context, Interrupt};
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// The form of a command that takes one key and does not block.
pub struct Pop<'a> {
    name: &'a str,
    kind: Collection,
    /// What follows the keys of LMPOP and ZMPOP; `None` for the pops that do not count their keys.
    options: Option<Vec<&'a [u8]>>,
}

pub async fn run(
    context: &Context,
    call: &Call,
    interrupt: Option<&Interrupt>,
) -> Result<Reply, Reply> {
    let pop = Pop::parse(call)?;
    let keys: Vec<_> = call.keys().collect();
    let waiter = Waiter::new(context, pop.wants(call), Timeout::start(call)?.zip(interrupt));
    let reply = waiter.serve(async || attempt(context, &waiter, &pop, &keys).await).await?;
    let reply = reply.unwrap_or_else(|| Reply::null_array(context.protocol()));
    if interrupt.and_then(Interrupt::cause) == Some(Cause::ClientLeft) {
        put_back(context, call, &reply).await;
    }
    Ok(reply)
}

async fn attempt(
    context: &Context,
    waiter: &Waiter<'_>,
    pop: &Pop<'_>,
    keys: &[&[u8]],
) -> Result<Option<Reply>, Reply> {
    let mut stocks = waiter.take_stock(keys.len()).await?;
    // The keys were looked at in no particular order. An earlier one that was filled before a
    // later one may still have been seen empty, so those ahead of the find get a second look.
    if let Some(found) = stocks.iter().position(|stock| matches!(stock, Stock::Something)) {
        stocks.splice(..found, waiter.take_stock(found).await?);
    }
    for (key, stock) in keys.iter().zip(stocks) {
        let reply = match stock {
            Stock::Nothing | Stock::Owed => None,
            Stock::Pending => break,
            Stock::WrongType(error) => Some(error),
            Stock::Something => pop.take_from(context, key).await?,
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
        let name = call.command.name.strip_prefix('b').unwrap_or(&call.command.name);
        let (kind, ends) = match name.starts_with('z') {
            true => (Collection::SortedSet, ["min", "max"]),
            false => (Collection::List, ["left", "right"]),
        };
        if !name.ends_with("mpop") {
            return Ok(Self { name, kind, options: None });
        }
        // Checked here, because no server sees the options while all keys are empty.
        let (request, end) = (call.view(), call.key_positions.last().map_or(0, |it| it.index + 1));
        let options: Vec<_> = request.args().skip(end).collect();
        let has_count = options.len() >= 3 && request.is(end + 1, "count");
        if !ends.iter().any(|word| request.is(end, word)) {
            return Err(Reply::syntax_error());
        }
        if has_count && request.integer(end + 2).is_none_or(|count| count < 1) {
            return Err(Reply::error("ERR count should be greater than 0"));
        }
        if options.len() != if has_count { 3 } else { 1 } {
            return Err(Reply::syntax_error());
        }
        Ok(Self { name, kind, options: Some(options) })
    }

    pub fn wants(&self, call: &Call) -> Vec<Want> {
        call.keys().map(|key| Want { key: key.to_vec(), kind: self.kind, detail: vec![] }).collect()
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
        let (name, end): (&[u8], &[u8]) = match self.name {
            "lpop" | "lmpop" => (b"LMPOP", b"LEFT"),
            "rpop" => (b"LMPOP", b"RIGHT"),
            "zpopmax" => (b"ZMPOP", b"MAX"),
            _ => (b"ZMPOP", b"MIN"),
        };
        let (count, end) = (keys.len().to_string(), [end]);
        let args =
            [&[name, count.as_bytes()], keys, self.options.as_deref().unwrap_or(&end)].concat();
        let Some(reply) =
            context.gateway.run_unless_torn(slot_of(found), &Unit::write(&args)).await?
        else {
            return self.take_from(context, found).await;
        };
        if reply.is_null() || reply.is_error() || self.options.is_some() {
            return Ok(Some(reply).filter(|reply| !reply.is_null()));
        }
        let mut parts: Vec<_> = reply.elements().collect();
        let taken = parts.pop().and_then(|taken| taken.elements().next());
        match self.kind {
            Collection::List => parts.extend(taken),
            _ => parts.extend(taken.iter().flat_map(Reply::elements)),
        }
        Ok(Some(Reply::array(&parts)))
    }

    /// The whole command's reply. `None` if someone else was quicker.
    async fn take_from(&self, context: &Context, key: &[u8]) -> Result<Option<Reply>, Reply> {
        let name = self.name.as_bytes();
        let args = match &self.options {
            Some(options) => [&[name, b"1", key], &options[..]].concat(),
            None => vec![name, key],
        };
        let reply = context.gateway.run(slot_of(key), &Unit::write(&args)).await?;
        if reply.is_null() || reply.raw() == "*0\r\n" {
            return Ok(None);
        }
        if reply.is_error() || self.options.is_some() {
            return Ok(Some(reply));
        }
        let mut parts = vec![Reply::bulk(key)];
        match self.kind {
            Collection::List => parts.push(reply),
            _ => parts.extend(reply.elements()),
        }
        Ok(Some(Reply::array(&parts)))
    }
}
