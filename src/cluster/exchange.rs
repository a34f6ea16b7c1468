//! Turns the replies to a query's commands into its outcome.

use std::time::Duration;

use tokio::time::timeout;

use super::connection::Decoded;
use super::routes::Routes;
use super::{Connection, Outcome, Query, Reason, Refusal, Target};
use crate::resp::Reply;

/// The outcome of a transaction on a node that has begun to refuse MULTI since it was last asked.
pub(super) const UNWRAPPED: Reply = Reply::fixed(
    b"-ERR slotmux: the outcome is unknown: a node refused MULTI, so the commands behind it may have \
      run one by one; allow MULTI and EXEC to the proxy's user\r\n",
);

/// Folds the errors among the replies to a query's commands into its outcome.
#[derive(Default)]
pub(super) struct Errors {
    earlier: Option<Exception>,
}

/// What a query leads to when that is not simply its last reply.
pub(super) enum Exception {
    Refused(Reason),
    /// The reply to EXEC, with the error that a queued command met.
    Aborted(Reply),
}

impl Errors {
    /// A command inside MULTI is refused when it is queued, and EXEC then only says EXECABORT.
    pub fn note_earlier(&mut self, reply: &[u8]) {
        let Some(error) = reply.strip_prefix(b"-") else { return };
        match (&self.earlier, Reason::in_reply(reply)) {
            (None, None) if error.ends_with(b" run the 'multi' command\r\n") => {
                self.earlier = Some(Exception::Aborted(UNWRAPPED));
            }
            (Some(Exception::Refused(_)), _) | (Some(_), None) => {}
            (_, Some(reason)) => self.earlier = Some(Exception::Refused(reason)),
            (None, None) => {
                self.earlier = Some(Exception::Aborted(Reply::aborted(error.trim_ascii_end())));
            }
        }
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.earlier.is_some()
    }

    /// A script's error is a reply, however it is worded.
    pub fn conclude(&mut self, last_reply: &[u8], is_script: bool) -> Option<Exception> {
        let exception = match self.earlier.take() {
            _ if !last_reply.starts_with(b"-") => None,
            refused @ Some(Exception::Refused(_)) => refused,
            Some(Exception::Aborted(error)) if error == UNWRAPPED => {
                Some(Exception::Aborted(error))
            }
            aborted if last_reply.ends_with(b"because of previous errors.\r\n") => aborted,
            _ => Reason::in_reply(last_reply).map(Exception::Refused),
        };
        exception.filter(|it| !is_script || matches!(it, Exception::Aborted(_)))
    }
}

impl Connection {
    /// `None` if `give_up` completes before the reply has begun, or the node falls silent within
    /// it.
    pub(super) async fn exchange(
        &mut self,
        routes: &Routes,
        target: &Target,
        query: &Query,
        is_script: bool,
        give_up: impl Future<Output = ()>,
    ) -> Option<Outcome> {
        let mut errors = Errors::default();
        let beginning = async {
            let sent = self.send(&query.encoded(target.asking)).await;
            sent.map_err(|error| Outcome::Refused(target.node.unavailable(error)))?;
            for _ in 1..query.commands + u32::from(target.asking) {
                errors.note_earlier(self.receive().await.map_err(|_| Outcome::Lost)?.raw());
            }
            self.receive_part().await.map_err(|_| Outcome::Lost)
        };
        let beginning = tokio::select! {
            biased;
            beginning = beginning => beginning,
            () = give_up => return None,
        };
        let reply = match beginning {
            Err(outcome) => return Some(outcome),
            Ok(Decoded::Reply(reply)) => reply,
            Ok(Decoded::Part { needed }) => {
                let rest = self.receive_rest(routes.discovery.dialer().settings.timeout);
                match Box::pin(routes.throttle.receive_in_turn(needed, rest)).await? {
                    Ok(reply) => reply,
                    Err(_) => return Some(Outcome::Lost),
                }
            }
        };
        Some(match errors.conclude(reply.raw(), is_script) {
            Some(Exception::Refused(reason)) => {
                Outcome::Refused(Refusal { node: target.node.clone(), reason })
            }
            Some(Exception::Aborted(error)) => Outcome::Replied(error),
            None => Outcome::Replied(reply),
        })
    }

    async fn receive_rest(&mut self, longest_silence: Duration) -> Option<std::io::Result<Reply>> {
        loop {
            match timeout(longest_silence, self.receive_part()).await.ok()? {
                Ok(Decoded::Part { .. }) => tokio::task::yield_now().await,
                Ok(Decoded::Reply(reply)) => return Some(Ok(reply)),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
