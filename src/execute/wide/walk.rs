//! Finds every key of some slots, also while they move.
//!
//! A pass reads the slots from the masters that hold them, between two surveys. A slot whose
//! holders differ between the surveys is read again, with a few others at a time, so that it need
//! stay in place only for a moment. A key that exists all along is found at least once.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use crate::cluster::{Gateway, Hold, Node, Query, Refusal, Survey, is_denial};
use crate::keyspace::{SLOT_COUNT, Slot, slot_of};
use crate::resp::Reply;

const PAGE_KEYS: &[u8] = b"1000";
/// Up to this many slots are listed one by one. For more, the whole master is scanned.
const FEW_SLOTS: usize = 256;
/// Where slots cannot be listed, this many share the cost of a scan.
const SCANNED_SLOTS: usize = 1024;
/// How many listings a master is given at once.
const LISTED_TOGETHER: usize = 32;
/// A slot with more keys would stall its master if it were listed, so it is found by a scan.
const LISTED_KEYS: usize = 100_000;

/// Some stored keys, which include all that fit the walk's pattern.
pub struct Page {
    pub master: Rc<Node>,
    pub keys: Vec<Bytes>,
    /// Their slots have been read before.
    pub is_repeat: bool,
}

/// Takes each page, or ends the walk with `Err`.
pub trait Visitor: AsyncFn(Page) -> Result<(), Reply> {}

impl<T: AsyncFn(Page) -> Result<(), Reply>> Visitor for T {}

enum Stop {
    Refused(Refusal),
    /// The node does not offer this way of finding keys.
    Denied(Reply),
    Failed(Reply),
}

pub struct Walk {
    gateway: Rc<Gateway>,
    /// The latest.
    survey: Survey,
    pattern: Option<Vec<u8>>,
    cannot_list: Cell<bool>,
    examined: Cell<usize>,
    is_repeating: bool,
}

pub fn all_slots() -> Vec<Slot> {
    (0..SLOT_COUNT as Slot).collect()
}

impl Walk {
    /// `pattern` is for stored names.
    pub fn new(gateway: Rc<Gateway>, survey: Survey, pattern: Option<Vec<u8>>) -> Self {
        let (cannot_list, examined) = Default::default();
        Self { gateway, survey, pattern, cannot_list, examined, is_repeating: false }
    }

    /// About how many keys the masters have gone through.
    pub fn examined(&self) -> usize {
        self.examined.get()
    }

    /// How many slots are best read at a time, if `wanted` would do.
    pub fn stride(&self, wanted: usize) -> usize {
        if self.cannot_list.get() { SCANNED_SLOTS } else { wanted.min(FEW_SLOTS) }
    }

    pub async fn over(&mut self, slots: Vec<Slot>, visit: &impl Visitor) -> Result<(), Reply> {
        if slots.is_empty() {
            return Ok(());
        }
        self.is_repeating = false;
        let (mut left, _) = self.pass(slots, visit).await?;
        self.is_repeating = true;
        while !left.is_empty() {
            let mut slots = left.split_off(left.len().saturating_sub(self.stride(FEW_SLOTS)));
            let mut hold = Hold::new(&self.gateway.cluster);
            loop {
                let obstacle;
                (slots, obstacle) = self.pass(slots, visit).await?;
                match obstacle {
                    Some(refusal) => hold.wait_for(&refusal).await?,
                    None if slots.is_empty() => break,
                    None => hold.pause("slots keep moving").await?,
                }
                // What moved during the pause must not spoil the next pass.
                self.survey = self.gateway.cluster.survey().await?;
            }
        }
        Ok(())
    }

    /// Returns the slots that must be read again, and a master's refusal if that is why.
    async fn pass(
        &mut self,
        mut slots: Vec<Slot>,
        visit: &impl Visitor,
    ) -> Result<(Vec<Slot>, Option<Refusal>), Reply> {
        let (mut is_unread, mut obstacle) = (vec![false; SLOT_COUNT], None);
        // A key that leaves its source before it is seen there is at the importer by its turn.
        for turn in 0.. {
            let mut shares = vec![Vec::new(); self.survey.masters.len()];
            for slot in &slots {
                self.survey.holders(*slot).get(turn).inspect(|index| shares[**index].push(*slot));
            }
            let mut shares = Vec::from_iter(self.survey.masters.iter().zip(shares));
            shares.retain(|(_, share)| !share.is_empty());
            if shares.is_empty() {
                break;
            }
            let reads = shares.iter().map(async |(master, share)| {
                match self.read(master, share, visit).await {
                    Ok(()) => Ok(None),
                    Err(Stop::Refused(refusal)) => Ok(Some((share, refusal))),
                    Err(Stop::Denied(error) | Stop::Failed(error)) => Err(error),
                }
            });
            for (share, refusal) in try_join_all(reads).await?.into_iter().flatten() {
                share.iter().for_each(|slot| is_unread[usize::from(*slot)] = true);
                obstacle = Some(refusal);
            }
        }
        let after = self.gateway.cluster.survey().await?;
        slots.retain(|it| is_unread[usize::from(*it)] || !self.survey.still_holds(&after, *it));
        self.survey = after;
        Ok((slots, obstacle))
    }

    /// Either way of reading stands in for the other, as a node may lack one.
    async fn read(
        &self,
        master: &Rc<Node>,
        slots: &[Slot],
        visit: &impl Visitor,
    ) -> Result<(), Stop> {
        if slots.len() > FEW_SLOTS || self.cannot_list.get() {
            return match self.scan(master, slots, visit).await {
                Err(Stop::Denied(error)) => {
                    match self.list(master, slots, u32::MAX as usize, visit).await {
                        Err(Stop::Denied(_)) => Err(Stop::Denied(error)),
                        result => result.map(drop),
                    }
                }
                result => result,
            };
        }
        let large = match self.list(master, slots, LISTED_KEYS, visit).await {
            Err(Stop::Denied(_)) => {
                self.cannot_list.set(true);
                slots.to_vec()
            }
            result => result?,
        };
        if large.is_empty() { Ok(()) } else { self.scan(master, &large, visit).await }
    }

    async fn scan(
        &self,
        master: &Rc<Node>,
        slots: &[Slot],
        visit: &impl Visitor,
    ) -> Result<(), Stop> {
        let (mut is_wanted, mut cursor) = (vec![false; SLOT_COUNT], 0);
        slots.iter().for_each(|slot| is_wanted[usize::from(*slot)] = true);
        loop {
            let query = scan_query(cursor, self.pattern.as_deref(), &[b"COUNT", PAGE_KEYS]);
            let page = self.ask(master, query).await?;
            let (next, mut keys) = split_page(page).map_err(Stop::Failed)?;
            keys.retain(|key| is_wanted[usize::from(slot_of(key))]);
            // A pattern hides how many keys the node looked at.
            self.examined.update(|count| count + if next == 0 { 0 } else { 1000 });
            self.hand_over(master, keys, visit).await?;
            if next == 0 {
                return Ok(());
            }
            cursor = next;
        }
    }

    /// Returns the slots that it left out for having `limit` keys or more.
    async fn list(
        &self,
        master: &Rc<Node>,
        slots: &[Slot],
        limit: usize,
        visit: &impl Visitor,
    ) -> Result<Vec<Slot>, Stop> {
        let mut large = Vec::new();
        for slots in slots.chunks(LISTED_TOGETHER) {
            let replies = slots.iter().map(|slot| self.ask(master, listing(*slot, limit)));
            let mut keys = Vec::new();
            for (slot, reply) in slots.iter().zip(join_all(replies).await) {
                let listed = Vec::from_iter(reply?.elements().filter_map(|key| key.to_bytes()));
                if listed.len() < limit { keys.extend(listed) } else { large.push(*slot) }
            }
            for keys in keys.chunks(1000) {
                self.hand_over(master, keys.to_vec(), visit).await?;
            }
        }
        Ok(large)
    }

    async fn ask(&self, master: &Rc<Node>, query: Query) -> Result<Reply, Stop> {
        let reply = read_from(&self.gateway, master, &query).await.map_err(Stop::Refused)?;
        let stop =
            |error| if is_denial(&error) { Stop::Denied(error) } else { Stop::Failed(error) };
        reply.into_result().map_err(stop)
    }

    async fn hand_over(
        &self,
        master: &Rc<Node>,
        keys: Vec<Bytes>,
        visit: &impl Visitor,
    ) -> Result<(), Stop> {
        self.examined.update(|count| count + keys.len());
        let page = Page { master: master.clone(), keys, is_repeat: self.is_repeating };
        visit(page).await.map_err(Stop::Failed)
    }
}

pub fn listing(slot: Slot, limit: usize) -> Query {
    Query::read(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), &limit.to_string()])
}

pub fn scan_query(cursor: u64, pattern: Option<&[u8]>, options: &[&[u8]]) -> Query {
    let cursor = cursor.to_string();
    let mut args = vec![b"SCAN", cursor.as_bytes()];
    args.extend(pattern.into_iter().flat_map(|pattern| [&b"MATCH"[..], pattern]));
    Query::read(&[&args, options].concat())
}

/// A node's reply to SCAN, as its next cursor and its keys.
pub fn split_page(page: Reply) -> Result<(u64, Vec<Bytes>), Reply> {
    let mut parts = page.into_result()?.elements();
    let cursor = parts.next().and_then(|cursor| cursor.text().parse().ok());
    let (cursor, keys) = cursor
        .zip(parts.next())
        .ok_or_else(|| Reply::refusal("a node gave an unexpected reply to SCAN"))?;
    Ok((cursor, keys.elements().filter_map(|key| key.to_bytes()).collect()))
}

/// One attempt to read from a node. `Err` is an obstacle that may pass.
pub async fn read_from(
    gateway: &Rc<Gateway>,
    node: &Rc<Node>,
    query: &Query,
) -> Result<Reply, Refusal> {
    gateway.ask(node, query, false).await.or_refusal(node)
}
