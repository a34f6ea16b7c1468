//! Takes the clients of all workers through a switch: pause, change sides, resume.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::registry::{Clients, Registry};
use super::worker::Position;
use crate::execute::Cause;

const POLL: Duration = Duration::from_millis(1);

impl Clients {
    /// Completes when no request is under way. Waits for data are ended, and begun again later.
    pub async fn pause(&self) {
        self.on_workers(async |registry: Rc<Registry>| {
            let gate = &registry.worker.gate;
            gate.set(Position::Switching);
            let mut busy = registry.members();
            while !gate.is_open() {
                busy.retain(|client| {
                    client.socket.interrupt(Cause::Switch)
                        | !client.socket.pipeline(|it| it.is_empty())
                });
                if busy.is_empty() && !gate.has_running() {
                    return;
                } else if busy.is_empty() {
                    busy = registry.members();
                }
                sleep(POLL).await;
            }
        })
        .await;
    }

    pub async fn resume(&self) {
        self.on_workers(async |it: Rc<Registry>| it.worker.gate.set(Position::Open)).await;
    }

    /// Between [`Self::pause`] and the change of the view and the settings.
    pub async fn detach(&self, keeps_nodes: bool) {
        self.on_workers(async move |it: Rc<Registry>| {
            it.worker.executor.hub.detach(keeps_nodes).await
        })
        .await;
    }

    /// After that change. Completes when the subscribers hear the new side, or have been disconnected.
    pub async fn attach(&self) {
        self.on_workers(async |registry: Rc<Registry>| {
            let executor = &registry.worker.executor;
            executor.cluster.catch_up();
            executor.renew_snapshot();
            registry.members().iter().for_each(|client| client.writes.clear());
            let snapshot = executor.snapshot();
            let attached = executor.hub.attach(snapshot.names());
            let patience = snapshot.settings.cluster.timeout;
            if !matches!(tokio::time::timeout(patience, attached).await, Ok(Ok(()))) {
                executor.hub.report_gaps("it could not be subscribed to after a switch");
            }
        })
        .await;
    }

    /// For a proxy that has changed sides later than the others.
    pub async fn disconnect_subscribers(&self) {
        self.on_workers(async |it: Rc<Registry>| {
            it.worker.executor.hub.report_gaps("the other proxies resumed first after a switch");
        })
        .await;
    }
}
