//! Cache mode: the replies for one key, kept in the proxy.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ahash::AHashMap;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::task::spawn_local;

use super::HotRead;
use super::entry::{Entry, Obstacle, Status};
use super::warranty::{Standing, Warranty};
use crate::cluster::{Effect, Gateway, Unit};
use crate::resp::{Protocol, Reply, Request};

/// Hits that make up for the questions that a warranty takes.
const HITS_TO_PAY: usize = 8;
/// The bytes that keeping a reply takes beyond itself and its request.
const OVERHEAD: usize = 128;
/// What a hash field is taken to occupy when a hash is held against `hot_keys.max_value`.
const FIELD_SIZE: usize = 64;

type Pending<T> = Shared<LocalBoxFuture<'static, T>>;

pub struct Cache {
    entry: Entry,
    shelf: RefCell<Option<Rc<Shelf>>>,
}

/// The replies that one warranty covers.
struct Shelf {
    warranty: Rc<Warranty>,
    registration: Pending<()>,
    /// By encoded request, for RESP2 and for RESP3.
    answers: [RefCell<AHashMap<Bytes, Answer>>; 2],
    bytes: Cell<usize>,
}

enum Answer {
    Fetching(Pending<Reply>),
    Kept(Reply),
    /// An error, or too large.
    Unfit,
}

impl Cache {
    pub fn new(entry: Entry) -> Rc<Self> {
        Rc::new(Self { entry, shelf: RefCell::default() })
    }

    pub fn read(self: &Rc<Self>, gateway: &Rc<Gateway>, request: Request<'_>) -> HotRead {
        let spreader = &self.entry.spreader;
        let Some(shelf) = self.usable_shelf() else {
            spreader.owner_reads.inc();
            return HotRead::Owner;
        };
        let mut answers = shelf.answers(gateway.profile.protocol).borrow_mut();
        let hit = match answers.get(request.raw()) {
            Some(Answer::Kept(reply)) => HotRead::Ready(reply.clone()),
            Some(Answer::Fetching(reply)) => HotRead::Later(reply.clone().boxed_local()),
            Some(Answer::Unfit) => {
                spreader.owner_reads.inc();
                return HotRead::Owner;
            }
            None => {
                spreader.owner_reads.inc();
                let request = Bytes::copy_from_slice(request.raw());
                let fetch = self.clone().fetch(shelf.clone(), gateway.clone(), request.clone());
                // A task of its own, so that it does not depend on the client that came first.
                let reply = spawn_local(fetch).map(|reply| {
                    reply.unwrap_or_else(|_| Reply::error("ERR slotmux: the read was abandoned"))
                });
                let reply = reply.boxed_local().shared();
                answers.insert(request, Answer::Fetching(reply.clone()));
                return HotRead::Later(reply.boxed_local());
            }
        };
        spreader.cache_reads.inc();
        self.entry.repay();
        hit
    }

    pub fn status(&self) -> Status {
        self.entry.obstacle().map_or(Status::Cached, Status::LeftAlone)
    }

    pub fn bytes(&self) -> usize {
        self.shelf.borrow().as_ref().map_or(0, |shelf| shelf.bytes.get())
    }

    pub fn clear(&self) {
        self.shelf.take();
    }

    /// Frees the replies if they can no longer be served.
    pub fn tidy(&self, now: Instant) {
        let shelf = self.shelf.borrow_mut().take_if(|shelf| shelf.warranty.is_over(now));
        if let Some(shelf) = shelf {
            self.entry.end_warranty(shelf.warranty.standing(now), now);
        }
    }

    fn usable_shelf(self: &Rc<Self>) -> Option<Rc<Shelf>> {
        let (shelf, now) = (self.shelf.borrow().clone(), Instant::now());
        if let Some(shelf) = shelf {
            match shelf.warranty.standing(now) {
                Standing::Holds => return Some(shelf),
                Standing::InDoubt => {
                    shelf.warranty.settle_doubt();
                    return None;
                }
                Standing::Changed | Standing::Lapsed => self.tidy(now),
            }
        }
        let warranty = self.entry.begin_warranty(now)?;
        self.entry.owe(HITS_TO_PAY);
        let shelf = Rc::new(Shelf {
            registration: self.clone().register(warranty.clone()).boxed_local().shared(),
            warranty,
            answers: Default::default(),
            bytes: Cell::new(0),
        });
        self.shelf.replace(Some(shelf.clone()));
        Some(shelf)
    }

    async fn register(self: Rc<Self>, warranty: Rc<Warranty>) {
        let registration = async {
            warranty.register().await?;
            heed_field_expiry(&warranty).await
        };
        if let Err(obstacle) = registration.await {
            warranty.void();
            self.clear();
            self.entry.give_up(obstacle);
        }
    }

    async fn fetch(
        self: Rc<Self>,
        shelf: Rc<Shelf>,
        gateway: Rc<Gateway>,
        request: Bytes,
    ) -> Reply {
        shelf.registration.clone().await;
        let unit = Unit { bytes: request.clone(), commands: 1, effect: Effect::Read };
        let reply = gateway.run(self.entry.slot, &unit).await.unwrap_or_else(Reply::from);
        let mut answers = shelf.answers(gateway.profile.protocol).borrow_mut();
        match self.answer_to_keep(&shelf, request.len(), &reply) {
            Some(answer) => answers.insert(request, answer),
            None => answers.remove(&request),
        };
        reply
    }

    fn answer_to_keep(&self, shelf: &Shelf, request_size: usize, reply: &Reply) -> Option<Answer> {
        let (entry, size) = (&self.entry, reply.raw().len());
        if shelf.warranty.is_over(Instant::now()) {
            entry.spreader.count_fill("outdated");
            return None;
        }
        let obstacle = if reply.is_error() {
            Obstacle::Failed(reply.text())
        } else if size > entry.spreader.settings().hot_keys.max_value {
            Obstacle::TooLarge
        } else if shelf.reserve(request_size + size) {
            entry.succeed();
            // The reply may be part of a larger buffer, which would stay allocated with it.
            return Some(Answer::Kept(Reply::from_raw(Bytes::copy_from_slice(reply.raw()))));
        } else {
            Obstacle::NoRoom
        };
        entry.note(obstacle);
        shelf.reserve(request_size).then_some(Answer::Unfit)
    }
}

/// Ends the warranty of a hash before its first field expires, on servers whose fields can.
async fn heed_field_expiry(warranty: &Warranty) -> Result<(), Obstacle> {
    let (spreader, key) = (&warranty.spreader, &*warranty.key);
    if spreader.cluster().view().commands.named("hpttl").is_none()
        || warranty.ask(&[b"TYPE", key]).await?.as_bytes() != Some(b"hash")
    {
        return Ok(());
    }
    let length = warranty.ask(&[b"HLEN", key]).await?.as_integer().unwrap_or(0);
    if length as usize > spreader.settings().hot_keys.max_value / FIELD_SIZE {
        return Err(Obstacle::TooLarge);
    }
    let fields: Vec<_> = warranty.ask(&[b"HKEYS", key]).await?.elements().collect();
    if !fields.is_empty() {
        let count = fields.len().to_string();
        let mut question = vec![b"HPTTL", key, b"FIELDS", count.as_bytes()];
        question.extend(fields.iter().filter_map(Reply::as_bytes));
        warranty.ask(&question).await?.elements().for_each(|left| warranty.expires_in(&left));
    }
    Ok(())
}

impl Shelf {
    fn answers(&self, protocol: Protocol) -> &RefCell<AHashMap<Bytes, Answer>> {
        &self.answers[protocol.pick(0, 1)]
    }

    /// Takes bytes from the budget of the process, if it has them.
    fn reserve(&self, bytes: usize) -> bool {
        let (spreader, bytes) = (&self.warranty.spreader, bytes + OVERHEAD);
        let budget = spreader.settings().hot_keys.cache_size;
        let add = |used: usize| Some(used + bytes).filter(|used| *used <= budget);
        let fits = spreader.registry.cache_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes.set(self.bytes.get() + bytes);
        }
        fits
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.warranty.spreader.registry.cache_bytes.fetch_sub(self.bytes.get(), Relaxed);
    }
}
