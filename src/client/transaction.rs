//! MULTI, EXEC and WATCH, as far as they concern the connection.

use std::cell::RefCell;
use std::rc::Rc;

use super::Client;
use super::budget::STEP;
use crate::command::{Call, Local};
use crate::execute::transaction::{Host, Transaction};
use crate::execute::{Context, Finished};
use crate::resp::Reply;

pub(super) type State = RefCell<Transaction>;

impl Client {
    pub(super) fn in_multi(&self) -> bool {
        self.transaction.borrow().is_open()
    }

    pub(super) fn is_watching(&self) -> bool {
        self.transaction.borrow().is_watching()
    }

    /// For CLIENT LIST.
    pub(super) fn queued_commands(&self) -> usize {
        self.transaction.borrow().queued_commands()
    }

    /// Takes a command inside MULTI. It is known and has the right arity and the client's names.
    pub(super) fn queue(&self, call: Call) -> Reply {
        let reply = self.transaction.borrow_mut().queue(&self.context(), call);
        if self.transaction.borrow().bytes() < STEP {
            return reply;
        }
        // Up to this size it can wait for its turn.
        self.account();
        if self.transaction.borrow().bytes() > self.worker.snapshot().settings.clients.memory_limit
        {
            self.fail_transaction();
            return Reply::error(
                "ERR slotmux: the transaction is larger than clients.memory_limit",
            );
        }
        reply
    }

    /// A command inside MULTI was turned down, so EXEC must abort.
    pub(super) fn fail_transaction(&self) {
        self.transaction.borrow_mut().fail();
    }

    /// MULTI, EXEC, DISCARD, WATCH and UNWATCH.
    pub(super) async fn transaction_command(self: &Rc<Self>, local: Local, call: Call) -> Reply {
        // It is taken out, as others look at the client while this waits.
        let mut transaction = self.transaction.take();
        let reply = match local {
            Local::Multi => transaction.multi(&self.context()),
            Local::Exec => {
                // The queue is copied into the requests for the nodes.
                self.usage.current.set(2 * transaction.bytes());
                transaction.exec(self).await
            }
            Local::Discard => transaction.discard(),
            Local::Watch => transaction.watch(&self.context(), call).await,
            _ => {
                transaction.end();
                Reply::OK
            }
        };
        self.transaction.replace(transaction);
        reply
    }

    /// Discards the queue and the watches: on RESET, a rejected EXEC and disconnecting.
    pub(super) fn end_transaction(&self) {
        self.transaction.borrow_mut().end();
    }
}

impl Host for Rc<Client> {
    fn context(&self) -> Context {
        Client::context(self)
    }

    async fn answer(&self, call: Call) -> Reply {
        Client::answer(self, call).await
    }

    fn before_sending(&self, prepared: &Call) {
        Client::before_sending(self, prepared);
    }

    fn after_running(&self, prepared: &Call) {
        Client::after_running(self, Finished::Call(prepared));
    }
}
