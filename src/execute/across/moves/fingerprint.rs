//! What a destination held before its move, and what a late delivery may therefore do.
//!
//! A fingerprint cannot prove that a key was not written, so a late delivery never overwrites. The fingerprint
//! only decides where a value goes that cannot land.

use super::intent::{Action, Fingerprint, Intent};
use crate::cluster::Query;
use crate::execute::Context;
use crate::execute::across::scratch::ask_as_proxy;
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// The value goes back to its source, as if the move had never begun.
pub const HELD_UP: &str = "ERR slotmux: nothing was moved: the move between slots was held up";
/// The value is stranded, as if the move had ended and the destination been written after it.
pub const OVERWRITTEN: &str =
    "ERR slotmux: the move between slots was held up, and its destination was written meanwhile";

/// Sets and hashes are dumped in an order that differs between nodes, so only their size counts.
const DESCRIBE: &str = concat!(
    include_str!("../estimate.lua"),
    "local name = redis.call('TYPE', KEYS[1]).ok\n\
     if name == 'none' then return name end\n\
     local is_small = (estimate(KEYS[1]) or math.huge) <= 65536\n\
     local dump = is_small and redis.call('DUMP', KEYS[1]) or ''\n\
     local digest = (name == 'set' or name == 'hash') and #dump or redis.sha1hex(dump)\n\
     return string.format('%s %d %s', name, redis.call('PEXPIRETIME', KEYS[1]), digest)"
);

impl Fingerprint {
    /// The destination's type alone.
    pub async fn of_type(context: &Context, intent: &Intent) -> Result<Self, Reply> {
        Ok(Self(ask_as_proxy(context, "TYPE", &intent.destination, &[]).await?.text()))
    }

    /// Adds what matters to this kind of move.
    pub async fn in_detail(self, context: &Context, intent: &Intent) -> Result<Self, Reply> {
        let key = &intent.destination[..];
        match (&intent.action, self.type_name()) {
            (Action::Key { replaces: true }, Some(_)) => {
                let query = Query::read(&[b"EVAL", DESCRIBE.as_bytes(), b"1", key]);
                Ok(Self(context.own_gateway().try_run(slot_of(key), &query).await?.text()))
            }
            (Action::Member(member), Some("set")) => {
                // The proxy's user need not have this right.
                let reply = ask_as_proxy(context, "SISMEMBER", key, &[member]).await;
                let is_member = reply.is_ok_and(|reply| reply.as_integer() == Some(1));
                Ok(if is_member { Self("set member".into()) } else { self })
            }
            _ => Ok(self),
        }
    }

    /// `None` for a missing key.
    pub fn type_name(&self) -> Option<&str> {
        self.0.split(' ').next().filter(|name| *name != "none")
    }

    /// Why a late delivery must not be tried, if the destination was `before` and is now `self`.
    pub fn objection(&self, before: Option<&Self>, action: &Action) -> Option<&'static str> {
        let before = before.filter(|before| before.type_name().is_some())?;
        match action {
            Action::Key { .. } if self == before => Some(HELD_UP),
            Action::Key { .. } => Some(OVERWRITTEN),
            // The key or the member has been removed, and must not come back.
            _ if self.type_name().is_none() => Some(HELD_UP),
            _ => (before.0 == "set member" && self.0 == "set").then_some(HELD_UP),
        }
    }
}
