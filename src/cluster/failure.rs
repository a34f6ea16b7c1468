//! Why the proxy gives up on a request.

use std::time::Duration;

use crate::resp::{Fault, Reply};

/// Why the proxy gave up on a request. Only after [`Self::OutcomeUnknown`] may it have changed anything.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(
        "the connection to the node ended while the command was in flight; its outcome is unknown"
    )]
    OutcomeUnknown,
    #[error(
        "the command did not run: the cluster could not serve it within cluster.hold ({}): {reason}",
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
        "the command did not run: the other proxies switched to another copy of the keys while \
         this one was out of touch; send it again"
    )]
    Outdated,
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
    /// Who failed, and whether the request can be sent again.
    pub fn fault(&self) -> Fault {
        match self {
            Self::OutcomeUnknown => Fault::Lost,
            Self::HoldExpired { .. } | Self::StillBusy | Self::TooSlow(_) | Self::Outdated => {
                Fault::Unavailable
            }
            Self::WouldReorder | Self::NoLease(_) | Self::UserRevoked | Self::EndsConnection => {
                Fault::Refused
            }
        }
    }

    pub fn did_not_run_in_time(reply: &Reply) -> bool {
        reply.fault() == Some(Fault::Unavailable)
    }

    pub(super) fn label(&self) -> &'static str {
        match self {
            Self::OutcomeUnknown => "outcome_unknown",
            Self::HoldExpired { .. } | Self::StillBusy => "hold_expired",
            Self::WouldReorder => "order",
            Self::Outdated => "outdated",
            Self::NoLease(_) => "leases",
            Self::UserRevoked => "user_revoked",
            Self::EndsConnection => "ends_connection",
            Self::TooSlow(_) => "too_slow",
        }
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        Reply::own_error(failure.fault(), failure)
    }
}
