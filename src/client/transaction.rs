//! MULTI, EXEC and WATCH, as far as they concern the connection.

use std::rc::Rc;

use super::Client;
use crate::command::{Call, Local};
use crate::resp::Reply;

#[derive(Default)]
pub(super) struct State {}

impl Client {
    pub(super) fn in_multi(&self) -> bool {
        false
    }

    pub(super) fn is_watching(&self) -> bool {
        false
    }

    /// For CLIENT LIST.
    pub(super) fn queued_commands(&self) -> usize {
        0
    }

    /// Takes a command inside MULTI. It is known and has the right arity and the client's names.
    pub(super) fn queue(&self, _call: Call) -> Reply {
        Reply::fixed(b"+QUEUED\r\n")
    }

    /// A command inside MULTI was turned down, so EXEC must abort.
    pub(super) fn fail_transaction(&self) {}

    /// MULTI, EXEC, DISCARD, WATCH and UNWATCH.
    pub(super) async fn transaction_command(self: &Rc<Self>, _local: Local, call: Call) -> Reply {
        let _ = (&self.transaction, Self::answer);
        crate::execute::refusal(call.command, "it is not implemented")
    }

    /// Discards the queue and the watches: on RESET, a rejected EXEC and disconnecting.
    pub(super) fn end_transaction(&self) {}
}
