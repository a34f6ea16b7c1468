//! Decides what a redirect, a refusal or a lost connection leads to. No I/O and no clock.

use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use super::{DialError, Effect, Failure, Reason};
use crate::config::Address;

/// Refusals in a row that are followed without a pause: a MOVED, an ASK, and one to spare.
const FREE_HOPS: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

/// A request's connection has ended before its reply. `Ok` if it is to be sent again.
pub fn after_loss(effect: Effect) -> Result<(), Failure> {
    match effect {
        Effect::Read => Ok(()),
        Effect::Write => Err(Failure::OutcomeUnknown),
    }
}

/// What the end of a feed means for its subscribers. Its subscriptions are made again either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedLoss {
    /// The node has crashed. What was in it is lost like its latest writes.
    Stay,
    /// The node lives on, with messages that they have not heard.
    Disconnect,
    /// The node does not answer, and the cluster has not failed it yet.
    Undecided,
}

/// Decides by a new connection to the node: `Ok` says whether the same process answered.
pub fn after_feed_loss(redial: Result<bool, DialError>) -> FeedLoss {
    match redial {
        Ok(true) | Err(DialError::Refused { .. } | DialError::OwnCredentials(_)) => {
            FeedLoss::Disconnect
        }
        Ok(false) | Err(DialError::Impostor(_)) => FeedLoss::Stay,
        Err(DialError::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => FeedLoss::Stay,
        Err(_) => FeedLoss::Undecided,
    }
}

/// What comes before the next attempt. With `pause`, the nodes have sent the request in a circle.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// The slot has a new owner.
    Move { to: Address, pause: bool },
    /// One attempt goes to the importing node.
    Ask { to: Address, pause: bool },
    /// Wait until the migration has gone further.
    AwaitMigration,
    /// Nothing: one dropped connection is no outage.
    Reconnect,
    /// Wait until the node serves or is replaced.
    AwaitNode(Rc<str>),
}

/// Follows the refusals of one request.
#[derive(Default)]
pub struct RetryPolicy {
    hops: u32,
}

impl RetryPolicy {
    /// A request that `needs_whole_slot` is never sent to an importing node.
    pub fn after_refusal(&mut self, reason: &Reason, needs_whole_slot: bool) -> Next {
        self.hops += 1;
        let pause = self.hops > FREE_HOPS && !self.hops.is_multiple_of(2);
        match reason {
            Reason::Moved(to) => Next::Move { to: to.clone(), pause },
            Reason::Ask(to) if !needs_whole_slot => Next::Ask { to: to.clone(), pause },
            Reason::Ask(_) | Reason::TryAgain => Next::AwaitMigration,
            Reason::Unavailable(_) if self.hops == 1 => Next::Reconnect,
            Reason::Unavailable(why) => Next::AwaitNode(why.clone()),
        }
    }
}

/// Pauses that grow.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// `None` once a request has `waited` for as long as it may be held.
    pub fn next_pause(&mut self, waited: Duration, hold: Duration) -> Option<Duration> {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(1), LONGEST_PAUSE);
        (waited < hold).then_some(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subscribers_stay_only_if_their_node_has_crashed() {
        let after = |kind: ErrorKind| after_feed_loss(Err(DialError::Io(kind.into())));
        assert_eq!(after(ErrorKind::ConnectionRefused), FeedLoss::Stay);
        assert_eq!(after(ErrorKind::TimedOut), FeedLoss::Undecided);
        assert_eq!(after_feed_loss(Ok(false)), FeedLoss::Stay);
        assert_eq!(after_feed_loss(Ok(true)), FeedLoss::Disconnect);
    }

    #[test]
    fn only_redirects_in_a_circle_and_repeated_outages_lead_to_a_wait() {
        let (mut policy, moved) = (RetryPolicy::default(), Reason::Moved("a:1".parse().unwrap()));
        let mut pauses =
            || matches!(policy.after_refusal(&moved, false), Next::Move { pause: true, .. });
        assert_eq!([(); 6].map(|()| pauses()), [false, false, false, false, true, false]);

        let (mut policy, down) = (RetryPolicy::default(), Reason::Unavailable("down".into()));
        assert_eq!(policy.after_refusal(&down, false), Next::Reconnect);
        assert_eq!(policy.after_refusal(&down, false), Next::AwaitNode("down".into()));
    }
}
