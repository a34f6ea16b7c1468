//! What one client subscribes to, and the six commands that change it.
//!
//! A command takes effect when it is read, without waiting for those before it: clients such as
//! Celery do not await the confirmation, and count on the subscription right away. Only its reply
//! waits for the nodes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use tokio::time::timeout;

use super::Hub;
use super::audience::Recipient;
use super::event_names::is_about_fields;
use super::gate::Gate;
use super::hub::{Interest, feeds_of};
use super::topic::{Family, Topic};
use crate::cluster::Failure;
use crate::resp::{Protocol, Reply, RespWrite};

/// Dropping it ends them all.
pub struct Subscriptions {
    hub: Rc<Hub>,
    client: Weak<dyn Recipient>,
    /// By family.
    held: RefCell<[HashMap<Bytes, Seat>; 3]>,
    /// Ended subscriptions that still take the messages that were on their way.
    leaving: RefCell<HashMap<Topic, Seat>>,
}

/// A place in a topic's audience.
struct Seat {
    interest: Rc<Interest>,
    gate: Rc<Gate>,
}

/// A command that has taken effect and has yet to be answered.
pub struct Change {
    subscriptions: Rc<Subscriptions>,
    is_subscribe: bool,
    interests: Vec<Rc<Interest>>,
    gate: Rc<Gate>,
    confirmations: Vec<u8>,
}

impl Subscriptions {
    pub fn new(hub: Rc<Hub>, client: Weak<dyn Recipient>) -> Rc<Self> {
        Rc::new(Self { hub, client, held: RefCell::default(), leaving: RefCell::default() })
    }

    pub fn count(&self, family: Family) -> usize {
        self.held.borrow()[family as usize].len()
    }

    pub fn confirmed_names(&self, family: Family) -> Vec<Bytes> {
        let held = &self.held.borrow()[family as usize];
        held.iter().filter(|(_, seat)| seat.gate.is_open()).map(|(name, _)| name.clone()).collect()
    }

    pub fn subscribe(
        self: &Rc<Self>,
        protocol: Protocol,
        family: Family,
        names: &[&[u8]],
    ) -> Change {
        let mut change = self.begin_change(true);
        for name in names {
            let interest = self.hub.interest(Topic::new(family, name));
            let topic = &interest.audience.topic;
            self.leaving.borrow_mut().remove(topic);
            self.held.borrow_mut()[family as usize]
                .entry(topic.name.clone())
                .or_insert_with(|| Seat::take(&interest, &change.gate));
            change.confirm(protocol, family, Some(name));
            change.interests.push(interest);
        }
        change
    }

    /// Without names, ends all subscriptions of the family.
    pub fn unsubscribe(
        self: &Rc<Self>,
        protocol: Protocol,
        family: Family,
        names: &[&[u8]],
    ) -> Change {
        let mut change = self.begin_change(false);
        let every_name = || self.held.borrow()[family as usize].keys().cloned().collect();
        let all: Vec<_> = if names.is_empty() { every_name() } else { Vec::new() };
        for name in names.iter().copied().chain(all.iter().map(|name| &name[..])) {
            let seat = self.held.borrow_mut()[family as usize].remove(name);
            // Behind a gate that is still closed, the user's rights are not known yet.
            if let Some(Seat { interest, .. }) = &seat.filter(|seat| seat.gate.is_open()) {
                let topic = interest.audience.topic.clone();
                self.leaving.borrow_mut().insert(topic, Seat::take(interest, &change.gate));
                change.interests.push(interest.clone());
            }
            change.confirm(protocol, family, Some(name));
        }
        if change.confirmations.is_empty() {
            change.confirm(protocol, family, None);
        }
        change
    }

    fn begin_change(self: &Rc<Self>, is_subscribe: bool) -> Change {
        Change {
            subscriptions: self.clone(),
            is_subscribe,
            interests: Vec::new(),
            gate: Gate::closed(&self.client, !is_subscribe),
            confirmations: Vec::new(),
        }
    }
}

impl Change {
    pub fn is_subscribe(&self) -> bool {
        self.is_subscribe
    }

    /// Returns the confirmations, and the messages that go after those of a subscription or before
    /// the others. Queue them without awaiting. After an error, the subscription is undone.
    pub async fn finish(mut self) -> Result<(Reply, Vec<u8>), Reply> {
        if self.is_subscribe {
            self.take_hold().await?;
        } else {
            self.let_go().await;
        }
        Ok((Reply::from_raw(std::mem::take(&mut self.confirmations)), self.gate.open()))
    }

    /// Waits until every later message is sure to arrive.
    async fn take_hold(&self) -> Result<(), Reply> {
        let mut topics = self.interests.iter().map(|interest| &interest.audience.topic);
        if topics.any(|topic| topic.family != Family::Shard && is_about_fields(&topic.name)) {
            return Err(Reply::error(
                "ERR slotmux: notifications about hash fields are not supported",
            ));
        }
        let hub = &self.subscriptions.hub;
        let settings = &hub.cluster.discovery.dialer().settings;
        match timeout(settings.hold.max(settings.timeout), hub.place(&self.interests)).await {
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
                Err(hub.cluster.count(Failure::HoldExpired { hold: settings.hold, reason }).into())
            }
        }
    }

    async fn let_go(&mut self) {
        for interest in &self.interests {
            interest.settled().await;
        }
        let (hub, feeds) = (self.subscriptions.hub.clone(), feeds_of(self.interests.iter()));
        hub.catch_up(&feeds).await;
        self.interests.iter().for_each(|interest| interest.report_losses());
        if self.gate.has_overflowed() {
            self.subscriptions.client.upgrade().inspect(|client| client.disconnect());
        }
        self.give_up_seats();
        // From here on the nodes do not count a tap that this client was the last to need.
        hub.catch_up(&feeds).await;
    }

    fn give_up_seats(&mut self) {
        let is_own = |seat: &Seat| Rc::ptr_eq(&seat.gate, &self.gate);
        let Subscriptions { held, leaving, .. } = &*self.subscriptions;
        for interest in self.interests.drain(..) {
            let topic = &interest.audience.topic;
            let held = &mut held.borrow_mut()[topic.family as usize];
            if held.get(&topic.name).is_some_and(is_own) {
                held.remove(&topic.name);
            } else if leaving.borrow().get(topic).is_some_and(is_own) {
                leaving.borrow_mut().remove(topic);
            }
        }
    }

    fn confirm(&mut self, protocol: Protocol, family: Family, name: Option<&[u8]>) {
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
        if !self.gate.is_open() {
            self.give_up_seats();
        }
    }
}

impl Seat {
    fn take(interest: &Rc<Interest>, gate: &Rc<Gate>) -> Self {
        interest.audience.admit(gate);
        Self { interest: interest.clone(), gate: gate.clone() }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.interest.audience.dismiss(&self.gate);
    }
}
