//! One copy of one value on one master: its name, its upkeep, and reading from it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::status::Obstacle;
use crate::cluster::{Accounts, Effect, Gateway, Headroom, Node, Outcome, Query, Share};
use crate::keyspace::{RESERVED, Slot, tag_for_slot};
use crate::net::{LARGE, Reservation, aside_if};
use crate::resp::{Reply, Request};

pub const TIME_TO_LIVE: Duration = Duration::from_secs(10);
/// A read waits this long for a copy before it turns to the owner.
const PATIENCE: Duration = Duration::from_millis(500);
/// A dump from this size on is sent only if the master turns out not to have it.
const LARGE_DUMP: usize = 4096;

/// A value as DUMP gives it.
pub struct Dump {
    payload: Reply,
    pub digest: String,
    /// What the value takes on a node.
    memory: usize,
    _taken: Option<(Share, Reservation)>,
}

/// A large dump is hashed on another thread.
pub async fn digest_of(payload: &Reply) -> String {
    let (is_large, payload) = (payload.raw().len() >= LARGE, payload.clone());
    aside_if(is_large, move || sha1_smol::Sha1::from(payload.raw()).digest().to_string()).await
}

impl Dump {
    /// `taken` counts the payload for as long as it is held.
    pub async fn new(payload: Reply, memory: usize, taken: Option<(Share, Reservation)>) -> Self {
        let (digest, memory) = (digest_of(&payload).await, memory.max(payload.raw().len()));
        Self { payload, digest, memory, _taken: taken }
    }

    pub fn size(&self) -> usize {
        self.bytes().len()
    }

    fn bytes(&self) -> &[u8] {
        self.payload.as_bytes().unwrap_or_default()
    }

    /// `KEY:__slotmux:DIGEST{TAG}`. The key's braces become parentheses so that the tag decides
    /// the slot. Two keys may then share a name, but only while they hold the same value.
    pub fn name_of_copy(&self, key: &[u8], slot: Slot) -> Vec<u8> {
        let defuse = |byte: &u8| match byte {
            b'{' => b'(',
            b'}' => b')',
            other => *other,
        };
        let key: Vec<_> = key.iter().map(defuse).collect();
        [&key[..], b":", RESERVED, self.digest.as_bytes(), b"{", &tag_for_slot(slot), b"}"].concat()
    }
}

pub struct KeyCopy {
    pub name: Vec<u8>,
    pub node: Rc<Node>,
    /// It was there when last seen.
    pub is_present: Cell<bool>,
    pub is_being_placed: Cell<bool>,
    /// Its part of what copies may take on the node.
    share: Cell<Option<Share>>,
}

impl KeyCopy {
    pub fn new(name: Vec<u8>, node: Rc<Node>) -> Rc<Self> {
        let (is_present, is_being_placed, share) = Default::default();
        Rc::new(Self { name, node, is_present, is_being_placed, share })
    }

    /// Creates or renews it. The name stands for the value, so replacing it changes nothing.
    pub async fn place(
        &self,
        gateway: &Rc<Gateway>,
        accounts: &Accounts,
        dump: &Dump,
    ) -> Result<(), Obstacle> {
        let millis = TIME_TO_LIVE.as_millis().to_string();
        if dump.size() >= LARGE_DUMP {
            let renewed = self.write(gateway, &[b"PEXPIRE", &self.name, millis.as_bytes()]).await?;
            if renewed.as_integer() == Some(1) {
                return Ok(());
            }
        }
        if dump.memory >= LARGE_DUMP {
            self.share.take();
            let (headroom, account) =
                (Headroom::of(gateway, &self.node).await, accounts.of(&self.node));
            let share = account.try_take(dump.memory, headroom.share);
            self.share.set(Some(share.ok_or_else(|| self.failed("it is too near its maxmemory"))?));
        }
        let restore = [b"RESTORE", &self.name[..], millis.as_bytes(), dump.bytes(), b"REPLACE"];
        self.write(gateway, &restore).await.map(drop)
    }

    /// Does not wait for the outcome, as the copy expires anyway.
    pub fn remove(&self, gateway: &Rc<Gateway>) {
        drop(gateway.ask(&self.node, &Query::write(&[b"UNLINK", &self.name[..]]), false));
    }

    async fn write(&self, gateway: &Rc<Gateway>, command: &[&[u8]]) -> Result<Reply, Obstacle> {
        match gateway.ask(&self.node, &Query::write(command), false).await {
            Outcome::Replied(reply) => reply.into_result().map_err(|it| self.failed(&it.text())),
            Outcome::Refused(_) | Outcome::Lost => {
                gateway.cluster.discovery.refresh_soon();
                Err(self.failed("it is out of reach, or the slot is moving"))
            }
        }
    }

    fn failed(&self, problem: &str) -> Obstacle {
        Obstacle::Failed(format!("node {}: {problem}", self.node.address))
    }

    /// The request with the copy's name in the key's place.
    pub fn redirect(&self, request: Request<'_>) -> Query {
        let mut bytes = Vec::with_capacity(request.raw().len() + self.name.len() + 16);
        request.write_with_key(&self.name, &mut bytes);
        Query { bytes: bytes.into(), commands: 1, effect: Effect::Read }
    }

    /// The reply may be that for a missing key; see [`shows_a_value`].
    pub async fn read(&self, gateway: &Rc<Gateway>, query: &Query) -> Option<Reply> {
        let outcome = tokio::time::timeout(PATIENCE, gateway.ask(&self.node, query, false)).await;
        outcome.ok()?.or_refusal(&self.node).ok()
    }

    /// Gives a reply only if the copy existed at the moment of the read.
    pub async fn read_with_proof(&self, gateway: &Rc<Gateway>, query: Query) -> Option<Reply> {
        let query = Query::transaction([query, Query::read(&[b"EXISTS", &self.name[..]])]);
        let mut replies = self.read(gateway, &query).await?.elements();
        let reply = replies.next()?;
        (replies.next()?.as_integer() == Some(1)).then_some(reply)
    }
}

/// Whether a reply holds a string that is not empty, a positive integer or a score.
pub fn shows_a_value(reply: &Reply) -> bool {
    match reply.raw().first() {
        Some(b'$') => reply.as_bytes().is_some_and(|text| !text.is_empty()),
        Some(b':') => reply.as_integer() > Some(0),
        Some(b',') => true,
        _ => reply.elements().any(|element| shows_a_value(&element)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keyspace::{Names, parse_stored, slot_of};

    #[tokio::test]
    async fn a_copy_is_in_the_chosen_slot_and_belongs_to_no_database() {
        let dump = Dump::new(Reply::bulk("payload"), 0, None).await;
        for key in ["", "a", "{tag}a", "a{", "}a", "{}a", "a{}{b}", "{{a}}"] {
            for db in [0, 3] {
                let name = dump.name_of_copy(&Names::default().stored(db, key.as_bytes()), 5461);
                assert_eq!((slot_of(&name), parse_stored(&name)), (5461, None), "{key}");
            }
        }
    }
}
