//! The errors by which a node says that a request did not run.

use std::rc::Rc;

use crate::config::Address;
use crate::resp::ABORTED;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    Moved(Address),
    Ask(Address),
    /// The slot is migrating and the request's keys are on both sides.
    TryAgain,
    /// The node cannot serve now, or could not be reached.
    Unavailable(Rc<str>),
}

/// Errors by which a node says that it cannot serve now, and how they are explained to clients.
const UNAVAILABLE: [(&str, &str); 8] = [
    ("CLUSTERDOWN The cluster is down", "the cluster is down"),
    ("CLUSTERDOWN Hash slot not served", "no node serves the slot"),
    ("LOADING Redis is loading", "the node is loading its data"),
    ("LOADING Valkey is loading", "the node is loading its data"),
    ("MASTERDOWN Link with MASTER is down", "the replica has lost its master"),
    ("READONLY You can't write against", "the node has become a replica"),
    ("READONLY Can not run script with write flag", "the node has become a replica"),
    ("TRYAGAIN Slot is being trimmed", "the node is dropping the keys of a migrated slot"),
];

impl Reason {
    /// Whether a reply says that its request did not run. Whole phrases are matched, because a
    /// script that did run can return an error with any code.
    #[cold]
    pub fn in_reply(reply: &[u8]) -> Option<Self> {
        let text = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.trim_end();
        let text = text.strip_prefix(ABORTED).unwrap_or(text);
        if text.contains(" script: ") {
            return None;
        }
        if let Some(target) = text.strip_prefix("MOVED ") {
            return redirect_target(target).map(Self::Moved);
        }
        if let Some(target) = text.strip_prefix("ASK ") {
            return redirect_target(target).map(Self::Ask);
        }
        if text.starts_with("TRYAGAIN Multiple keys request during rehashing") {
            return Some(Self::TryAgain);
        }
        if text.starts_with("UNBLOCKED force unblock") {
            return Some(Self::Unavailable("the node has become a replica".into()));
        }
        let (_, explanation) = UNAVAILABLE.iter().find(|(start, _)| text.starts_with(start))?;
        Some(Self::Unavailable((*explanation).into()))
    }
}

/// Reads `SLOT HOST:PORT`. The host may be empty, or IPv6 without brackets.
fn redirect_target(text: &str) -> Option<Address> {
    let (slot, address) = text.split_once(' ')?;
    slot.parse::<u16>().ok()?;
    let (host, port) = address.rsplit_once(':')?;
    Some(Address { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_name_any_kind_of_host() {
        for (text, host) in [("10.0.0.1", "10.0.0.1"), ("::1", "::1"), ("[::1]", "::1"), ("", "")] {
            let reason = Reason::in_reply(format!("-MOVED 15495 {text}:7003\r\n").as_bytes());
            assert_eq!(reason, Some(Reason::Moved(Address { host: host.into(), port: 7003 })));
        }
    }

    #[test]
    fn errors_of_scripts_that_ran_are_not_refusals() {
        for error in [
            "-TRYAGAIN later\r\n",
            "-MOVED to another queue\r\n",
            "-LOADING\r\n",
            "-READONLY You can't write against a read only replica. script: f00, on @user_script:1.\r\n",
        ] {
            assert_eq!(Reason::in_reply(error.as_bytes()), None, "{error}");
        }
    }
}
