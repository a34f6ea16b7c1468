//! What one client subscribes to, and the six commands that change it.
//!
//! A command takes effect when it is read, without waiting for those before it: clients such as
//! Celery do not await the confirmation, and count on the subscription right away. Only its reply
//! waits for the nodes. One with very many names takes effect over several turns.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::{Rc, Weak};

use bytes::Bytes;
use tokio::time::timeout;

use super::account::Account;
use super::events::names::is_about_fields;
use super::gate::{Gate, Recipient, SharedRecipient};
use super::hub::Hub;
use super::topic::{Family, Topic};
use super::topics::{ActiveTopic, Topics};
use crate::cluster::Failure;
use crate::net::{AT_ONCE, Pressure, Turn, in_turns};
use crate::resp::{Protocol, Reply, RespWrite};

/// What a subscription takes beside four copies of its name, if no other client shares the topic.
const MEMBER_OVERHEAD: usize = 2048;
/// The same if one does.
const SHARED_MEMBER_OVERHEAD: usize = 128;

/// A client's next command waits while those before it have so many names to confirm.
const MAX_UNCONFIRMED: usize = 2 * AT_ONCE;

/// Dropping it ends them all.
pub struct Subscriptions {
    topics: Rc<Topics>,
    client: SharedRecipient,
    memory: Rc<Account>,
    /// A command has not taken effect for all of its names yet.
    is_busy: Cell<bool>,
    unconfirmed: Cell<usize>,
    /// By family.
    held: RefCell<[BTreeMap<Bytes, Member>; 3]>,
    /// Ended subscriptions that still take the messages that were on their way.
    leaving: RefCell<BTreeMap<Topic, Member>>,
}

/// A place among a topic's subscribers.
struct Member {
    active: Rc<ActiveTopic>,
    gate: Rc<Gate>,
    memory: Rc<Account>,
    bytes: usize,
}

/// A command that has taken effect and has yet to be answered.
pub struct Change {
    subscriptions: Rc<Subscriptions>,
    is_subscribe: bool,
    protocol: Protocol,
    family: Family,
    /// The names that are still to be dealt with: their bytes, and the length of each.
    rest: (Bytes, VecDeque<usize>),
    /// What it adds to the client's unconfirmed names.
    weight: usize,
    topics: Vec<Rc<ActiveTopic>>,
    gate: Rc<Gate>,
    confirmations: Vec<u8>,
}

impl Subscriptions {
    pub fn new(hub: Rc<Hub>, client: Weak<dyn Recipient>) -> Rc<Self> {
        let client = Rc::new(RefCell::new(Some(client)));
        let memory = Rc::new(Account::new(&hub.topics.feeds.registry.budget));
        let (topics, (is_busy, unconfirmed, held, leaving)) =
            (hub.topics.clone(), Default::default());
        Rc::new(Self { topics, client, memory, is_busy, unconfirmed, held, leaving })
    }

    /// While this is so, no other command may begin.
    pub fn is_busy(&self) -> bool {
        self.is_busy.get() || self.unconfirmed.get() >= MAX_UNCONFIRMED
    }

    pub fn count(&self, family: Family) -> usize {
        self.held.borrow()[family as usize].len()
    }

    pub fn confirmed_names(&self, family: Family) -> Vec<Bytes> {
        let held = &self.held.borrow()[family as usize];
        held.iter()
            .filter(|(_, member)| member.gate.is_open())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn subscribe(
        self: &Rc<Self>,
        protocol: Protocol,
        family: Family,
        names: &[&[u8]],
    ) -> Change {
        self.begin_change(true, protocol, family, pack(names.iter().copied()))
    }

    /// Without names, ends all subscriptions of the family.
    pub fn unsubscribe(
        self: &Rc<Self>,
        protocol: Protocol,
        family: Family,
        names: &[&[u8]],
    ) -> Change {
        let names = match names {
            [] => pack(self.held.borrow()[family as usize].keys().map(|name| &name[..])),
            names => pack(names.iter().copied()),
        };
        let mut change = self.begin_change(false, protocol, family, names);
        if change.confirmations.is_empty() {
            change.confirm(None);
        }
        change
    }

    fn begin_change(
        self: &Rc<Self>,
        is_subscribe: bool,
        protocol: Protocol,
        family: Family,
        rest: (Bytes, VecDeque<usize>),
    ) -> Change {
        let memory = Account::new(&self.topics.feeds.registry.budget);
        let weight = rest.1.len().max(1);
        self.unconfirmed.update(|count| count + weight);
        let mut change = Change {
            weight,
            subscriptions: self.clone(),
            is_subscribe,
            protocol,
            family,
            rest,
            topics: Vec::new(),
            gate: Gate::closed(&self.client, memory, !is_subscribe),
            confirmations: Vec::new(),
        };
        (0..AT_ONCE).take_while(|_| change.take_next_name()).for_each(drop);
        self.is_busy.set(!change.rest.1.is_empty());
        change
    }

    fn join(&self, active: &Rc<ActiveTopic>, gate: &Rc<Gate>) -> Member {
        let overhead =
            if active.subscribers.is_empty() { MEMBER_OVERHEAD } else { SHARED_MEMBER_OVERHEAD };
        let bytes = 4 * active.subscribers.topic.name.len() + overhead;
        self.memory.add(bytes);
        active.subscribers.add(gate);
        Member { active: active.clone(), gate: gate.clone(), memory: self.memory.clone(), bytes }
    }

    /// Ends a subscription, if it is still the one that was made with this gate.
    fn leave(&self, topic: &Topic, gate: &Rc<Gate>) {
        let is_own = |member: &Member| Rc::ptr_eq(&member.gate, gate);
        let held = &mut self.held.borrow_mut()[topic.family as usize];
        if held.get(&topic.name).is_some_and(is_own) {
            held.remove(&topic.name);
        } else if self.leaving.borrow().get(topic).is_some_and(is_own) {
            self.leaving.borrow_mut().remove(topic);
        }
    }
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        self.client.take();
        let held = self.held.take().into_iter().flat_map(BTreeMap::into_values);
        in_turns(held.chain(self.leaving.take().into_values()), drop);
    }
}

fn pack<'a>(names: impl Iterator<Item = &'a [u8]>) -> (Bytes, VecDeque<usize>) {
    let mut bytes = Vec::new();
    let lengths = names.inspect(|name| bytes.extend_from_slice(name)).map(<[u8]>::len).collect();
    (bytes.into(), lengths)
}

impl Change {
    pub fn is_subscribe(&self) -> bool {
        self.is_subscribe
    }

    /// Returns the confirmations, and the messages that go after those of a subscription or before
    /// the others. Queue them without awaiting. After an error, the subscription is undone.
    pub async fn finish(mut self) -> Result<(Reply, Vec<u8>), Reply> {
        let mut turn = Turn::begin();
        while !self.is_over_budget() && self.take_next_name() {
            turn.pass_if_over().await;
        }
        if !self.rest.1.is_empty() || self.is_over_budget() {
            self.leave_all().await;
            return Err(Reply::error(
                "OOM slotmux: there is no room for more subscriptions in clients.memory_limit",
            ));
        } else if self.is_subscribe {
            if let Err(error) = self.take_hold().await {
                self.leave_all().await;
                return Err(error);
            }
        } else {
            self.let_go().await;
        }
        self.subscriptions.topics.feeds.registry.markers.settle().await;
        Ok((Reply::from_raw(std::mem::take(&mut self.confirmations)), self.gate.open()))
    }

    fn is_over_budget(&self) -> bool {
        self.is_subscribe && self.subscriptions.memory.is_full(usize::MAX, Pressure::Over)
    }

    /// Returns whether there was one.
    fn take_next_name(&mut self) -> bool {
        let Some(length) = self.rest.1.pop_front() else { return false };
        let (name, all) = (self.rest.0.split_to(length), &self.subscriptions);
        if self.is_subscribe {
            let active = all.topics.activate(Topic::new(self.family, &name));
            let topic = &active.subscribers.topic;
            all.leaving.borrow_mut().remove(topic);
            all.held.borrow_mut()[self.family as usize]
                .entry(topic.name.clone())
                .or_insert_with(|| all.join(&active, &self.gate));
            self.topics.push(active);
        } else {
            let member = all.held.borrow_mut()[self.family as usize].remove(&name);
            // Behind a gate that is still closed, the user's rights are not known yet.
            if let Some(Member { active, .. }) = &member.filter(|member| member.gate.is_open()) {
                let topic = active.subscribers.topic.clone();
                all.leaving.borrow_mut().insert(topic, all.join(active, &self.gate));
                self.topics.push(active.clone());
            }
        }
        all.is_busy.set(!self.rest.1.is_empty());
        self.confirm(Some(&name));
        true
    }

    /// Waits until every later message is sure to arrive.
    async fn take_hold(&self) -> Result<(), Reply> {
        let mut topics = self.topics.iter().map(|active| &active.subscribers.topic);
        if topics.any(|topic| topic.family != Family::Shard && is_about_fields(&topic.name)) {
            return Err(Reply::error(
                "ERR slotmux: notifications about hash fields are not supported",
            ));
        }
        let all = &self.subscriptions.topics;
        let settings = &all.feeds.cluster.discovery.dialer().settings;
        match timeout(settings.hold.max(settings.timeout), all.place(&self.topics)).await {
            Ok(Ok(())) if self.gate.has_overflowed() => Err(Reply::error(
                "ERR slotmux: too many messages came before the nodes had confirmed",
            )),
            Ok(placed) => placed.map_err(|refusal| {
                Reply::error(format!(
                    "ERR slotmux: a node refused to subscribe: {}",
                    refusal.text()
                ))
            }),
            Err(_) => {
                let reason = "no node that carries the channel can be reached".into();
                Err(all
                    .feeds
                    .cluster
                    .count(Failure::HoldExpired { hold: settings.hold, reason })
                    .into())
            }
        }
    }

    async fn let_go(&mut self) {
        let (mut feeds, mut turn) = (HashMap::new(), Turn::begin());
        for active in &self.topics {
            if let Some(relay) = active.relay() {
                relay.settled().await;
            }
            feeds.extend(active.feeds().map(|feed| (Rc::as_ptr(&feed), feed)));
            turn.pass_if_over().await;
        }
        let (all, feeds) = (self.subscriptions.topics.clone(), Vec::from_iter(feeds.into_values()));
        all.catch_up(&feeds).await;
        for active in &self.topics {
            active.report_losses();
            turn.pass_if_over().await;
        }
        self.leave_all().await;
        if let Some(client) = self.gate.client_if_owed().filter(|_| self.gate.has_overflowed()) {
            client.upgrade().inspect(|client| client.disconnect());
        }
        // From here on the nodes do not count an upstream that this client was the last to need.
        all.catch_up(&feeds).await;
    }

    async fn leave_all(&mut self) {
        let mut turn = Turn::begin();
        while let Some(active) = self.topics.pop() {
            self.subscriptions.leave(&active.subscribers.topic, &self.gate);
            drop(active);
            turn.pass_if_over().await;
        }
    }

    fn confirm(&mut self, name: Option<&[u8]>) {
        let (protocol, family) = (self.protocol, self.family);
        let (out, count) =
            (&mut self.confirmations, |family| self.subscriptions.count(family) as i64);
        out.put_push(protocol, 3);
        out.put_bulk(if self.is_subscribe { family.subscribe() } else { family.unsubscribe() });
        match name {
            Some(name) => out.put_bulk(name),
            None => out.put_null(protocol),
        }
        out.put_integer(match family {
            Family::Shard => count(Family::Shard),
            _ => count(Family::Channel) + count(Family::Pattern),
        });
    }
}

/// A subscription that was not finished is undone.
impl Drop for Change {
    fn drop(&mut self) {
        self.subscriptions.unconfirmed.update(|count| count - self.weight);
        if !self.rest.1.is_empty() {
            self.subscriptions.is_busy.set(false);
        }
        if !self.gate.is_open() {
            let (all, gate) = (self.subscriptions.clone(), self.gate.clone());
            let undo = move |it: Rc<ActiveTopic>| all.leave(&it.subscribers.topic, &gate);
            in_turns(std::mem::take(&mut self.topics), undo);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.active.subscribers.remove(&self.gate);
        self.memory.subtract(self.bytes);
    }
}
