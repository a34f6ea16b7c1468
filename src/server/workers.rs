//! The worker threads, and a connection's way from a listener to one of them.
//!
//! The first worker accepts, so that a proxy with one worker, or with little to do, serves a new
//! connection without waking another thread.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc as blocking};
use std::time::Duration;
use std::{future, mem, thread};

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::{mpsc, watch};
use tokio::task::{coop, spawn_local};
use tokio::time::{Instant, sleep, timeout_at};

use super::admission::{Admission, Rejection};
use super::listener::{Accepted, Listener, Listening};
use crate::client::{Clients, Frontend, Peer};
use crate::net::{Reactor, Stream};

/// The pause after an error that the next `accept` would only repeat.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How long past the deadline a worker may take to close its last clients.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// Tasks that a runtime polls before it looks at its sockets again. With tokio's 61, a busy turn
/// would be cut short, and its requests would reach the nodes in several writes.
const TASKS_PER_TURN: u32 = 1024;

pub fn new_runtime() -> io::Result<LocalRuntime> {
    let mut builder = Builder::new_current_thread();
    builder.on_thread_park(Reactor::pause_before_polling);
    builder.enable_all().event_interval(TASKS_PER_TURN).build_local(LocalOptions::default())
}

/// The control thread's handle on the workers.
pub struct Workers {
    /// Each worker drops its receiver when it has drained.
    deadline: watch::Sender<Option<Instant>>,
}

impl Workers {
    pub fn start(
        count: usize,
        mut listeners: Vec<Listener>,
        admission: &Arc<Admission>,
        clients: &Arc<Clients>,
    ) -> io::Result<Self> {
        let deadline = watch::Sender::new(None);
        let (handoffs, inboxes): (Vec<_>, Vec<_>) = (0..count).map(|_| Handoff::new()).unzip();
        let handoffs: Arc<[Handoff]> = handoffs.into();
        for (index, inbox) in inboxes.into_iter().enumerate() {
            let thread = WorkerThread {
                listeners: mem::take(&mut listeners),
                inbox,
                handoffs: handoffs.clone(),
                admission: admission.clone(),
                clients: clients.clone(),
                deadline: deadline.subscribe(),
            };
            thread.spawn(index).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot start worker {index}: {error}"))
            })?;
        }
        Ok(Self { deadline })
    }

    /// Stops accepting, and waits until every client has been closed.
    pub async fn drain(&self, deadline: Instant) {
        self.deadline.send_replace(Some(deadline));
        let _ = timeout_at(deadline + CLOSING_TIME, self.deadline.closed()).await;
    }
}

/// How the accepting worker reaches another. `clients.max` bounds the queue.
struct Handoff {
    queue: mpsc::UnboundedSender<(Accepted, Counted)>,
    load: Arc<AtomicUsize>,
}

impl Handoff {
    fn new() -> (Self, mpsc::UnboundedReceiver<(Accepted, Counted)>) {
        let (queue, inbox) = mpsc::unbounded_channel();
        (Self { queue, load: Arc::default() }, inbox)
    }
}

/// Counts a connection, for its worker and for the process, until it is dropped.
struct Counted {
    load: Arc<AtomicUsize>,
    admission: Arc<Admission>,
}

impl Counted {
    fn new(handoff: &Handoff, admission: &Arc<Admission>) -> Self {
        handoff.load.fetch_add(1, Relaxed);
        admission.connected.inc();
        Self { load: handoff.load.clone(), admission: admission.clone() }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.load.fetch_sub(1, Relaxed);
        self.admission.connected.dec();
    }
}

/// What a worker's thread starts with.
struct WorkerThread {
    listeners: Vec<Listener>,
    inbox: mpsc::UnboundedReceiver<(Accepted, Counted)>,
    handoffs: Arc<[Handoff]>,
    admission: Arc<Admission>,
    clients: Arc<Clients>,
    deadline: watch::Receiver<Option<Instant>>,
}

impl WorkerThread {
    /// Returns once the thread has its runtime.
    fn spawn(mut self, index: usize) -> io::Result<()> {
        let (report, started) = blocking::channel();
        thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
            let prepared = new_runtime().and_then(|runtime| {
                let entered = runtime.enter();
                let listeners = self.listeners.drain(..).map(Listener::register);
                let listeners = listeners.collect::<io::Result<_>>()?;
                drop(entered);
                Ok((runtime, listeners))
            });
            match prepared {
                Ok((runtime, listeners)) => {
                    let _ = report.send(Ok(()));
                    runtime.block_on(self.work(listeners));
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.recv().map_err(io::Error::other)?
    }

    async fn work(mut self, listeners: Vec<Listening>) {
        let worker = Frontend::start(self.clients);
        let acceptor =
            Acceptor { worker: &worker, handoffs: &self.handoffs, admission: &self.admission };
        let accept = join_all(listeners.iter().map(|listener| acceptor.run(listener)));
        let receive = async {
            while let Some((accepted, counted)) = self.inbox.recv().await {
                admit(&worker, accepted, counted);
            }
        };
        let deadline = tokio::select! {
            deadline = self.deadline.wait_for(Option::is_some) => deadline.ok().and_then(|it| *it),
            _ = join(accept, receive) => None,
        };
        drop((listeners, self.inbox));
        worker.drain(deadline.unwrap_or_else(Instant::now)).await;
        drop(self.deadline);
        // Clients of other workers may still depend on this one's subscriptions and background tasks.
        future::pending().await
    }
}

struct Acceptor<'a> {
    worker: &'a Rc<Frontend>,
    handoffs: &'a [Handoff],
    admission: &'a Arc<Admission>,
}

impl Acceptor<'_> {
    async fn run(&self, listener: &Listening) {
        let mut spare = None;
        loop {
            spare = spare.or_else(spare_descriptor);
            match listener.accept().await {
                Ok(accepted) => self.place(accepted),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // The client would wait in the backlog without a word, so the spare descriptor is
                // given up for as long as it takes to refuse it.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    drop(spare.take());
                    let refused = listener
                        .try_accept()
                        .map(|it| self.admission.refuse(it, Rejection::Descriptors));
                    // At once, or the next socket of any kind would take its place.
                    spare = spare_descriptor();
                    if refused.is_err() {
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
            coop::consume_budget().await;
        }
    }

    /// Gives the connection to the worker with the fewest, which is this one in a tie.
    fn place(&self, accepted: Accepted) {
        let Some(accepted) = self.admission.check(accepted) else { return };
        let handoffs = self.handoffs.iter().enumerate();
        let least_loaded = handoffs.min_by_key(|(_, handoff)| handoff.load.load(Relaxed));
        let Some((index, handoff)) = least_loaded else { return };
        let counted = Counted::new(handoff, self.admission);
        if index == 0 {
            admit(self.worker, accepted, counted);
        } else {
            // The queue is closed only once the proxy drains.
            let _ = handoff.queue.send((accepted, counted));
        }
    }
}

fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

/// The handshake has a task of its own, so that its large state is freed when it is over.
fn admit(worker: &Rc<Frontend>, accepted: Accepted, counted: Counted) {
    let (stream, peer) = match accepted.register() {
        Ok(registered) => registered,
        Err(error) => return tracing::warn!("cannot serve a connection: {error}"),
    };
    let worker = worker.clone();
    let Some(tls) = counted.admission.tls_for(&peer) else {
        return serve(worker, stream, peer, counted);
    };
    spawn_local(async move {
        if let Some(stream) = counted.admission.handshake(tls, stream, &peer).await {
            serve(worker, stream, peer, counted);
        }
    });
}

/// An `async` block here would keep a second copy of the arguments in every client's task.
fn serve(worker: Rc<Frontend>, stream: Stream, peer: Peer, counted: Counted) {
    counted.admission.accepted.inc();
    spawn_local(worker.serve(stream, peer).map(|()| drop(counted)));
}
