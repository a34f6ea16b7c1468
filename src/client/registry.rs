//! Finds the clients of this worker, and asks the other workers about theirs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{Notify, mpsc};

use super::state::Client;
use super::worker::{Shared, Worker};
use crate::execute::Services;

/// A question from a client of any worker. Each client has at most one open.
type Question = Box<dyn FnOnce(&Rc<Registry>) + Send>;

/// The clients of the process.
pub struct Clients {
    shared: Arc<Shared>,
    mailboxes: Mutex<Vec<mpsc::UnboundedSender<Question>>>,
}

impl Clients {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        Arc::new(Self { shared: Shared::new(services), mailboxes: Mutex::default() })
    }

    /// Runs a task on every worker, and waits for all of them.
    pub(super) async fn on_workers(
        &self,
        work: impl AsyncFnOnce(Rc<Registry>) + Copy + Send + 'static,
    ) {
        let mailboxes = || self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let count = self.shared.services.settings.borrow().workers;
        // Only at the start of the process can one be missing.
        while mailboxes().len() < count {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        let (running, mut ended) = mpsc::channel::<()>(1);
        for mailbox in mailboxes() {
            let running = running.clone();
            let _ = mailbox.send(Box::new(move |registry| {
                let registry = registry.clone();
                tokio::task::spawn_local(async move {
                    work(registry).await;
                    drop(running);
                });
            }));
        }
        drop(running);
        ended.recv().await;
    }
}

/// The clients of one worker.
pub struct Registry {
    pub worker: Rc<Worker>,
    all: Arc<Clients>,
    members: RefCell<BTreeMap<u64, Rc<Client>>>,
    emptied: Notify,
}

impl Registry {
    pub fn start(all: Arc<Clients>) -> Rc<Self> {
        let (mailbox, mut questions) = mpsc::unbounded_channel::<Question>();
        all.mailboxes.lock().unwrap_or_else(PoisonError::into_inner).push(mailbox);
        let (worker, (members, emptied)) = (Worker::start(all.shared.clone()), Default::default());
        let registry = Rc::new(Self { worker, all, members, emptied });
        let asked = registry.clone();
        tokio::task::spawn_local(async move {
            while let Some(question) = questions.recv().await {
                question(&asked);
            }
        });
        registry
    }

    pub fn add(&self, client: Rc<Client>) {
        self.members.borrow_mut().insert(client.socket.id, client);
        self.worker.shared.connected.fetch_add(1, Relaxed);
    }

    pub fn remove(&self, id: u64) {
        self.worker.shared.connected.fetch_sub(1, Relaxed);
        self.members.borrow_mut().remove(&id);
        if self.members.borrow().is_empty() {
            self.emptied.notify_waiters();
        }
    }

    pub async fn until_empty(&self) {
        while !self.members.borrow().is_empty() {
            self.emptied.notified().await;
        }
    }

    pub fn get(&self, id: u64) -> Option<Rc<Client>> {
        self.members.borrow().get(&id).cloned()
    }

    /// Also those that have gone while their requests still run.
    pub fn members(&self) -> Vec<Rc<Client>> {
        self.members.borrow().values().cloned().collect()
    }

    /// Those that are still connected, in the order of their ids.
    pub fn connected(&self) -> impl Iterator<Item = Rc<Client>> + use<> {
        self.members().into_iter().filter(|client| !client.socket.is_killed())
    }

    /// Runs `visit` on every client of every worker, and collects what it returns.
    pub async fn survey<T: Send + 'static>(
        &self,
        visit: impl Fn(&Client) -> Option<T> + Send + Sync + 'static,
    ) -> Vec<T> {
        self.ask_workers(move |it| Vec::from_iter(it.connected().filter_map(|it| visit(&it)))).await
    }

    /// Runs `ask` on every worker, and collects what it returns.
    pub async fn ask_workers<T, Found: IntoIterator<Item = T> + Send + 'static>(
        &self,
        ask: impl Fn(&Registry) -> Found + Send + Sync + 'static,
    ) -> Vec<T> {
        let (ask, (sender, mut answers)) = (Arc::new(ask), mpsc::unbounded_channel());
        for mailbox in self.all.mailboxes.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            let (ask, sender) = (ask.clone(), sender.clone());
            // A worker that has stopped has no clients, and an asker that has gone no interest.
            let _ = mailbox.send(Box::new(move |registry| drop(sender.send(ask(registry)))));
        }
        drop(sender);
        let mut all = Vec::new();
        while let Some(found) = answers.recv().await {
            all.extend(found);
        }
        all
    }
}
