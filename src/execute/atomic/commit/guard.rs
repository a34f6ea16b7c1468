//! Runs commands of one slot, all or none, only if its lock is free or has a given token.

use std::rc::Rc;

use super::lua::{
    Arguments, FINISH, GUARD, LOCKED, Lua, READ, WRITE, run_whole, track, unwrapped, whole,
};
use super::record::{Manner, Op, absent_key, record_key};
use crate::cluster::{Effect, Gateway, Outcome, Query};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{ABORTED, Fault, Reply};

/// What [`Manner::Script`] puts before a script. The record is its last key, and the token its last
/// argument. The script's reply is nested, so that it cannot pass for a refusal by the node.
pub const SCRIPT_GUARD: [&str; 2] = [
    "if(redis.call('HGET',table.remove(KEYS),'holder')or'')~=table.remove(ARGV)then return 0 end \
     return{((function(...)",
    "\nend)())}",
];

pub struct Guard<'a> {
    pub gateway: &'a Rc<Gateway>,
    pub slot: Slot,
    /// Empty for a lock that must be free.
    pub token: &'a [u8],
    /// For the commands of a transaction: its claim, if it has an intent to record, and that intent.
    /// They unlock the slot, and run even on a full node.
    pub ending: Option<[&'a [u8]; 2]>,
}

impl Guard<'_> {
    /// `None` if the lock was otherwise, and nothing has changed.
    pub async fn run(&self, ops: &[Op]) -> Result<Option<Vec<Reply>>, Reply> {
        let effect = self.effect(ops);
        let is_watched = |op: &Op| op.writes() && op.manner != Manner::Script && !op.suits_lua();
        let fits_one_script = match (self.ending, ops) {
            (None, [op]) if op.manner == Manner::Script => true,
            (None, [op]) => op.suits_lua(),
            (None, _) => false,
            (Some(_), _) => {
                ops.iter().all(|op| op.request.view().arg_count() <= Op::MOST_ARGUMENTS)
            }
        };
        // Only a reply that Lua has not touched is sure to keep its types and its order.
        let result = if ops.iter().any(is_watched) {
            Some(Box::pin(self.run_watched(ops)).await)
        } else if !fits_one_script || !ops.iter().all(Op::writes) {
            let reply = run_whole(self.gateway, self.slot, &self.transaction(ops, false)).await?;
            Some(reply.into_result().and_then(|reply| self.replies_in(reply, ops)))
        } else {
            None
        };
        // A full node queues nothing, not even a read. A part must run whatever it is refused.
        let is_for_lua = |error: &Reply| {
            let is_denied = error.is_error_of(&format!("{ABORTED}NOPERM"));
            fits_one_script && error.fault().is_none() && (self.ending.is_some() || !is_denied)
        };
        match result {
            Some(Err(error)) if error.is_error_of("ERR slotmux: the outcome is unknown") => {
                return Err(error.with_fault(Some(Fault::Lost)));
            }
            Some(Err(error)) if is_for_lua(&error) => {}
            Some(result) => return result,
            None => {}
        }
        let protocol = self.gateway.profile.protocol;
        let read = ops.iter().filter(|op| !op.writes()).flat_map(|op| op.request.view().args());
        track(self.gateway, read.filter(|arg| slot_of(arg) == self.slot)).await;
        let reply = match (self.ending, ops) {
            (None, [op]) if op.manner == Manner::Script => {
                let (script, args) = self.script(op);
                let reply = script.run(self.gateway, self.slot, &args, effect).await?;
                return Ok(reply.as_integer().is_none().then(|| vec![self.reply_of(reply)]));
            }
            (None, [op]) if op.writes() => {
                let (script, args) = self.write(op, op.has_plain_reply);
                let reply = script.run(self.gateway, self.slot, &args, effect).await?;
                return Ok((reply != LOCKED).then(|| vec![reply]));
            }
            (None, _) => {
                let args = Arguments::on_record(self.slot).with(self.token).with(self.protocol());
                READ.run(self.gateway, self.slot, &args.with_commands(ops), effect).await?
            }
            _ => FINISH.run(self.gateway, self.slot, &self.finish(ops), effect).await?,
        };
        Ok(match reply.into_result()? {
            reply if reply.as_integer().is_some() => None,
            reply => Some(reply.elements().map(|it| unwrapped(&it, protocol)).collect()),
        })
    }

    fn effect(&self, ops: &[Op]) -> Effect {
        let commits = self.ending.is_some_and(|[claim, _]| !claim.is_empty());
        if commits || ops.iter().any(Op::writes) { Effect::Write } else { Effect::Read }
    }

    fn protocol(&self) -> &'static str {
        self.gateway.profile.protocol.pick("2", "3")
    }

    fn write(&self, op: &Op, has_plain_reply: bool) -> (&'static Lua, Arguments) {
        let (args, protocol) = (Arguments::on_record(self.slot), self.gateway.profile.protocol);
        let mode = if self.ending.is_some() { protocol.pick("2!", "3!") } else { self.protocol() };
        let (script, args) = match self.token.is_empty() && protocol.pick(true, has_plain_reply) {
            true => (&*WRITE, args),
            false => (&*GUARD, args.with(self.token).with(mode)),
        };
        (script, args.with_all(op.request.view().args()))
    }

    fn finish(&self, ops: &[Op]) -> Arguments {
        let args = Arguments::on_record(self.slot).with(self.token).with(self.protocol());
        args.with_all(self.ending.unwrap_or_default()).with_commands(ops)
    }

    /// The request is whether it is read-only, the text, its digest, and the rest of an EVAL but for the token.
    fn script(&self, op: &Op) -> (Lua, Arguments) {
        let request = op.request.view();
        let args = Arguments::default().with_all(request.args().skip(3)).with(self.token);
        let [text, digest] = [1, 2].map(|at| op.request.raw().slice_ref(request.arg(at)));
        (Lua::with_digest(text, digest, request.arg(0) == b"1"), args)
    }

    fn reply_of(&self, reply: Reply) -> Reply {
        if reply.is_error() { reply } else { unwrapped(&reply, self.gateway.profile.protocol) }
    }

    fn holder(&self) -> Query {
        Query::read(&[&b"HGET"[..], &record_key(self.slot), b"holder"])
    }

    /// A look at the lock, and then the commands. Without a WATCH, each write looks for itself.
    fn transaction(&self, ops: &[Op], is_watched: bool) -> Query {
        // All writes use one script, whose text goes with the first.
        let are_plain = ops.iter().all(|op| op.manner != Manner::Write || op.has_plain_reply);
        let mut is_first = true;
        let query = |op: &Op| match op.manner {
            Manner::Script => {
                let (script, args) = self.script(op);
                script.query(&args, Effect::Write, true)
            }
            Manner::Write if !is_watched => {
                let (script, args) = self.write(op, are_plain);
                script.query(&args, Effect::Write, std::mem::take(&mut is_first))
            }
            _ => Query { bytes: op.request.raw().clone(), commands: 1, effect: Effect::Read },
        };
        let last = match self.ending {
            Some(_) => Some(FINISH.query(&self.finish(&[]), Effect::Write, true)),
            None => is_watched.then(|| Query::exists([&absent_key(self.slot)[..]])),
        };
        let queries = [self.holder()].into_iter().chain(ops.iter().map(query)).chain(last);
        Query { effect: self.effect(ops), ..Query::transaction(queries) }
    }

    fn replies_in(&self, exec: Reply, ops: &[Op]) -> Result<Option<Vec<Reply>>, Reply> {
        let mut replies = exec.elements();
        let Some(holder) = replies.next() else { return Ok(None) };
        if holder.into_result()?.as_bytes().unwrap_or_default() != self.token {
            return Ok(None);
        }
        let reply = |(op, reply): (&Op, Reply)| match op.manner {
            Manner::Script => self.reply_of(reply),
            _ => reply,
        };
        Ok(Some(ops.iter().zip(replies).map(reply).collect()))
    }

    /// The replies to WATCH and to the look at the lock are awaited, so that neither can fail unseen.
    async fn run_watched(&self, ops: &[Op]) -> Result<Option<Vec<Reply>>, Reply> {
        let watch = Query::read(&[&b"WATCH"[..], &record_key(self.slot), &absent_key(self.slot)]);
        let mut retry = whole(self.gateway, self.slot);
        loop {
            let (mut lease, reply) = retry.run_leased(&watch).await?;
            reply.into_result()?;
            let (holder, node) = (self.holder(), lease.node.clone());
            let mut result = lease.exchange_promptly(&holder).await.or_refusal(&node);
            if let Ok(holder) = &result {
                if holder.clone().into_result()?.as_bytes().unwrap_or_default() != self.token {
                    let unwatched = lease.exchange_promptly(&Query::read(&["UNWATCH"])).await;
                    if matches!(unwatched, Outcome::Replied(reply) if !reply.is_error()) {
                        lease.release();
                    }
                    return Ok(None);
                }
                let query = self.transaction(ops, true);
                result =
                    self.gateway.judge(&node, &query, lease.exchange_promptly(&query).await)?;
            }
            match result {
                Ok(reply) if reply.is_error() => return Err(reply),
                // A waiter has joined the line, or the lock has changed.
                Ok(reply) if reply.is_null() => lease.release(),
                Ok(reply) => {
                    lease.release();
                    return self.replies_in(reply, ops);
                }
                Err(refusal) => retry.absorb(refusal).await?,
            }
        }
    }
}
