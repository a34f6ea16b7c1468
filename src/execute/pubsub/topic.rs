//! What can be subscribed to, and the frames that go with it.

use bytes::Bytes;

use crate::keyspace::glob_matches;
use crate::resp::{Protocol, Reply, RespWrite};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    Channel,
    Pattern,
    Shard,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::Shard];

    /// The command, which is also the first word of its confirmation.
    pub fn subscribe(self) -> &'static str {
        ["subscribe", "psubscribe", "ssubscribe"][self as usize]
    }

    pub fn unsubscribe(self) -> &'static str {
        ["unsubscribe", "punsubscribe", "sunsubscribe"][self as usize]
    }

    pub(super) fn label(self) -> &'static str {
        ["channel", "pattern", "shard"][self as usize]
    }

    fn message(self) -> &'static str {
        ["message", "pmessage", "smessage"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Topic {
    pub family: Family,
    pub name: Bytes,
}

impl Topic {
    pub fn new(family: Family, name: &[u8]) -> Self {
        Self { family, name: Bytes::copy_from_slice(name) }
    }

    pub fn covers(&self, channel: &[u8]) -> bool {
        match self.family {
            Family::Pattern => glob_matches(&self.name, channel),
            _ => self.name == channel,
        }
    }

    /// A message for this topic's subscribers, in RESP3.
    pub fn frame(&self, channel: &[u8], payload: &[u8]) -> Reply {
        Reply::build(|out| {
            let is_pattern = self.family == Family::Pattern;
            out.put_push(Protocol::Resp3, 3 + usize::from(is_pattern));
            out.put_bulk(self.family.message());
            if is_pattern {
                out.put_bulk(&self.name);
            }
            out.put_bulk(channel);
            out.put_bulk(payload);
        })
    }
}

/// What a node says to a subscriber unasked.
pub enum Notice {
    Message(Message),
    /// A shard channel is subscribed to no longer, on request or because its slot has left.
    Dismissal(Topic),
}

pub struct Message {
    pub topic: Topic,
    pub channel: Bytes,
    pub payload: Bytes,
}

impl Notice {
    pub fn parse(push: &Reply) -> Option<Self> {
        let mut parts = push.elements().map_while(|part| part.to_bytes());
        let (kind, name) = (parts.next()?, parts.next()?);
        if kind == Family::Shard.unsubscribe() {
            return Some(Self::Dismissal(Topic { family: Family::Shard, name }));
        }
        let family = Family::ALL.into_iter().find(|family| kind == family.message())?;
        let channel = if family == Family::Pattern { parts.next()? } else { name.clone() };
        let topic = Topic { family, name };
        Some(Self::Message(Message { topic, channel, payload: parts.next()? }))
    }
}
