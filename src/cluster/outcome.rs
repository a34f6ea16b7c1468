//! What can become of a request that is sent to a node.

use std::rc::Rc;
use std::time::Duration;

use super::Node;
use crate::config::Address;
use crate::resp::{ABORTED, Reply};

pub enum Outcome<R = Reply> {
    /// It ran, or failed in a way that the client should see.
    Replied(R),
    /// It did not run, so it can be sent again.
    Refused(Refusal),
    /// It was written and the connection ended before the reply. It may have run.
    Lost,
}

impl Outcome {
    /// For a request that may be sent twice, to which a lost connection is one more refusal.
    pub fn or_refusal(self, node: &Rc<Node>) -> Result<Reply, Refusal> {
        match self {
            Self::Replied(reply) => Ok(reply),
            Self::Refused(refusal) => Err(refusal),
            Self::Lost => Err(node.connection_lost()),
        }
    }
}

#[derive(Clone)]
pub struct Refusal {
    pub node: Rc<Node>,
    pub reason: Reason,
}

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

/// Folds the replies to a unit's commands into its outcome.
#[derive(Default)]
pub(super) struct Verdict {
    earlier: Option<Setback>,
}

/// What a unit leads to when that is not simply its last reply.
pub(super) enum Setback {
    Refused(Reason),
    /// The reply to EXEC, with the error that a queued command met.
    Aborted(Reply),
}

impl Verdict {
    /// A command inside MULTI is refused when it is queued, and EXEC then only says EXECABORT.
    #[inline]
    pub fn note_earlier(&mut self, reply: &[u8]) {
        if reply.starts_with(b"-") {
            self.note_error(reply);
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self, last_reply: &[u8]) -> Option<Setback> {
        if !last_reply.starts_with(b"-") && self.earlier.is_none() {
            return None;
        }
        self.conclude_after_error(last_reply)
    }

    #[cold]
    fn note_error(&mut self, error: &[u8]) {
        match (&self.earlier, Reason::in_reply(error)) {
            (Some(Setback::Refused(_)), _) | (Some(_), None) => {}
            (_, Some(reason)) => self.earlier = Some(Setback::Refused(reason)),
            (None, None) => {
                self.earlier = Some(Setback::Aborted(Reply::aborted(error[1..].trim_ascii_end())));
            }
        }
    }

    #[cold]
    fn conclude_after_error(&mut self, last_reply: &[u8]) -> Option<Setback> {
        match self.earlier.take() {
            _ if !last_reply.starts_with(b"-") => None,
            refused @ Some(Setback::Refused(_)) => refused,
            aborted if last_reply.ends_with(b"because of previous errors.\r\n") => aborted,
            _ => Reason::in_reply(last_reply).map(Setback::Refused),
        }
    }
}

const PREFIX: &str = "ERR slotmux: ";
const HOLD_EXPIRED: &str =
    "the command did not run: the cluster could not serve it within cluster.hold";

/// Why the proxy gave up on a request. Only after [`Self::OutcomeUnknown`] may it have changed anything.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(
        "the connection to the node ended while the command was in flight; its outcome is unknown"
    )]
    OutcomeUnknown,
    #[error(
        "{HOLD_EXPIRED} ({}): {reason}",
        humantime::format_duration(*hold)
    )]
    HoldExpired { hold: Duration, reason: Box<str> },
    #[error(
        "the command was not sent again, because a later command of this connection on the same \
         key or slot may already have run; it changed nothing"
    )]
    WouldReorder,
    #[error(
        "the command did not run: all {0} connections that the node may lend to blocking commands \
         and WATCH are in use; raise cluster.max_leases"
    )]
    NoLease(usize),
    #[error("the command did not run: the cluster no longer accepts this user's credentials")]
    UserRevoked,
    #[error(
        "the node closed the connection each time that this read was sent, also when it was sent \
         alone; its reply is probably over client-output-buffer-limit or maxmemory-clients"
    )]
    EndsConnection,
    #[error(
        "this read ran but was not answered within cluster.timeout ({}), also when it was sent \
         alone; raise cluster.timeout if it needs longer",
        humantime::format_duration(*.0)
    )]
    TooSlow(Duration),
    #[error(
        "this read was sent, and its node has not answered since, within cluster.timeout or \
         cluster.hold; the read may be what keeps it busy"
    )]
    StillBusy,
}

impl Failure {
    /// Whether a reply was made from [`Self::HoldExpired`].
    pub fn did_not_run_in_time(reply: &Reply) -> bool {
        let text = reply.raw().strip_prefix(b"-").and_then(|it| it.strip_prefix(PREFIX.as_bytes()));
        text.is_some_and(|text| text.starts_with(HOLD_EXPIRED.as_bytes()))
    }

    pub(super) fn label(&self) -> &'static str {
        match self {
            Self::OutcomeUnknown => "outcome_unknown",
            Self::HoldExpired { .. } | Self::StillBusy => "hold_expired",
            Self::WouldReorder => "order",
            Self::NoLease(_) => "leases",
            Self::UserRevoked => "user_revoked",
            Self::EndsConnection => "ends_connection",
            Self::TooSlow(_) => "too_slow",
        }
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        Reply::error(format!("{PREFIX}{failure}"))
    }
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
