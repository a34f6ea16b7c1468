//! Copies mode: the reads of one key take turns between its owner and copies on other masters.
//!
//! Reads drive all the upkeep, so the copies of a key that nobody reads run out by themselves.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::try_join;
use tokio::task::spawn_local;

use super::copy::{Dump, KeyCopy, TIME_TO_LIVE, shows_a_value};
use super::entry::Entry;
use super::spreader::Holder;
use super::status::{HotRead, Obstacle, Status};
use super::validity::{State, Validity};
use crate::cluster::{Gateway, Query};
use crate::command::Command;
use crate::resp::{Reply, Request};

const AUTOMATIC_COPIES: usize = 16;
/// Reads that make up for one command of upkeep, which keeps it a few percent of the load.
const READS_PER_COMMAND: usize = 32;
/// Dumping and restoring this much of a value is taken to cost as much as a read.
const BYTES_PER_READ: usize = 256;
/// How soon after its last renewal a copy that went missing is replaced.
const REPAIR_DELAY: Duration = Duration::from_millis(100);
/// After a blank reply, this many reads ask for proof at once instead of in a second round trip.
const WARY_READS: u8 = 3;
/// Dumps may take one part in so many of `clients.memory_limit`. Each is copied for every master.
const DUMP_PARTS: usize = 32;
const OVER_BUFFER_LIMIT: &str =
    "its dump may be over the nodes' client-output-buffer-limit or maxmemory-clients";

pub struct Copies {
    entry: Entry,
    version: RefCell<Option<Version>>,
    /// Those of the latest value that was copied. They may be read only under a version.
    copies: RefCell<Vec<Rc<KeyCopy>>>,
    is_refreshing: Cell<bool>,
    turn: Cell<usize>,
    wary_reads: Cell<u8>,
}

/// The validity that the copies hold the key's value.
struct Version {
    validity: Rc<Validity>,
    renew_at: Instant,
}

impl Copies {
    pub fn new(entry: Entry) -> Rc<Self> {
        let (version, copies, is_refreshing, turn, wary_reads) = Default::default();
        Rc::new(Self { entry, version, copies, is_refreshing, turn, wary_reads })
    }

    pub fn read(
        self: &Rc<Self>,
        gateway: &Rc<Gateway>,
        command: &Command,
        request: Request<'_>,
    ) -> HotRead {
        let choice = self.validity().and_then(|it| Some((self.next_copy(it.is_tracked())?, it)));
        let Some((copy, validity)) = choice else {
            self.entry.spreader.owner_reads.inc();
            return HotRead::Owner;
        };
        let is_wary = self.wary_reads.replace(self.wary_reads.get().saturating_sub(1)) > 0;
        let needs_proof = is_wary || !command.flags.blank_if_missing;
        let (this, gateway, query) = (self.clone(), gateway.clone(), copy.redirect(request));
        // Any check runs while the copy is being read.
        let (original, is_unchanged) = (request.raw().to_vec(), validity.confirm());
        let read = async move {
            let Entry { spreader, slot, .. } = &this.entry;
            if let Some(reply) = this.read_copy(&copy, &gateway, query, needs_proof).await
                && is_unchanged.await
            {
                spreader.copy_reads.inc();
                return reply;
            }
            this.tidy(Instant::now());
            let reply = spreader.read_original(&gateway, *slot, original.into()).await;
            spreader.note_answer(*slot);
            reply
        };
        HotRead::Later(read.boxed_local())
    }

    pub fn status(&self) -> Status {
        let copies = self.copies.borrow();
        let present = copies.iter().filter(|copy| copy.is_present.get());
        let masters: Vec<_> = present.map(|copy| copy.node.address.to_string()).collect();
        match self.entry.obstacle() {
            // The other copies serve even if one cannot be made.
            Some(Obstacle::Failed(_)) if !masters.is_empty() => Status::Copied(masters),
            Some(obstacle) => Status::LeftAlone(obstacle),
            None => Status::Copied(masters),
        }
    }

    /// Ends the version if it can no longer be served.
    fn tidy(&self, now: Instant) {
        let version = self.version.borrow_mut().take_if(|version| version.validity.is_over(now));
        if let Some(version) = version {
            self.entry.end_validity(version.validity.state(now), now);
        }
    }

    /// The validity under which the copies may be read. Also starts whatever upkeep is due.
    fn validity(self: &Rc<Self>) -> Option<Rc<Validity>> {
        let now = Instant::now();
        self.tidy(now);
        let version = self.version.borrow();
        if version.is_some() {
            self.entry.repay();
        }
        if version.as_ref().is_none_or(|version| now >= version.renew_at)
            && !self.is_refreshing.get()
            && let Some(validity) = self.entry.begin_validity(now)
        {
            self.is_refreshing.set(true);
            spawn_local(self.clone().refresh(validity));
        }
        version.as_ref().map(|version| version.validity.clone())
    }

    /// `None` is the owner's turn. Each of its replies raises a doubt, so it has a turn only where
    /// tracking makes those cheap to settle.
    fn next_copy(&self, owner_has_a_turn: bool) -> Option<Rc<KeyCopy>> {
        let copies = self.copies.borrow();
        let first_from =
            |turn| copies.iter().enumerate().skip(turn).find(|(_, copy)| copy.is_present.get());
        let next =
            first_from(self.turn.get()).or_else(|| first_from(0).filter(|_| !owner_has_a_turn));
        self.turn.set(next.map_or(0, |(index, _)| index + 1));
        next.map(|(_, copy)| copy.clone())
    }

    /// A copy can be evicted at any time, and then answers as a missing key does. Most replies show
    /// that it was there; the rest are asked for again together with proof.
    async fn read_copy(
        &self,
        copy: &KeyCopy,
        gateway: &Rc<Gateway>,
        query: Query,
        needs_proof: bool,
    ) -> Option<Reply> {
        let reply = async {
            if !needs_proof {
                let reply = copy.read(gateway, &query).await?;
                if shows_a_value(&reply) {
                    return Some(reply);
                }
            }
            let reply = Box::pin(copy.read_with_proof(gateway, query)).await?;
            if !shows_a_value(&reply) {
                self.wary_reads.set(WARY_READS);
            }
            Some(reply)
        };
        let reply = reply.await;
        if reply.is_none() {
            self.entry.spreader.registry.counters.copy_misses.inc();
            if copy.is_present.replace(false)
                && let Some(version) = &mut *self.version.borrow_mut()
            {
                version.renew_at = version.renew_at.min(version.validity.began + REPAIR_DELAY);
            }
        }
        // An error may quote the copy's name, so the owner is left to give it.
        reply.filter(|reply| !reply.is_error())
    }

    /// Reads the key afresh, and makes or renews the copies of what it holds.
    async fn refresh(self: Rc<Self>, validity: Rc<Validity>) {
        let holders = self.holders();
        let dump = if holders.is_empty() {
            Err(Obstacle::NoOtherMaster)
        } else {
            dump(&validity, holders.len()).await
        };
        self.is_refreshing.set(false);
        let now = Instant::now();
        match dump {
            _ if validity.state(now) == State::Changed => {
                self.entry.spreader.count_fill("outdated");
                self.version.take();
                self.entry.owe(READS_PER_COMMAND);
                self.entry.end_validity(State::Changed, now);
            }
            Ok(dump) => self.publish(validity, dump, &holders),
            Err(obstacle) => {
                self.version.take();
                self.copies.take();
                self.entry.give_up(obstacle);
            }
        }
    }

    /// The masters that should hold a copy. Every proxy chooses the same ones.
    fn holders(&self) -> Vec<Holder> {
        let (spreader, slot) = (&self.entry.spreader, self.entry.slot);
        let (holders, owner) = (spreader.holders(), spreader.cluster().owner(slot));
        let start = usize::from(slot) % holders.len().max(1);
        let suitable = holders[start..].iter().chain(&holders[..start]).filter(|(node, _)| {
            let is_owner = owner.as_ref().is_some_and(|owner| Rc::ptr_eq(owner, node));
            !is_owner && !node.is_down() && !node.is_written_off()
        });
        let wanted = spreader.settings().hot_keys.copies.unwrap_or(AUTOMATIC_COPIES);
        suitable.take(wanted).cloned().collect()
    }

    /// Without a dump the key is missing, and the version only waits for that to change.
    fn publish(self: &Rc<Self>, validity: Rc<Validity>, dump: Option<Dump>, holders: &[Holder]) {
        let (entry, mut old_copies) = (&self.entry, self.copies.take());
        let size = dump.as_ref().map_or(0, Dump::size);
        match dump.map(Rc::new) {
            None => entry.note(Obstacle::Missing),
            Some(dump) => {
                validity.covers(&dump);
                let copies = holders.iter().map(|(node, slot)| {
                    let name = dump.name_of_copy(&entry.key, *slot);
                    let is_same = |old: &mut Rc<KeyCopy>| old.name == name;
                    let old = old_copies.extract_if(.., is_same).next();
                    let copy = old.filter(|old| Rc::ptr_eq(&old.node, node));
                    let copy = copy.unwrap_or_else(|| KeyCopy::new(name, node.clone()));
                    self.place(&copy, &dump);
                    copy
                });
                self.copies.replace(copies.collect());
            }
        }
        old_copies.iter().for_each(|old| old.remove(&entry.spreader.plain));

        // Early enough for the next version to be ready before this one lapses.
        let period = entry.spreader.settings().hot_keys.max_staleness.min(TIME_TO_LIVE / 2) * 3 / 4;
        let version = Version { renew_at: validity.began + period, validity };
        if self.version.replace(Some(version)).is_some() {
            entry.end_validity(State::Lapsed, Instant::now());
        }
        // Three commands read the original; each copy takes one to make and one to remove.
        entry.owe((3 + 2 * holders.len()) * READS_PER_COMMAND + size / BYTES_PER_READ);
    }

    /// Each copy has its own task, so that a slow master holds up no other.
    fn place(self: &Rc<Self>, copy: &Rc<KeyCopy>, dump: &Rc<Dump>) {
        if copy.is_being_placed.replace(true) {
            return;
        }
        let (this, copy, dump) = (self.clone(), copy.clone(), dump.clone());
        spawn_local(async move {
            let spreader = &this.entry.spreader;
            let outcome = copy.place(&spreader.plain, &spreader.registry.copies, &dump).await;
            copy.is_being_placed.set(false);
            copy.is_present.set(outcome.is_ok());
            match outcome {
                Ok(()) => this.entry.succeed(),
                Err(obstacle) => this.entry.note(obstacle),
            }
        });
    }
}

/// `None` if the key is missing. Its size is asked first, as dumping a huge one stalls its master.
async fn dump(validity: &Validity, copies: usize) -> Result<Option<Dump>, Obstacle> {
    let (key, spreader) = (&*validity.key, &validity.spreader);
    let limit = spreader.settings().hot_keys.max_value;
    let size = match try_join(validity.register(), validity.size()).await? {
        ((), None) => return Ok(None),
        ((), Some(size)) if size > limit => return Err(Obstacle::TooLarge),
        ((), Some(size)) => size,
    };
    // The dump travels on shared links, which a node would end.
    if spreader.cluster().client_memory().is_some_and(|limit| size > limit / 2) {
        return Err(Obstacle::Failed(OVER_BUFFER_LIMIT.into()));
    }
    let capacity = async || spreader.settings().clients.memory_limit / DUMP_PARTS;
    let share = spreader.registry.dumps.take(size, capacity).await;
    // Each copy's request holds the dump again until it is answered.
    let reservation = spreader.registry.budget.reserve(size * (1 + copies)).await;
    if validity.first_field_expiry().await?.is_some() {
        return Err(Obstacle::FieldsExpire);
    }
    let payload = validity.ask(&[b"DUMP", key]).await?;
    // The size of a collection was only an estimate.
    match payload.as_bytes() {
        Some(bytes) if bytes.len() > limit => Err(Obstacle::TooLarge),
        Some(_) => Ok(Some(Dump::new(payload, size, Some((share, reservation))).await)),
        None => Ok(None),
    }
}
