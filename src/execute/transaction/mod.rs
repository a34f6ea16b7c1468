//! MULTI, EXEC and WATCH.
//!
//! Commands are queued in the proxy, and EXEC turns them into real transactions: one if their keys
//! share a slot, and otherwise one for each slot and phase (see [`plan`]).

mod atomic;
mod errors;
mod exec;
mod plan;
mod results;
mod step;
mod watch;
mod whole;

pub use errors::amend;
pub use exec::Host;
pub use whole::{Whole, as_call, run as run_whole};

use self::step::{NOT_ALLOWED, Step};
use self::watch::{ENTRY_OVERHEAD, Watch};
use super::Context;
use crate::command::Call;
use crate::resp::Reply;

/// One client's open MULTI and watched keys.
#[derive(Default)]
pub struct Transaction {
    queue: Option<Box<Queue>>,
    watch: Watch,
}

#[derive(Default)]
struct Queue {
    steps: Vec<Step>,
    bytes: usize,
    /// The database that a queued SELECT leads to.
    selected: Option<u32>,
    /// A queued command may load the script that a later one names.
    changes_scripts: bool,
    has_failed: bool,
    /// The proxy's count of switches at MULTI.
    switches: u64,
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        self.queue.is_some()
    }

    pub fn is_watching(&self) -> bool {
        !self.watch.keys.is_empty()
    }

    /// The database that the queued commands leave selected, if they change it.
    pub fn selected(&self) -> Option<u32> {
        self.queue.as_ref()?.selected
    }

    pub fn queued_commands(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.steps.len())
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.watch.bytes + self.queue.as_ref().map_or(0, |queue| queue.bytes)
    }

    pub fn multi(&mut self, context: &Context) -> Reply {
        if self.is_open() {
            return self.misplaced(context, "ERR MULTI calls can not be nested");
        }
        let switches = context.settings().in_force.switches;
        self.queue = Some(Box::new(Queue { switches, ..Queue::default() }));
        Reply::OK
    }

    /// Queues a call with the client's own key names.
    pub fn queue(&mut self, context: &Context, call: Call) -> Reply {
        match self.try_queue(context, call) {
            Ok(()) => Reply::fixed(b"+QUEUED\r\n"),
            Err(error) => {
                self.fail();
                error
            }
        }
    }

    fn try_queue(&mut self, context: &Context, call: Call) -> Result<(), Reply> {
        let size = call.request.raw().len() + ENTRY_OVERHEAD;
        self.make_room(context, size)?;
        let Some(queue) = &mut self.queue else { return Ok(()) };
        let context = context.in_database(queue.selected.unwrap_or(context.db));
        let step = Step::new(&context, call, queue.changes_scripts)?;
        queue.selected = step.selects(&context).or(queue.selected);
        queue.changes_scripts |= step.changes_scripts();
        if !queue.has_failed {
            queue.bytes += size + step.growth();
            queue.steps.push(step);
        }
        Ok(())
    }

    /// Makes EXEC refuse the open transaction, if there is one.
    pub fn fail(&mut self) {
        if let Some(queue) = &mut self.queue {
            **queue = Queue { has_failed: true, ..Queue::default() };
        }
    }

    /// What EXEC would send, if it can be pipelined.
    pub fn whole(&self, context: &Context) -> Option<Whole<'_>> {
        let queue = self.queue.as_ref().filter(|_| !self.is_watching())?;
        let is_ready = !queue.has_failed && queue.switches == context.settings().in_force.switches;
        (is_ready && queue.bytes < crate::net::LARGE / 2)
            .then(|| Whole::of(context, &queue.steps))?
    }

    pub async fn exec(&mut self, host: &impl Host) -> Reply {
        self.follow_switch(&host.context());
        let Some(queue) = self.queue.take() else { return Reply::error("ERR EXEC without MULTI") };
        let reply = if queue.has_failed {
            Reply::error("EXECABORT Transaction discarded because of previous errors.")
        } else {
            match self.watch.is_outdated(&host.context()) {
                true => Reply::null_array(host.context().protocol()),
                false => atomic::run(host, &queue.steps, &mut self.watch).await,
            }
        };
        self.watch.end();
        reply
    }

    /// Queues the commands anew if the keys have been switched to other names since MULTI.
    fn follow_switch(&mut self, context: &Context) {
        let switches = context.settings().in_force.switches;
        if let Some(queue) = self.queue.take_if(|it| it.switches != switches && !it.has_failed) {
            self.multi(context);
            queue.steps.into_iter().for_each(|step| drop(self.queue(context, step.original)));
        }
    }

    pub fn discard(&mut self) -> Reply {
        if !self.is_open() {
            return Reply::error("ERR DISCARD without MULTI");
        }
        self.end();
        Reply::OK
    }

    /// Takes a WATCH with the client's own key names.
    pub async fn watch(&mut self, context: &Context, call: Call) -> Reply {
        if self.is_open() {
            return self.misplaced(context, "ERR WATCH inside MULTI is not allowed");
        }
        let size = call.request.raw().len() + call.key_positions.len() * ENTRY_OVERHEAD;
        match self.make_room(context, size).and_then(|()| super::prepare(context, call)) {
            Ok(call) => self.watch.add(context, &call).await,
            Err(error) => error,
        }
    }

    /// Forgets the queue and the watched keys.
    pub fn end(&mut self) {
        self.queue = None;
        self.watch.end();
    }

    /// Answers MULTI or WATCH inside MULTI. From Valkey 8 on, both are queueing errors.
    fn misplaced(&mut self, context: &Context, harmless_error: &str) -> Reply {
        let watch = context.commands().named("watch");
        if !watch.is_some_and(|watch| watch.flags.no_multi) {
            return Reply::error(harmless_error);
        }
        self.fail();
        NOT_ALLOWED
    }

    fn make_room(&self, context: &Context, size: usize) -> Result<(), Reply> {
        // From Redis 7.2 on, a node answers a queue over its limit by closing the shared connection.
        let nodes = context.facts().limits.request_bytes;
        let (limit, setting) = match context.settings().clients.query_limit {
            own if own <= nodes => (own, "clients.query_limit"),
            _ => (nodes, "the nodes' client-query-buffer-limit"),
        };
        if self.bytes() + size > limit {
            return Err(Reply::refusal(format!(
                "the transaction is larger than {setting} ({limit} bytes)"
            )));
        }
        Ok(())
    }
}
