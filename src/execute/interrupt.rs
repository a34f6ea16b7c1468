//! Ends a command's wait from outside.

use std::cell::Cell;

use tokio_util::sync::CancellationToken;

use crate::resp::Reply;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Nobody will read the reply, so whatever was popped must be put back.
    ClientLeft,
    /// CLIENT UNBLOCK: answer as if the time had run out.
    Timeout,
    /// CLIENT UNBLOCK with ERROR: answer with [`Interrupt::UNBLOCKED`].
    Error,
    /// The proxies are switching: answer as if the time had run out, and the command is run again.
    Switch,
}

#[derive(Default)]
pub struct Interrupt {
    cause: Cell<Option<Cause>>,
    token: CancellationToken,
}

impl Interrupt {
    pub const UNBLOCKED: Reply =
        Reply::fixed(b"-UNBLOCKED client unblocked via CLIENT UNBLOCK\r\n");

    pub fn raise(&self, cause: Cause) {
        if self.cause.get().is_none_or(|it| it != Cause::ClientLeft && cause != Cause::Switch) {
            self.cause.set(Some(cause));
        }
        self.token.cancel();
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause.get()
    }

    pub async fn raised(&self) -> Cause {
        self.token.cancelled().await;
        self.cause.get().unwrap_or(Cause::ClientLeft)
    }
}
