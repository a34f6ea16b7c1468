//! Gives each gather and move the memory that it needs, on the nodes and in the proxy, in turn.
//!
//! Small work has a line of its own and asks no node: a link carries its values one at a time, and
//! the link's window bounds the dumps. Large work takes a share of each node in the order of their
//! ids, and then of the proxy's budget. Nobody asks while holding room, so no wait is circular.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::scratch::scratch_key;
use crate::cluster::{Failure, Gateway, Headroom, Node, Outcome, Query, Share, Waited};
use crate::execute::{Context, Reservation, Services};
use crate::keyspace::Slot;
use crate::resp::Reply;

const SMALL: usize = 256 << 10;
/// What one proxy's work may take of a node that has no limits.
const NODE_CAPACITY: usize = 256 << 20;
/// How many large commands a node works for at a time. Each borrows connections.
const COMMANDS_PER_NODE: usize = 16;
/// Small work may take one part in so many of `clients.memory_limit`.
const SMALL_PARTS: usize = 4;
/// A line that has moved within this time is only long, and is not given up.
const STANDSTILL: Duration = Duration::from_secs(1);
/// A node may be full only for a moment, with another proxy's work or with values not yet freed.
const LOOKS: u32 = 3;
const LOOK_PAUSE: Duration = Duration::from_millis(25);

/// The bytes that one command has a node hold.
#[derive(Clone, Copy)]
pub struct Need {
    pub slot: Slot,
    pub expected: usize,
    /// With less than this free, the command is refused.
    pub least: usize,
    /// The node only dumps, which it does even when it is full.
    pub is_source: bool,
}

pub enum MemoryError {
    /// A node cannot spare the memory, which another may.
    Full(Reply),
    Other(Reply),
}

impl From<Reply> for MemoryError {
    fn from(error: Reply) -> Self {
        Self::Other(error)
    }
}

impl From<MemoryError> for Reply {
    fn from(error: MemoryError) -> Self {
        let (MemoryError::Full(error) | MemoryError::Other(error)) = error;
        error
    }
}

/// Held until the values have been used.
pub struct MemoryPermit {
    services: Arc<Services>,
    locks: Vec<NodeLock>,
    shares: Vec<Share>,
    /// That of large work. Small work is charged without waiting behind it.
    reservation: Option<Reservation>,
    charged: usize,
    /// The node that loads the values, and what it had to spare.
    home: Option<(Rc<Node>, Headroom)>,
    /// Some node has less to spare than the command was expected to take.
    pub is_tight: bool,
}

/// The most bytes that count as small.
pub fn small_size(context: &Context) -> usize {
    context.cluster().client_memory().map_or(SMALL, |limit| SMALL.min(limit / 4))
}

/// Waits out a migration of the slot, which large work must not do while it holds memory.
pub async fn wait_until_settled(context: &Context, slot: Slot) -> Result<(), Reply> {
    // Neither side of a migration serves two missing keys.
    let [one, other] = ["one", "other"].map(|name| scratch_key(slot, name));
    context.own_gateway().run(slot, &Query::exists([&one[..], &other])).await?;
    Ok(())
}

impl MemoryPermit {
    /// For a command that copies `size` bytes, and has the proxy hold `held`.
    pub async fn take(
        context: &Context,
        size: usize,
        held: usize,
        needs: impl Iterator<Item = Need>,
    ) -> Result<Self, MemoryError> {
        let services = &context.executor.services;
        let mut permit = Self::empty(services);
        if size <= small_size(context) {
            let capacity = async || context.settings().clients.memory_limit / SMALL_PARTS;
            let share = services.across.small.take(held, capacity);
            permit.shares.push(in_time(context, "clients.memory_limit", share).await?);
            permit.charged = held;
            services.budget.charge(held as i64);
            return Ok(permit);
        }
        let needs = by_node(context, needs);
        for look in 1..=LOOKS {
            match permit.take_nodes(context, &needs).await {
                Err(MemoryError::Full(_)) if look < LOOKS => permit = Self::empty(services),
                Err(error) => return Err(error),
                Ok(()) => break,
            }
            sleep(LOOK_PAUSE).await;
        }
        let reservation = services.budget.reserve(held);
        permit.reservation = Some(in_time(context, "clients.memory_limit", reservation).await?);
        Ok(permit)
    }

    fn empty(services: &Arc<Services>) -> Self {
        let (locks, shares, reservation, charged, home, is_tight) = Default::default();
        Self { services: services.clone(), locks, shares, reservation, charged, home, is_tight }
    }

    async fn take_nodes(
        &mut self,
        context: &Context,
        needs: &[(Rc<Node>, Need)],
    ) -> Result<(), MemoryError> {
        let (gateway, limit) = (context.own_gateway(), context.cluster().client_memory());
        let ceiling = limit.map_or(NODE_CAPACITY, |limit| NODE_CAPACITY.min(limit / 2));
        for (node, need) in needs {
            let seen = Cell::new(Headroom { most: 0, share: 0, evicts: false });
            let capacity = async || {
                seen.set(Headroom::of(&gateway, node).await);
                seen.get().share.min(ceiling)
            };
            let account = context.services().across.nodes.of(node);
            let share = account.take(need.expected.max(ceiling / COMMANDS_PER_NODE), capacity);
            let what = format!("the memory of node {}", node.address);
            self.shares.push(in_time(context, &what, share).await?);
            let mut headroom = seen.get();
            if need.expected > headroom.most / 2 && (headroom.evicts || !need.is_source) {
                self.locks.extend(in_time(context, &what, NodeLock::wait(&gateway, node)).await?);
                headroom = settled_headroom(&gateway, node, need.expected).await;
            }
            if need.least > headroom.most && (headroom.evicts || !need.is_source) {
                return Err(MemoryError::Full(too_full(node, need.least, headroom)));
            }
            self.is_tight |= need.expected > headroom.share.min(ceiling);
            if !need.is_source {
                self.home = Some((node.clone(), headroom));
            }
        }
        Ok(())
    }

    pub fn is_large(&self) -> bool {
        self.reservation.is_some()
    }

    /// Corrects what the proxy holds, without waiting.
    pub fn resize(&mut self, held: usize) {
        match &mut self.reservation {
            Some(reservation) => reservation.resize(held),
            None => {
                let before = std::mem::replace(&mut self.charged, held);
                self.services.budget.charge(held as i64 - before as i64);
            }
        }
    }

    /// Fails if the node that loads the values cannot spare so many bytes.
    pub fn check_home(&self, bytes: usize) -> Result<(), MemoryError> {
        match &self.home {
            Some((node, headroom)) if bytes > headroom.most => {
                Err(MemoryError::Full(too_full(node, bytes, *headroom)))
            }
            _ => Ok(()),
        }
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        self.services.budget.charge(-(self.charged as i64));
        if self.is_large() {
            self.services.across.vacated.fetch_add(1, Relaxed);
        }
    }
}

/// The nodes of which much is needed, in the order of their ids.
fn by_node(context: &Context, needs: impl Iterator<Item = Need>) -> Vec<(Rc<Node>, Need)> {
    let mut nodes = BTreeMap::<_, (_, Need)>::new();
    for need in needs {
        let Some(node) = context.cluster().owner(need.slot) else { continue };
        let entry = nodes.entry(node.id.clone()).and_modify(|(_, sum)| {
            sum.expected += need.expected;
            // Dumps can be read one at a time, and all are gone before any is loaded.
            sum.least = sum.least.max(need.least);
            sum.is_source &= need.is_source;
        });
        entry.or_insert((node, need));
    }
    let small = small_size(context);
    nodes.into_values().filter(|(_, need)| need.expected > small).collect()
}

/// Gives up when the request's `cluster.hold` is over and the line stands still.
async fn in_time<T>(
    context: &Context,
    what: &str,
    turn: impl Future<Output = T>,
) -> Result<T, Reply> {
    let (began, hold) = (Instant::now(), context.settings().cluster.hold);
    let (mut turn, left) = (pin!(turn), hold.saturating_sub(Waited::so_far()));
    let vacated = &context.services().across.vacated;
    let mut watch = left.saturating_sub(STANDSTILL);
    loop {
        let before = vacated.load(Relaxed);
        if let Ok(taken) = timeout(watch, &mut turn).await {
            Waited::add(began.elapsed());
            return Ok(taken);
        }
        if began.elapsed() >= left.max(STANDSTILL) && vacated.load(Relaxed) == before {
            let reason = format!("other commands are using all that it may take of {what}").into();
            return Err(context.cluster().count(Failure::HoldExpired { hold, reason }).into());
        }
        watch = STANDSTILL;
    }
}

/// A node frees the values of the command before in the background, so this waits while it gains.
async fn settled_headroom(gateway: &Rc<Gateway>, node: &Rc<Node>, wanted: usize) -> Headroom {
    let mut headroom = Headroom::of(gateway, node).await;
    while headroom.most < wanted {
        sleep(LOOK_PAUSE).await;
        let before = std::mem::replace(&mut headroom, Headroom::of(gateway, node).await);
        if headroom.most < before.most + SMALL {
            break;
        }
    }
    headroom
}

fn too_full(node: &Node, bytes: usize, headroom: Headroom) -> Reply {
    Reply::error(format!(
        "OOM slotmux: the command did not run: copying between slots would take {bytes} bytes on \
         node {}, which can spare {}; raise its maxmemory, or give the keys one hash tag or a pin",
        node.address, headroom.most
    ))
}

/// The milliseconds after which the lock of a proxy that has died is free.
const LIFETIME: &[u8] = b"10000";
/// The milliseconds before each try, the first too, so that no proxy keeps the lock to itself.
const PAUSE: std::ops::Range<u64> = 1..20;

/// Makes proxies take turns at a node, for commands of which two could fill it. No result depends
/// on it: a lock that expires or cannot be set only risks an eviction.
struct NodeLock {
    gateway: Rc<Gateway>,
    node: Rc<Node>,
    key: Vec<u8>,
}

impl NodeLock {
    /// `None` if the node will not note it.
    pub async fn wait(gateway: &Rc<Gateway>, node: &Rc<Node>) -> Option<Self> {
        let key = scratch_key(gateway.cluster.first_slot_of(node)?, "turn");
        let claim = Query::write(&[&b"SET"[..], &key, b"", b"NX", b"PX", LIFETIME]);
        loop {
            sleep(Duration::from_millis(fastrand::u64(PAUSE))).await;
            match gateway.ask(node, &claim, false).await {
                Outcome::Replied(reply) if reply.is_null() => {}
                Outcome::Replied(reply) if !reply.is_error() => {
                    return Some(Self { gateway: gateway.clone(), node: node.clone(), key });
                }
                _ => return None,
            }
        }
    }
}

impl Drop for NodeLock {
    fn drop(&mut self) {
        drop(self.gateway.ask(&self.node, &Query::write(&[&b"DEL"[..], &self.key]), false));
    }
}
