//! MULTI, EXEC and WATCH, as far as they concern the connection.

use std::cell::Cell;
use std::rc::Rc;

use crate::client::socket::{STEP, Socket};
use crate::command::{Call, Command, Kind, Local};
use crate::execute::Context;
use crate::execute::transaction::{self, Host};
use crate::resp::Reply;

pub struct Transaction {
    socket: Rc<Socket>,
    /// Taken out for each use, as others look at the client while EXEC or WATCH waits.
    state: Cell<Option<Box<transaction::Transaction>>>,
}

impl Transaction {
    pub fn new(socket: Rc<Socket>) -> Self {
        Self { socket, state: Cell::new(None) }
    }

    #[inline]
    fn read<T: Default>(&self, read: impl FnOnce(&transaction::Transaction) -> T) -> T {
        let Some(state) = self.state.take() else { return T::default() };
        let result = read(&state);
        self.state.set(Some(state));
        result
    }

    fn put_back(&self, state: Box<transaction::Transaction>) {
        self.socket.usage.transaction.set(state.bytes());
        self.state.set(Some(state));
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.read(|it| it.is_open())
    }

    #[inline]
    pub fn is_watching(&self) -> bool {
        self.read(|it| it.is_watching())
    }

    /// How many commands are queued, if MULTI is open.
    pub fn length(&self) -> Option<usize> {
        self.read(|it| it.is_open().then(|| it.queued_commands()))
    }

    /// The database that the queued commands leave selected, if they change it.
    pub fn selected(&self) -> Option<u32> {
        self.read(|it| it.selected())
    }

    /// Whether MULTI takes the command into its queue.
    pub fn queues(&self, command: &Command) -> bool {
        use Local::{Discard, Exec, Multi, Quit, Reset, Watch};
        self.is_open()
            && !matches!(command.kind, Kind::Local(Exec | Discard | Multi | Watch | Quit | Reset))
    }

    /// Takes a command inside MULTI. It is known and has the right arity and the client's names.
    pub fn queue(&self, context: &Context, call: Call) -> Reply {
        let mut state = self.state.take().unwrap_or_default();
        let mut reply = state.queue(context, call);
        // Up to this size it can wait for its turn.
        if state.bytes() > context.settings().clients.memory_limit.max(STEP) {
            state.fail();
            reply =
                Reply::error("ERR slotmux: the transaction is larger than clients.memory_limit");
        }
        let is_worth_counting = state.bytes() >= STEP;
        self.put_back(state);
        if is_worth_counting {
            self.socket.account();
        }
        reply
    }

    /// A request that is turned down spoils the transaction that it was meant for.
    pub fn abort(&self, command: Option<&Command>, error: Reply) -> Reply {
        if command.is_some_and(|command| command.kind == Kind::Local(Local::Exec)) {
            self.end();
            let text = error.text();
            return Reply::aborted(text.strip_prefix("ERR ").unwrap_or(&text));
        }
        if let Some(mut state) = self.state.take() {
            state.fail();
            self.put_back(state);
        }
        error
    }

    pub fn open(&self, context: &Context) -> Reply {
        let mut state = self.state.take().unwrap_or_default();
        let reply = state.multi(context);
        self.put_back(state);
        reply
    }

    /// Gives the transaction to `send` if it can go as one request, and ends it if that returns true.
    pub fn forward(
        &self,
        context: &Context,
        send: impl FnOnce(&transaction::Whole<'_>) -> bool,
    ) -> Option<bool> {
        let mut state = self.state.take()?;
        let is_sent = state.whole(context).as_ref().map(send);
        if is_sent == Some(true) {
            state.end();
        }
        self.put_back(state);
        is_sent
    }

    /// MULTI, EXEC, DISCARD, WATCH and UNWATCH.
    pub async fn run(&self, host: &impl Host, local: Local, call: Call) -> Reply {
        let (mut state, usage) = (self.state.take().unwrap_or_default(), &self.socket.usage);
        let reply = match local {
            Local::Multi => state.multi(&host.context()),
            Local::Exec => {
                // The queue is copied into the requests for the nodes.
                usage.current.set(2 * usage.transaction.take());
                state.exec(host).await
            }
            Local::Discard => state.discard(),
            Local::Watch => state.watch(&host.context(), call).await,
            _ => {
                state.end();
                Reply::OK
            }
        };
        self.put_back(state);
        reply
    }

    /// Discards the queue and the watches: on RESET, a rejected EXEC and disconnecting.
    pub fn end(&self) {
        self.state.take().iter_mut().for_each(|state| state.end());
        self.socket.usage.transaction.set(0);
    }
}
