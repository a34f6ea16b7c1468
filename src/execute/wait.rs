//! WAIT and WAITAOF.
//!
//! A server counts acknowledgements of the waiting connection's own writes only, and a client's
//! writes went over a shared one. So each master that the client wrote to gets a scratch write on a
//! leased connection first: whoever has that write also has all earlier ones.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{OptionFuture, try_join_all};
use tokio::time::Instant;

use super::across::until_cleared_up;
use super::blocking::{GRACE, ROUTE_CHECK_PERIOD, Timeout, wait_until};
use super::{Cause, Context, Interrupt};
use crate::cluster::{Effect, Hold, Lease, Node, Outcome, Query, Refusal, Retry, Target, Waited};
use crate::command::{Call, Kind, Local};
use crate::keyspace::own_key;
use crate::resp::Reply;

/// The masters that one client has written to.
#[derive(Default)]
pub struct WriteLog {
    /// By the index of the node.
    shards: RefCell<Vec<Option<Written>>>,
    loss: Cell<Loss>,
    /// A move is answered before its last writes, and would be repeated if those were lost.
    pub(super) may_be_clearing_up: Cell<bool>,
}

/// A client's writes to one master.
#[derive(Clone, Copy)]
struct Written {
    term: u32,
    /// What earlier waits found out about them: one for WAIT, one for WAITAOF.
    known: [Acks; 2],
}

/// Whether a master was replaced that had writes which no replica was known to have.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Loss {
    #[default]
    None,
    Unreported,
    /// It stands until the next write, so that asking again does not turn it into a success.
    Reported,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Acks {
    /// Whether the master's own file is synced. Always zero for WAIT.
    local: u16,
    replicas: u16,
}

impl WriteLog {
    /// Called for every write, so it must be cheap.
    #[inline]
    pub fn note(&self, master: &Node) {
        let mut shards = self.shards.borrow_mut();
        if shards.len() <= master.index {
            shards.resize(master.index + 1, None);
        }
        if self.loss.get() == Loss::Reported {
            self.loss.set(Loss::None);
        }
        let written = Written { term: master.term(), known: Default::default() };
        if let Some(earlier) = shards[master.index].replace(written)
            && earlier.term != written.term
        {
            self.write_off(earlier);
        }
    }

    /// For a switch, which has waited for the replicas of the new masters.
    pub fn clear(&self) {
        self.shards.take();
        self.loss.take();
    }

    #[cold]
    fn write_off(&self, written: Written) {
        if written.known.iter().all(|acks| acks.replicas == 0) {
            self.loss.set(Loss::Unreported);
        }
    }

    /// The masters that still have the client's writes; `None` if some writes may be gone.
    fn current(&self, context: &Context) -> Option<Vec<(Rc<Node>, Written)>> {
        let mut current = Vec::new();
        for (index, place) in self.shards.borrow_mut().iter_mut().enumerate() {
            let Some(written) = *place else { continue };
            let holds_them = |node: &Rc<Node>| {
                node.is_master()
                    && node.term() == written.term
                    && context.cluster().first_slot_of(node).is_some()
            };
            match context.cluster().node(index).filter(holds_them) {
                Some(master) => current.push((master, written)),
                None => {
                    *place = None;
                    self.write_off(written);
                }
            }
        }
        if self.loss.get() == Loss::None {
            return Some(current);
        }
        self.loss.set(Loss::Reported);
        None
    }

    fn learn(&self, master: &Node, question: &Question<'_>, acks: Acks) {
        if let Some(Some(written)) = self.shards.borrow_mut().get_mut(master.index) {
            let known = &mut written.known[usize::from(question.is_about_aof)];
            *known = known.combine(acks, u16::max);
        }
    }
}

impl Acks {
    fn of(reply: &Reply) -> Self {
        let count = |reply: &Reply| saturate(reply.as_integer().unwrap_or(0));
        match &reply.elements().collect::<Vec<_>>()[..] {
            [local, replicas] => Self { local: count(local), replicas: count(replicas) },
            _ => Self { local: 0, replicas: count(reply) },
        }
    }

    fn combine(self, other: Self, pick: fn(u16, u16) -> u16) -> Self {
        Self { local: pick(self.local, other.local), replicas: pick(self.replicas, other.replicas) }
    }

    fn satisfy(self, wanted: Self) -> bool {
        self.local >= wanted.local && self.replicas >= wanted.replicas
    }
}

fn saturate(count: i64) -> u16 {
    count.clamp(0, u16::MAX.into()) as u16
}

/// Without `interrupt` it does not wait, as inside MULTI.
pub async fn run(
    context: &Context,
    call: &Call,
    writes: &WriteLog,
    interrupt: Option<&Interrupt>,
) -> Reply {
    let Some(question) = Question::parse(context, call, interrupt) else {
        // Only the server knows which of its errors comes first.
        let (slot, query) = (context.cluster().any_slot(), without_waiting(call));
        let reply = context.own_gateway().run(slot, &query).await;
        return reply.map_or_else(Reply::from, only_element);
    };
    let acks = match question.ask_all(writes).await {
        Ok(_) if interrupt.and_then(Interrupt::cause) == Some(Cause::Error) => {
            return Interrupt::UNBLOCKED;
        }
        Ok(acks) => acks,
        Err(error) => return error,
    };
    let [local, replicas] = [acks.local, acks.replicas].map(|count| Reply::integer(count.into()));
    if question.is_about_aof { Reply::array(&[local, replicas]) } else { replicas }
}

struct Question<'a> {
    context: &'a Context,
    call: &'a Call,
    is_about_aof: bool,
    wanted: Acks,
    timeout: Timeout,
    interrupt: Option<&'a Interrupt>,
}

impl<'a> Question<'a> {
    fn parse(
        context: &'a Context,
        call: &'a Call,
        interrupt: Option<&'a Interrupt>,
    ) -> Option<Self> {
        let (request, is_about_aof) =
            (call.view(), call.command.kind == Kind::Local(Local::WaitAof));
        let (local, replicas) = if is_about_aof {
            let local = request.integer(1).filter(|local| matches!(local, 0 | 1))?;
            (local, request.integer(2).filter(|replicas| *replicas >= 0)?)
        } else {
            (0, request.integer(1)?)
        };
        let wanted = Acks { local: saturate(local), replicas: saturate(replicas) };
        let timeout = Timeout::start(call).ok()??;
        Some(Self { context, call, is_about_aof, wanted, timeout, interrupt })
    }

    /// The acknowledgements that all of the client's writes have.
    async fn ask_all(&self, writes: &WriteLog) -> Result<Acks, Reply> {
        if writes.may_be_clearing_up.get() {
            tokio::select! {
                biased;
                () = until_cleared_up() => writes.may_be_clearing_up.set(false),
                () = self.enough() => return Ok(Acks::default()),
            }
        }
        let Some(shards) = writes.current(self.context) else { return Ok(Acks::default()) };
        let answers = if shards.is_empty() {
            let mut masters = self.context.cluster().masters();
            masters.retain(|master| self.context.cluster().first_slot_of(master).is_some());
            try_join_all(masters.iter().map(|master| self.ask(master, false))).await?
        } else {
            try_join_all(shards.iter().map(async |(master, written)| {
                let known = written.known[usize::from(self.is_about_aof)];
                if known.satisfy(self.wanted) && known != Acks::default() {
                    return Ok::<_, Reply>(known);
                }
                let acks = self.ask(master, true).await?.combine(known, u16::max);
                writes.learn(master, self, acks);
                Ok(acks)
            }))
            .await?
        };
        let least = answers.into_iter().reduce(|left, right| left.combine(right, u16::min));
        Ok(writes.current(self.context).and(least).unwrap_or_default())
    }

    /// Nothing counts as acknowledged if the master is replaced or does not answer in time.
    async fn ask(&self, master: &Rc<Node>, has_writes: bool) -> Result<Acks, Reply> {
        let (term, mut hold) = (master.term(), Hold::new(self.context.cluster()));
        let mut held_out = pin!(self.timeout.runs_out_in_hold());
        while master.term() == term && !master.is_written_off() {
            let lease = tokio::select! {
                biased;
                () = self.enough() => break,
                lease = self.lease(master, has_writes) => lease?,
                () = &mut held_out => break,
            };
            let sent = Instant::now();
            let outcome = match lease {
                Ok(lease) => self.exchange(lease).await,
                Err(refusal) => Outcome::Refused(refusal),
            };
            if sent.elapsed() > ROUTE_CHECK_PERIOD {
                // The node had accepted the wait, so this outage gets `cluster.hold` in full.
                hold = Hold::new(self.context.cluster());
                Waited::reset();
            }
            match outcome.or_refusal(master) {
                Ok(reply) => return Ok(Acks::of(&reply.into_result()?)),
                Err(refusal) => tokio::select! {
                    biased;
                    () = &mut held_out => break,
                    paused = hold.wait_for(&refusal) => paused?,
                },
            }
        }
        Ok(Acks::default())
    }

    /// A connection whose latest write, if `has_writes`, is later than all of the client's.
    async fn lease(
        &self,
        master: &Rc<Node>,
        has_writes: bool,
    ) -> Result<Result<Lease, Refusal>, Reply> {
        let gateway = self.context.own_gateway();
        let lease = match self.interrupt {
            Some(_) => gateway.long_lease(&Target { node: master.clone(), asking: false }).await?,
            None => gateway.lease(master).await?,
        };
        let mut lease = match lease {
            Ok(lease) if has_writes => lease,
            other => return Ok(other),
        };
        let Some(slot) = self.context.cluster().first_slot_of(master) else {
            return Ok(Err(master.unavailable("it has no slots")));
        };
        let key = own_key(slot, "wait", b"");
        let scratch = [Query::write(&[b"INCR", &key[..]]), Query::write(&[b"DEL", &key[..]])];
        Ok(match lease.exchange_promptly(&Query::transaction(scratch)).await {
            Outcome::Replied(reply) if reply.is_error() => {
                return Err(Reply::refusal(format!(
                    "node {} refused the scratch write that the wait needs; it may \
                     be out of memory or short of replicas",
                    master.address
                )));
            }
            Outcome::Replied(_) => Ok(lease),
            Outcome::Refused(refusal) => {
                // The next attempt takes another slot if this one is leaving.
                Retry::new(&gateway, slot).absorb(refusal.clone()).await?;
                Err(refusal)
            }
            Outcome::Lost => Err(master.connection_lost()),
        })
    }

    async fn exchange(&self, mut lease: Lease) -> Outcome {
        if self.interrupt.is_some() {
            let query = self.timeout.remaining_query(self.call);
            return wait_until(self.context, lease, &query, self.enough(), async {}).await.outcome;
        }
        match lease.exchange_promptly(&without_waiting(self.call)).await {
            Outcome::Replied(reply) => {
                lease.release();
                Outcome::Replied(only_element(reply))
            }
            other => other,
        }
    }

    async fn enough(&self) {
        tokio::select! {
            Some(_) = OptionFuture::from(self.interrupt.map(Interrupt::raised)) => {}
            () = self.timeout.overdue_by(GRACE) => {}
        }
    }
}

fn without_waiting(call: &Call) -> Query {
    Query { effect: Effect::Read, ..Query::transaction([Query::from(call)]) }
}

fn only_element(reply: Reply) -> Reply {
    reply.elements().next().unwrap_or(reply)
}
