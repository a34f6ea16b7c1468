//! Tells hot keys, client-side caching and WAIT which keys a client reads and writes.

use super::{Client, Worker};
use crate::cluster::Effect;
use crate::command::{Call, KeyAccess, Kind, Wide};
use crate::execute::wide;
use crate::keyspace::slot_of;
use crate::resp::Request;

impl Client {
    /// Tells client-side caching and hot-key detection about a prepared call.
    pub(super) fn before_sending(&self, call: &Call) {
        if self.is_tracking() {
            self.track(call);
        }
        self.observe_keys(call);
    }

    pub(super) fn observe_keys(&self, call: &Call) {
        for position in &call.key_positions {
            let is_read = call.command.flags.read_only || position.access == KeyAccess::Read;
            let (key, effect) = (
                call.view().arg(position.index),
                if is_read { Effect::Read } else { Effect::Write },
            );
            self.worker.executor.hot_keys.observe(key, effect);
        }
        wide::note_call(&self.context.borrow(), call);
    }

    /// Tells hot keys and WAIT about a prepared call that has run or may have. Call it before the
    /// client is told.
    pub(super) fn after_running(&self, call: &Call) {
        let executor = &self.worker.executor;
        if self.worker.spreads_hot_keys {
            call.keys().for_each(|key| executor.hot_keys.slot_answered(slot_of(key)));
        }
        if call.command.flags.read_only {
            return;
        }
        if matches!(call.command.kind, Kind::Wide(Wide::FlushDb | Wide::FlushAll)) {
            executor.cluster.masters().iter().for_each(|master| self.writes.note(master));
            if self.worker.spreads_hot_keys {
                executor.hot_keys.anything_written();
            }
        } else {
            self.note_written_shards(call);
            if self.worker.spreads_hot_keys {
                self.worker.report_write(call.view());
            }
        }
    }

    pub(super) fn note_written_shards(&self, call: &Call) {
        let cluster = &self.worker.executor.cluster;
        let is_keyless_script =
            call.slot().is_none() && matches!(call.command.kind, Kind::Script(_));
        for slot in call.keys().map(slot_of).chain(is_keyless_script.then(|| cluster.any_slot())) {
            let masters = cluster.owner(slot).into_iter().chain(cluster.importer(slot));
            masters.for_each(|master| self.writes.note(&master));
        }
    }
}

impl Worker {
    /// Tells hot keys what a prepared request may have changed.
    pub(super) fn report_write(&self, request: Request<'_>) {
        let Some(command) = self.snapshot().view.commands.find(request) else { return };
        let (hot_keys, mut keys) = (&self.executor.hot_keys, Vec::new());
        if command.has_sole_key() {
            return hot_keys.key_written(request.arg(1));
        }
        command.find_keys(request, &mut keys);
        for key in keys.iter().filter(|key| key.access != KeyAccess::Read) {
            hot_keys.key_written(request.arg(key.index));
        }
        if matches!(command.kind, Kind::Script(_)) {
            hot_keys.anything_written();
        }
    }

    #[cold]
    pub(super) fn report_large_reply(&self, request: Request<'_>, bytes: usize) {
        let Some(command) = self.snapshot().view.commands.find(request) else { return };
        let mut keys = Vec::new();
        command.find_keys(request, &mut keys);
        if let [key] = keys[..] {
            self.executor.hot_keys.observe_large_reply(request.arg(key.index), bytes);
        }
    }
}
