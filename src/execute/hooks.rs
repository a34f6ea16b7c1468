//! Tells the features that follow keys what a client sends, and what has finished.

use super::wait::WriteLog;
use super::{Caller, Context, wide};
use crate::cluster::{Effect, Node};
use crate::command::{Call, KeyAccess, Kind, Wide};
use crate::keyspace::{Slot, slot_of};

/// A prepared request that has its final reply.
#[derive(Clone, Copy)]
pub enum Finished<'a> {
    Forwarded { slot: Slot, is_write: bool, request: &'a [u8], ran: Ran<'a> },
    Call(&'a Call),
}

/// Where a forwarded request ran.
#[derive(Clone, Copy)]
pub enum Ran<'a> {
    On(&'a Node),
    /// On the owner or the importer of its slot.
    InSlot,
    /// It failed, though it may have run.
    Unknown,
}

impl Context {
    /// Tells hot-key detection and INFO about the keys of a prepared call.
    pub fn before_sending(&self, call: &Call) {
        for key in &call.key_positions {
            let is_read = call.command.flags.read_only || key.access == KeyAccess::Read;
            let effect = if is_read { Effect::Read } else { Effect::Write };
            self.executor.hot_keys.observe(call.view().arg(key.index), effect);
        }
        wide::note_call(self, call);
    }
}

impl Caller {
    /// Tells hot keys and WAIT. Call it before the client is given the reply.
    #[inline(always)]
    pub fn after_running(&self, writes: &WriteLog, finished: Finished<'_>) {
        match finished {
            Finished::Forwarded { slot, is_write, request, ran } => {
                match ran {
                    Ran::On(node) if is_write => writes.note(node),
                    Ran::InSlot if is_write => self.note_masters(writes, slot),
                    _ => {}
                }
                if self.executor.spreads_hot_keys {
                    self.tell_hot_keys(slot, is_write, request);
                }
            }
            Finished::Call(call) => self.after_call(writes, call),
        }
    }

    #[inline(never)]
    fn tell_hot_keys(&self, slot: Slot, is_write: bool, request: &[u8]) {
        let executor = &self.executor;
        executor.hot_keys.slot_answered(slot);
        if is_write {
            executor.parse_again(request, |request| {
                let command = executor.snapshot().view.commands.find(request);
                command.inspect(|command| executor.hot_keys.written_by(command, request));
            });
        }
    }

    fn after_call(&self, writes: &WriteLog, call: &Call) {
        let (hot_keys, cluster) = (&self.executor.hot_keys, self.cluster());
        if self.executor.spreads_hot_keys {
            call.keys().for_each(|key| hot_keys.slot_answered(slot_of(key)));
        }
        if call.command.flags.read_only {
            return;
        }
        hot_keys.written_by(call.command, call.view());
        writes.may_be_clearing_up.update(|may| may || call.spans_slots());
        match call.command.kind {
            Kind::Wide(Wide::FlushDb | Wide::FlushAll) => {
                cluster.masters().iter().for_each(|it| writes.note(it))
            }
            // On atomic keys it may have written anywhere.
            Kind::Script(_) if self.may_have_left_slot(call) => {
                cluster.masters().iter().for_each(|it| writes.note(it))
            }
            Kind::Script(_) if call.slot().is_none() => {
                self.note_masters(writes, cluster.any_slot())
            }
            _ => call.keys().for_each(|key| self.note_masters(writes, slot_of(key))),
        }
    }

    fn may_have_left_slot(&self, script: &Call) -> bool {
        let context = self.context();
        context.snapshot.has_guards && super::scripts::may_use_undeclared_keys(&context, script)
    }

    fn note_masters(&self, writes: &WriteLog, slot: Slot) {
        let masters = self.cluster().owner(slot).into_iter().chain(self.cluster().importer(slot));
        masters.for_each(|master| writes.note(&master));
    }
}
