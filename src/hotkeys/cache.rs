//! Cache mode: the replies for one key, kept in the proxy.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ahash::AHashMap;
use bytes::Bytes;
use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::entry::Entry;
use super::status::{HotRead, Obstacle, Status};
use super::validity::{Pending, Validity};
use crate::cluster::Gateway;
use crate::resp::{Protocol, Reply, Request};

/// Hits that make up for the questions that a validity takes.
const HITS_TO_PAY: usize = 8;
/// The bytes that keeping a reply takes beyond itself and its request.
const OVERHEAD: usize = 128;

pub struct Cache {
    entry: Entry,
    replies: RefCell<Option<Rc<Replies>>>,
}

/// The replies that one validity covers.
struct Replies {
    validity: Rc<Validity>,
    registration: Pending<()>,
    /// By encoded request, for RESP2 and for RESP3.
    answers: [RefCell<AHashMap<Bytes, Answer>>; 2],
    bytes: Cell<usize>,
}

/// The numbers are counts of doubts. Those up to that count cannot make the answer an old one.
enum Answer {
    Fetching(Pending<Reply>, u64),
    Kept(Reply, u64),
    /// An error, or too large.
    Unfit,
}

impl Cache {
    pub fn new(entry: Entry) -> Rc<Self> {
        Rc::new(Self { entry, replies: RefCell::default() })
    }

    pub fn read(self: &Rc<Self>, gateway: &Rc<Gateway>, request: Request<'_>) -> HotRead {
        let spreader = &self.entry.spreader;
        let Some(replies) = self.usable_replies() else {
            spreader.owner_reads.inc();
            return HotRead::Owner;
        };
        let mut answers = replies.answers(gateway.profile.protocol).borrow_mut();
        let doubts = spreader.doubts(self.entry.slot);
        let is_sure = |as_of: u64| as_of == doubts || !replies.validity.is_in_doubt();
        let hit = match answers.get(request.raw()) {
            Some(Answer::Kept(reply, as_of)) if is_sure(*as_of) => HotRead::Ready(reply.clone()),
            Some(Answer::Fetching(reply, as_of)) if is_sure(*as_of) => {
                HotRead::Later(reply.clone().boxed_local())
            }
            Some(Answer::Kept(reply, _)) => {
                let reply = std::future::ready(reply.clone());
                return self.read_in_doubt(&replies, gateway, request, reply);
            }
            Some(Answer::Fetching(reply, _)) => {
                return self.read_in_doubt(&replies, gateway, request, reply.clone());
            }
            Some(Answer::Unfit) => {
                spreader.owner_reads.inc();
                return HotRead::Owner;
            }
            None => {
                let request = Bytes::copy_from_slice(request.raw());
                let fetch = self.clone().fetch(replies.clone(), gateway.clone(), request.clone());
                // A task of its own, so that it does not depend on the client that came first.
                let reply = spawn_local(fetch).map(|reply| {
                    reply.unwrap_or_else(|_| Reply::refusal("the read was abandoned"))
                });
                let reply = reply.boxed_local().shared();
                answers.insert(request, Answer::Fetching(reply.clone(), doubts));
                return HotRead::Later(reply.boxed_local());
            }
        };
        spreader.cache_reads.inc();
        self.entry.repay();
        hit
    }

    /// Gives the known reply if the owner has reported no change by the end of a check. Where it
    /// reports nothing, reads the original, and trusts the known reply again if they agree.
    fn read_in_doubt(
        self: &Rc<Self>,
        replies: &Rc<Replies>,
        gateway: &Rc<Gateway>,
        request: Request<'_>,
        known: impl Future<Output = Reply> + 'static,
    ) -> HotRead {
        let (this, replies, gateway) = (self.clone(), replies.clone(), gateway.clone());
        let request = Bytes::copy_from_slice(request.raw());
        let read = async move {
            let (Entry { spreader, slot, .. }, validity) = (&this.entry, &replies.validity);
            let known = known.await;
            if validity.is_tracked() && validity.confirm().await {
                spreader.cache_reads.inc();
                this.entry.repay();
                return known;
            }
            this.tidy(Instant::now());
            let doubts = spreader.doubts(*slot);
            let reply = spreader.read_original(&gateway, *slot, request.clone()).await;
            let mut answers = replies.answers(gateway.profile.protocol).borrow_mut();
            match answers.get_mut(&request) {
                Some(Answer::Kept(kept, as_of))
                    if kept.raw() == reply.raw() && !validity.is_over(Instant::now()) =>
                {
                    *as_of = doubts.max(*as_of);
                }
                Some(Answer::Kept(..)) => {
                    validity.invalidate();
                    spreader.note_answer(*slot);
                }
                _ => spreader.note_answer(*slot),
            }
            reply
        };
        HotRead::Later(read.boxed_local())
    }

    pub fn status(&self) -> Status {
        self.entry.obstacle().map_or(Status::Cached, Status::LeftAlone)
    }

    pub fn bytes(&self) -> usize {
        self.replies.borrow().as_ref().map_or(0, |replies| replies.bytes.get())
    }

    pub fn clear(&self) {
        self.replies.take();
    }

    /// Frees the replies if they can no longer be served.
    pub fn tidy(&self, now: Instant) {
        let replies = self.replies.borrow_mut().take_if(|replies| replies.validity.is_over(now));
        if let Some(replies) = replies {
            self.entry.end_validity(replies.validity.state(now), now);
        }
    }

    fn usable_replies(self: &Rc<Self>) -> Option<Rc<Replies>> {
        let (replies, now) = (self.replies.borrow().clone(), Instant::now());
        match replies {
            Some(replies) if !replies.validity.is_over(now) => return Some(replies),
            _ => self.tidy(now),
        }
        let validity = self.entry.begin_validity(now)?;
        self.entry.owe(HITS_TO_PAY);
        let replies = Rc::new(Replies {
            registration: self.clone().register(validity.clone()).boxed_local().shared(),
            validity,
            answers: Default::default(),
            bytes: Cell::new(0),
        });
        self.replies.replace(Some(replies.clone()));
        Some(replies)
    }

    async fn register(self: Rc<Self>, validity: Rc<Validity>) {
        let registration = async {
            validity.register().await?;
            validity.first_field_expiry().await.map(|left| validity.expires_in(left))
        };
        if let Err(obstacle) = registration.await {
            validity.invalidate();
            self.clear();
            self.entry.give_up(obstacle);
        }
    }

    async fn fetch(
        self: Rc<Self>,
        replies: Rc<Replies>,
        gateway: Rc<Gateway>,
        request: Bytes,
    ) -> Reply {
        replies.registration.clone().await;
        let Entry { spreader, slot, .. } = &self.entry;
        // The reply puts the other answers in doubt, but not itself.
        let as_of = spreader.doubts(*slot) + 1;
        let reply = spreader.read_original(&gateway, *slot, request.clone()).await;
        spreader.note_answer(*slot);
        let mut answers = replies.answers(gateway.profile.protocol).borrow_mut();
        match self.answer_to_keep(&replies, request.len(), &reply, as_of) {
            Some(answer) => answers.insert(request, answer),
            None => answers.remove(&request),
        };
        reply
    }

    fn answer_to_keep(
        &self,
        replies: &Replies,
        request_size: usize,
        reply: &Reply,
        as_of: u64,
    ) -> Option<Answer> {
        let (entry, size) = (&self.entry, reply.raw().len());
        if replies.validity.is_over(Instant::now()) {
            entry.spreader.count_fill("outdated");
            return None;
        }
        let obstacle = if reply.is_error() {
            Obstacle::Failed(reply.text())
        } else if size > entry.spreader.settings().hot_keys.max_value {
            Obstacle::TooLarge
        } else if replies.reserve(request_size + size) {
            entry.succeed();
            // The reply may be part of a larger buffer, which would stay allocated with it.
            return Some(Answer::Kept(Reply::from_raw(Bytes::copy_from_slice(reply.raw())), as_of));
        } else {
            Obstacle::NoRoom
        };
        entry.note(obstacle);
        replies.reserve(request_size).then_some(Answer::Unfit)
    }
}

impl Replies {
    fn answers(&self, protocol: Protocol) -> &RefCell<AHashMap<Bytes, Answer>> {
        &self.answers[protocol.pick(0, 1)]
    }

    /// Takes bytes from the budget of the process, if it has them.
    fn reserve(&self, bytes: usize) -> bool {
        let (spreader, bytes) = (&self.validity.spreader, bytes + OVERHEAD);
        let budget = spreader.settings().hot_keys.cache_size;
        let add = |used: usize| Some(used + bytes).filter(|used| *used <= budget);
        let fits = spreader.registry.cache_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes.set(self.bytes.get() + bytes);
        }
        fits
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.validity.spreader.registry.cache_bytes.fetch_sub(self.bytes.get(), Relaxed);
    }
}
