//! What one client subscribes to, and the six commands that change it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use tokio::time::timeout;

use super::Hub;
use super::audience::Recipient;
use super::event_names::is_about_fields;
use super::hub::{Interest, feeds_of};
use super::topic::{Family, Topic};
use crate::cluster::Failure;
use crate::resp::{Protocol, Reply, RespWrite};

/// Dropping it ends them all.
pub struct Subscriptions {
    hub: Rc<Hub>,
    client: Weak<dyn Recipient>,
    /// By family.
    held: RefCell<[HashMap<Bytes, Rc<Interest>>; 3]>,
}

impl Subscriptions {
    pub fn new(hub: Rc<Hub>, client: Weak<dyn Recipient>) -> Self {
        Self { hub, client, held: RefCell::default() }
    }

    pub fn count(&self, family: Family) -> usize {
        self.held.borrow()[family as usize].len()
    }

    pub fn names(&self, family: Family) -> Vec<Bytes> {
        self.held.borrow()[family as usize].keys().cloned().collect()
    }

    /// Returns the confirmations once every later message is sure to arrive, or an error and
    /// changes nothing. The caller must queue the reply ahead of any message, without awaiting.
    pub async fn subscribe(&self, protocol: Protocol, family: Family, names: &[&[u8]]) -> Reply {
        if family != Family::Shard && names.iter().any(|name| is_about_fields(name)) {
            return Reply::error("ERR slotmux: notifications about hash fields are not supported");
        }
        let (hub, hold) = (&self.hub, self.hub.cluster.discovery.dialer().settings.hold);
        let interests: Vec<_> =
            names.iter().map(|it| hub.interest(Topic::new(family, it))).collect();
        let patience = hold.max(hub.cluster.discovery.dialer().settings.timeout);
        match timeout(patience, hub.place(&interests)).await {
            Ok(Ok(())) => {}
            Ok(Err(refusal)) => {
                let text = refusal.text();
                return Reply::error(format!("ERR slotmux: a node refused to subscribe: {text}"));
            }
            Err(_) => {
                let reason = "no node that carries the channel can be reached".into();
                return hub.cluster.count(Failure::HoldExpired { hold, reason }).into();
            }
        }
        // Messages that were published earlier are for those who were there.
        hub.catch_up(&feeds_of(interests.iter())).await;
        Reply::build(|out| {
            for interest in interests {
                let name = interest.audience.topic.name.clone();
                interest.audience.admit(&self.client);
                self.held.borrow_mut()[family as usize].insert(name.clone(), interest);
                self.confirm(out, protocol, family, family.subscribe(), Some(&name));
            }
        })
    }

    /// Without names, ends all subscriptions of the family. The messages that were on their way
    /// are sent first, so the reply must not have taken its place yet.
    pub async fn unsubscribe(&self, protocol: Protocol, family: Family, names: &[&[u8]]) -> Reply {
        let names = match names {
            [] => self.names(family),
            names => names.iter().map(|name| Bytes::copy_from_slice(name)).collect(),
        };
        let feeds = {
            let held = &self.held.borrow()[family as usize];
            feeds_of(names.iter().filter_map(|name| held.get(name)))
        };
        self.hub.catch_up(&feeds).await;
        let mut out = Vec::new();
        for name in &names {
            let interest = self.held.borrow_mut()[family as usize].remove(name);
            interest.inspect(|interest| interest.audience.dismiss(&self.client));
            self.confirm(&mut out, protocol, family, family.unsubscribe(), Some(name));
        }
        if names.is_empty() {
            self.confirm(&mut out, protocol, family, family.unsubscribe(), None);
        }
        // From here on the nodes do not count a tap that this client was the last to need.
        self.hub.catch_up(&feeds).await;
        Reply::from_raw(out)
    }

    fn confirm(
        &self,
        out: &mut Vec<u8>,
        protocol: Protocol,
        family: Family,
        word: &str,
        name: Option<&Bytes>,
    ) {
        out.put_push(protocol, 3);
        out.put_bulk(word);
        match name {
            Some(name) => out.put_bulk(name),
            None => out.put_null(protocol),
        }
        let count = match family {
            Family::Shard => self.count(Family::Shard),
            _ => self.count(Family::Channel) + self.count(Family::Pattern),
        };
        out.put_integer(count as i64);
    }
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        for interest in self.held.take().into_iter().flat_map(HashMap::into_values) {
            interest.audience.dismiss(&self.client);
        }
    }
}
