//! Serves the clients of one thread, from their arrival to their end.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::registry::{Clients, Registry};
use super::socket::{Peer, Socket};
use super::state::Client;
use super::upkeep;
use crate::execute::until_cleared_up;
use crate::net::{Stream, Wire};

/// The end of a drain that is kept for ending blocked commands cleanly, at most.
const DRAIN_RESERVE: Duration = Duration::from_secs(1);

pub struct Frontend(Rc<Registry>);

impl Frontend {
    /// Call once on each worker thread, inside its local runtime.
    pub fn start(clients: Arc<Clients>) -> Rc<Self> {
        let registry = Registry::start(clients);
        upkeep::start(&registry);
        Rc::new(Self(registry))
    }

    /// Serves an admitted connection to its end. Run it in a task of its own.
    pub fn serve(self: Rc<Self>, stream: Stream, peer: Peer) -> impl Future<Output = ()> {
        // The arguments of an `async fn` would keep their room in every idle client's task.
        let opening = Box::pin(self.open(stream, peer));
        opening.then(|mut connection| {
            poll_fn(move |cx| connection.poll(cx).map(|()| connection.release()))
        })
    }

    async fn open(self: Rc<Self>, stream: Stream, peer: Peer) -> Connection {
        let (registry, worker) = (&self.0, &self.0.worker);
        let wire = Wire::new(worker.executor.cluster.reactor.clone());
        wire.attach(stream).await;
        let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let client = Client::new(Socket::new(worker.clone(), peer, wire, task));
        registry.add(client.clone());
        Connection::new(client, registry.clone())
    }

    /// Closes each client once it has nothing in flight, and all of them by `deadline`.
    pub async fn drain(&self, deadline: Instant) {
        let registry = &self.0;
        let reserve = (deadline.saturating_duration_since(Instant::now()) / 5).min(DRAIN_RESERVE);
        registry.worker.is_draining.set(true);
        registry.connected().for_each(|client| client.socket.task.wake_by_ref());
        // Whoever is left when the time is up is dealt with by the next step.
        let _ = timeout_at(deadline - reserve, registry.until_empty()).await;
        registry.connected().for_each(|client| client.socket.close_after_replies());
        let _ = timeout_at(deadline, registry.until_empty()).await;
        registry.connected().for_each(|client| client.socket.kill());
        // Other proxies look for unfinished moves after a death, but not after a leave.
        let _ = timeout_at(deadline, until_cleared_up()).await;
    }
}
