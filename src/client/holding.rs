//! Changes which keys are atomic at a moment when no request is under way.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::registry::{Clients, Registry};
use crate::execute::Cause;

const POLL: Duration = Duration::from_millis(1);

impl Clients {
    /// Completes when no request is under way. Waits for data are ended, and begun again later.
    pub async fn hold(&self) {
        self.on_workers(async |registry: Rc<Registry>| {
            let gate = &registry.worker.gate;
            gate.set_held(true);
            while gate.is_held() {
                let mut busy = registry.members();
                busy.retain(|client| {
                    client.socket.interrupt(Cause::Switch)
                        | !client.socket.pipeline(|it| it.is_empty())
                });
                if busy.is_empty() && !gate.has_running() {
                    return;
                }
                sleep(POLL).await;
            }
        })
        .await;
    }

    /// The requests that were held run under the present settings.
    pub async fn release(&self) {
        self.on_workers(async |registry: Rc<Registry>| {
            registry.worker.executor.renew_snapshot();
            registry.worker.gate.set_held(false);
        })
        .await;
    }
}
