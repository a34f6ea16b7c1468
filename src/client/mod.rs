//! One client connection: its state, its local commands, dispatch and reply order.

use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tokio::time::Instant;

use crate::execute::Services;
use crate::net::Stream;

/// The two ends of a client's socket.
#[derive(Clone)]
pub enum Peer {
    Tcp { remote: SocketAddr, local: SocketAddr },
    Unix(Arc<Path>),
}

/// What the workers share about clients.
pub struct Clients {}

impl Clients {
    pub fn new(_services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self {})
    }
}

/// The clients of one thread.
pub struct Worker {}

impl Worker {
    /// Call once on each worker thread, inside its local runtime.
    pub fn start(_clients: Arc<Clients>) -> Rc<Self> {
        Rc::new(Self {})
    }

    /// Serves an admitted connection to its end. Run it in a task of its own.
    pub async fn serve(self: Rc<Self>, _stream: Stream, _peer: Peer) {}

    /// Closes each client once it has nothing in flight, and all of them by `deadline`.
    pub async fn drain(&self, _deadline: Instant) {}
}
