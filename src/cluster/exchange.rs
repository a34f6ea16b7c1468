//! Turns the replies to a query's commands into its outcome.

use super::routes::Routes;
use super::{Connection, Outcome, Query, Reason, Refusal, Target};
use crate::resp::Reply;

pub(super) const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";

/// Folds the errors among the replies to a unit's commands into its outcome.
#[derive(Default)]
pub(super) struct Errors {
    earlier: Option<Exception>,
}

/// What a unit leads to when that is not simply its last reply.
pub(super) enum Exception {
    Refused(Reason),
    /// The reply to EXEC, with the error that a queued command met.
    Aborted(Reply),
}

impl Errors {
    /// A command inside MULTI is refused when it is queued, and EXEC then only says EXECABORT.
    #[inline]
    pub fn note_earlier(&mut self, reply: &[u8]) {
        if reply.starts_with(b"-") {
            self.note_error(reply);
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self, last_reply: &[u8]) -> Option<Exception> {
        if !last_reply.starts_with(b"-") && self.earlier.is_none() {
            return None;
        }
        self.conclude_after_error(last_reply)
    }

    #[cold]
    fn note_error(&mut self, error: &[u8]) {
        match (&self.earlier, Reason::in_reply(error)) {
            (Some(Exception::Refused(_)), _) | (Some(_), None) => {}
            (_, Some(reason)) => self.earlier = Some(Exception::Refused(reason)),
            (None, None) => {
                self.earlier =
                    Some(Exception::Aborted(Reply::aborted(error[1..].trim_ascii_end())));
            }
        }
    }

    #[cold]
    fn conclude_after_error(&mut self, last_reply: &[u8]) -> Option<Exception> {
        match self.earlier.take() {
            _ if !last_reply.starts_with(b"-") => None,
            refused @ Some(Exception::Refused(_)) => refused,
            aborted if last_reply.ends_with(b"because of previous errors.\r\n") => aborted,
            _ => Reason::in_reply(last_reply).map(Exception::Refused),
        }
    }
}

impl Connection {
    /// A script's error arrives as a reply, however it is worded.
    pub(super) async fn exchange(
        &mut self,
        routes: &Routes,
        target: &Target,
        query: &Query,
        is_script: bool,
    ) -> Outcome {
        let exchange = async {
            let asking = if target.asking { ASKING } else { b"" };
            if let Err(error) = self.send(&[asking, &query.bytes].concat()).await {
                return Ok(Outcome::Refused(target.node.unavailable(error)));
            }
            let mut errors = Errors::default();
            for _ in 1..query.commands + u32::from(target.asking) {
                errors.note_earlier(self.receive().await?.raw());
            }
            let reply = self.receive_when(|length| routes.turn_to_receive(length)).await?;
            std::io::Result::Ok(match errors.conclude(reply.raw()) {
                Some(Exception::Refused(reason)) if !is_script => {
                    Outcome::Refused(Refusal { node: target.node.clone(), reason })
                }
                Some(Exception::Aborted(error)) => Outcome::Replied(error),
                _ => Outcome::Replied(reply),
            })
        };
        exchange.await.unwrap_or(Outcome::Lost)
    }
}
