//! Tells hot keys, client-side caching and WAIT which keys a client reads and writes.

use super::{Client, Worker};
use crate::command::Call;
use crate::execute::Finished;
use crate::resp::Request;

impl Client {
    /// Tells client-side caching and hot-key detection about a prepared call.
    pub(super) fn before_sending(&self, call: &Call) {
        if self.is_tracking() {
            self.track(call);
        }
        self.context().before_sending(call);
    }

    /// Call it before the client is told.
    #[inline(always)]
    pub(super) fn after_running(&self, finished: Finished<'_>) {
        self.worker.anonymous.after_running(&self.writes, finished);
    }
}

impl Worker {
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
