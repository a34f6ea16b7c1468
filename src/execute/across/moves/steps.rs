//! The steps of one move. Every step but the taking may be repeated, by any proxy.
//!
//! The scripts that touch several keys name one that does not exist, so a slot that is migrating
//! refuses them before they start.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::fingerprint::OVERWRITTEN;
use super::intent::{Action, Fingerprint, Intent};
use super::journal::Journal;
use crate::cluster::{Effect, Failure, Gateway, Outcome, Query, Waited};
use crate::execute::Context;
use crate::execute::across::dump::{Dump, Limit, Size, size_of_key, too_large_to_dump};
use crate::execute::across::large_query::LargeQuery;
use crate::execute::across::memory::{
    MemoryError, MemoryPermit, Need, small_size, wait_until_settled,
};
use crate::execute::across::pops::ready_owner;
use crate::execute::across::scratch::{STRANDED_SECONDS, ask_as_proxy, scratch_key, unique_id};
use crate::keyspace::{quoted, slot_of};
use crate::resp::Reply;

// They go by their text, as the documented rights include only EVAL.
const OPEN_TICKET: &str = include_str!("claim.lua");
const CLAIM: &str = concat!("#!lua flags=allow-oom\n", include_str!("claim.lua"));
const TAKE: &str = include_str!("take.lua");
const DELIVER: &str = include_str!("deliver.lua");

/// How often a move starts over because it was held up.
pub const ATTEMPTS: usize = 4;
/// The milliseconds for which a permit, an open ticket and a rescuer's receipt last.
const LIFETIME: &[u8] = b"30000";
/// The fields of a ticket for the tokens of the mover and of rescuers.
const MOVER: &[u8] = b"token";
const RESCUER: &[u8] = b"late";

pub struct Move {
    context: Context,
    id: String,
    journal: Journal,
    pub intent: Intent,
    /// With the largest dump that it covers. A rescuer has none until it reads the value.
    pub memory: RefCell<Option<(MemoryPermit, usize)>>,
    /// The size of a value that was larger than that.
    pub excess_size: Cell<Option<usize>>,
}

pub enum Ticket {
    Open(Bytes),
    /// The reply of the command that delivered, or failed to.
    Answered(Reply),
}

pub enum Taken {
    Staged(Dump),
    /// It is staged, but there is no room to carry it.
    TooLarge,
    /// The reply says why not.
    Nothing(Reply),
    NoPermit,
    /// After this error something may be staged.
    InDoubt(Reply),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Untaken,
    Delivered,
    Refused,
}

/// How a staged value is put back. In every manner, one that its source refuses is stranded.
#[derive(Clone, Copy)]
pub enum PutBack {
    Return,
    /// Not into a source that has gone since the taking.
    Late,
    /// Like `Late`, and only while the mover has its permit. Otherwise the value stays staged.
    Withdraw,
    Strand,
}

pub enum PutBackResult {
    Back,
    Staged,
    /// The error says where the value is, or that it is lost.
    Astray(Reply),
}

impl Ending {
    /// From the reply on the ticket. RENAMENX refuses with a zero.
    pub fn of(answer: Option<&Reply>) -> Self {
        match answer {
            None => Self::Untaken,
            Some(reply) if reply.is_error() || reply.raw() == ":0\r\n" => Self::Refused,
            Some(_) => Self::Delivered,
        }
    }
}

impl Move {
    pub fn begin(context: &Context, intent: Intent, memory: (MemoryPermit, usize)) -> Self {
        let journal = Journal::near(context.cluster(), &intent);
        Self { memory: Some(memory).into(), ..Self::resume(context, journal, unique_id(), intent) }
    }

    pub fn resume(context: &Context, journal: Journal, id: String, intent: Intent) -> Self {
        let (context, memory, excess_size) = (context.clone(), None.into(), None.into());
        Self { context, id, journal, intent, memory, excess_size }
    }

    pub async fn permit(&self) -> Result<(), Reply> {
        let (gateway, slot) = (self.context.own_gateway(), slot_of(&self.intent.source));
        gateway.try_run(slot, &self.permit_query()).await.map(drop)
    }

    fn permit_query(&self) -> Query {
        Query::repeatable(&[b"SET", &self.at_source("permit")[..], b"", b"PX", LIFETIME])
    }

    /// Sends the permit and the intent on one link, which keeps their order, if one node takes
    /// both. The result says whether both ran. If not, the move is void, as a permit that is sent
    /// again would come after the intent.
    pub fn permit_and_record(&self) -> Option<impl Future<Output = bool> + use<>> {
        let gateway = self.context.own_gateway();
        let node = ready_owner(&gateway, slot_of(&self.intent.source))?;
        ready_owner(&gateway, self.journal.slot()).filter(|it| Rc::ptr_eq(it, &node))?;
        let [permit, record] =
            [self.permit_query(), self.journal.recording(&self.id, &self.intent)]
                .map(|query| gateway.ask(&node, &query, false));
        let has_run = |outcome| matches!(outcome, Outcome::<Reply>::Replied(it) if !it.is_error());
        Some(async move { has_run(permit.await) & has_run(record.await) })
    }

    pub async fn record(&self) -> Result<(), Reply> {
        let query = self.journal.recording(&self.id, &self.intent);
        self.context.own_gateway().try_run(self.journal.slot(), &query).await.map(drop)
    }

    /// Fails on a full node and waits for a migration, so that a move does not begin that could
    /// not end. The mover's token is void after `lifetime`, if that is given.
    pub async fn open_ticket(&self, lifetime: Option<Duration>) -> Result<Ticket, Reply> {
        let keys = [&self.at_destination("ticket")[..], &self.at_destination("copy")];
        self.claim_by(OPEN_TICKET, &keys, MOVER, lifetime).await
    }

    pub async fn shorten_ticket(&self, lifetime: Duration) -> Result<(), Reply> {
        self.claim(MOVER, Some(lifetime)).await.map(drop)
    }

    /// Reads the ticket, and opens it if there is none.
    async fn claim(&self, field: &[u8], lifetime: Option<Duration>) -> Result<Ticket, Reply> {
        self.claim_by(CLAIM, &[&self.at_destination("ticket")], field, lifetime).await
    }

    async fn claim_by(
        &self,
        body: &str,
        keys: &[&[u8]],
        field: &[u8],
        lifetime: Option<Duration>,
    ) -> Result<Ticket, Reply> {
        let millis = lifetime.map(|lifetime| lifetime.as_millis().to_string());
        let lifetime = millis.as_ref().map_or(LIFETIME, String::as_bytes);
        let query = script(body, keys, &[field, unique_id().as_bytes(), lifetime]);
        let reply = self.context.own_gateway().try_run(slot_of(keys[0]), &query).await?;
        let mut fields = reply.elements();
        let token = fields.next().and_then(|token| token.to_bytes()).unwrap_or_default();
        Ok(fields.next().map_or(Ticket::Open(token), Ticket::Answered))
    }

    pub async fn take(&self, gateway: &Rc<Gateway>) -> Taken {
        let Intent { source, action, .. } = &self.intent;
        let [permit, staged, origin] = self.notes_at_source();
        let capacity = self.memory.borrow().as_ref().map_or(0, |(_, capacity)| *capacity);
        let limit = limits(&self.context).iter().fold(capacity, |least, it| least.min(it.bytes));
        let limit = limit.to_string();
        let args: [&[u8]; 8] =
            [b"EVAL", TAKE.as_bytes(), b"4", &permit, source, &staged, &origin, limit.as_bytes()];
        let script = LargeQuery::of(Effect::Write, &[&args, &action.command()[..]].concat());
        let reply = match script.run(gateway, slot_of(source), self.large()).await {
            Ok(reply) if reply.is_error() => return Taken::InDoubt(reply),
            Err(failure @ Failure::OutcomeUnknown) => return Taken::InDoubt(failure.into()),
            Err(failure) => return Taken::Nothing(failure.into()),
            Ok(reply) => reply,
        };
        let size = |reply: &Reply| reply.as_integer().filter(|_| reply.raw().starts_with(b":"));
        match &reply.elements().collect::<Vec<_>>()[..] {
            [] => Taken::NoPermit,
            // For an element, a number is the size of one that was left where it is.
            [reply] if matches!(action, Action::Element { .. }) && size(reply).is_some() => {
                self.excess_size.set(size(reply).map(|size| size as usize));
                Taken::NoPermit
            }
            [reply] => Taken::Nothing(reply.clone()),
            [_, excess] => {
                self.excess_size.set(size(excess).map(|size| size as usize));
                Taken::TooLarge
            }
            [reply, dump @ ..] => Dump::from_replies(dump.iter().cloned())
                .map_or_else(|| Taken::InDoubt(reply.clone()), |it| Taken::Staged(self.load(it))),
        }
    }

    pub fn large(&self) -> Option<usize> {
        let memory = self.memory.borrow();
        memory.as_ref().and_then(|(permit, capacity)| permit.is_large().then_some(*capacity))
    }

    fn load(&self, value: Dump) -> Dump {
        self.memory.borrow_mut().iter_mut().for_each(|(it, _)| it.resize(2 * value.payload.len()));
        value
    }

    /// Withdraws the permit, and then reads the staged value, or finds why it cannot be carried. If
    /// there is none, none will come.
    pub async fn staged_for_good(&self) -> Result<Option<Result<Dump, Reply>>, Reply> {
        let (context, staged) = (&self.context, self.at_source("staged"));
        self.call("DEL", &self.at_source("permit"), &[]).await?;
        if self.large().is_none() {
            self.memory.take();
            let Some(size) = size_of_key(context, &staged).await? else { return Ok(None) };
            match reserve_memory(context, &self.intent, size).await {
                Ok(memory) => self.memory.replace(Some(memory)),
                Err(MemoryError::Full(error)) => return Ok(Some(Err(error))),
                Err(MemoryError::Other(error)) => return Err(error),
            };
        }
        match Dump::fetch(&context.own_gateway(), &staged, self.large(), true).await {
            Err(error) if error == too_large_to_dump() => Ok(Some(Err(error))),
            value => Ok(value?.map(|value| Ok(self.load(value)))),
        }
    }

    /// The mover's delivery. Its reply holds the one on the ticket, or nothing if the token is void.
    pub fn delivery(&self, token: &[u8], value: &Result<Dump, Reply>) -> LargeQuery {
        self.delivery_by([MOVER, token], self.deliverable(value), &self.intent.action, "")
    }

    async fn late_delivery(
        &self,
        token: &[u8],
        value: &Result<Dump, Reply>,
    ) -> Result<LargeQuery, Reply> {
        let Intent { action, fingerprint, .. } = &self.intent;
        let now = Fingerprint::of_type(&self.context, &self.intent).await?;
        let now = now.in_detail(&self.context, &self.intent).await?;
        let objection = now.objection(fingerprint.as_ref(), action).map(Reply::error);
        let value = objection.map_or_else(|| self.deliverable(value), Err);
        let gentle = if action.takes_whole_key() { &action.undoing() } else { action };
        Ok(self.delivery_by([RESCUER, token], value, gentle, OVERWRITTEN))
    }

    fn delivery_by(
        &self,
        [field, token]: [&[u8]; 2],
        value: Result<&Dump, Reply>,
        action: &Action,
        instead_of_zero: &str,
    ) -> LargeQuery {
        let (payload, expiry, refusal) = match &value {
            Ok(value) => (value.payload.clone(), &value.expiry[..], NOT_LOADED.as_bytes()),
            Err(error) => (Bytes::new(), "0", error.as_bytes().unwrap_or_default()),
        };
        self.context.services().across.copied_bytes.inc_by(payload.len() as u64);
        let (ticket, copy) = (self.at_destination("ticket"), self.at_destination("copy"));
        // RENAMENX may stand in for RENAME, whose client expects another reply.
        let stands_in: &[u8] = if *action == self.intent.action { b"" } else { b"OK" };
        let keys: [&[u8]; 4] = [b"3", &ticket, &copy, &self.intent.destination];
        let args = [field, token, refusal, instead_of_zero.as_bytes(), expiry.as_bytes()];
        let rest = [vec![stands_in], action.command()].concat();
        let (start, mut delivery) = ([b"EVAL", DELIVER.as_bytes()], LargeQuery::new(Effect::Read));
        delivery.push_with(&[&start[..], &keys, &args].concat(), &payload, &rest);
        delivery
    }

    /// With `Effect::Write` a lost connection is a failure, so the caller knows of it.
    pub async fn send_delivery(
        &self,
        delivery: &LargeQuery,
        effect: Effect,
    ) -> Result<Reply, Failure> {
        let (gateway, mut delivery) = (self.context.own_gateway(), delivery.clone());
        delivery.effect = effect;
        delivery.run(&gateway, slot_of(&self.intent.destination), self.large()).await
    }

    /// Goes on from any state up to a late delivery, and returns the reply on the ticket. `None`
    /// if nothing is staged, and nothing will be.
    pub async fn recover(&self) -> Result<Option<Reply>, Reply> {
        for _ in 0..ATTEMPTS {
            let token = match self.claim(RESCUER, None).await? {
                Ticket::Open(token) => token,
                Ticket::Answered(answer) => return Ok(Some(answer)),
            };
            let Some(value) = self.staged_for_good().await? else {
                // Someone else may have finished the move since the ticket was read.
                if let Ticket::Answered(answer) = self.claim(RESCUER, None).await? {
                    return Ok(Some(answer));
                }
                // The note of its origin outlasts a staged value that expired or was evicted.
                let origin = self.at_source("origin");
                let is_noted = ask_as_proxy(&self.context, "EXISTS", &origin, &[]).await?;
                if is_noted.as_integer() == Some(1) {
                    self.put_back(PutBack::Late).await?;
                }
                return Ok(None);
            };
            let delivery = self.late_delivery(&token, &value).await?;
            let reply = self.send_delivery(&delivery, Effect::Read).await?.into_result()?;
            if let Some(answer) = reply.elements().next() {
                return Ok(Some(answer));
            }
        }
        Err(Reply::unfinished("the ticket of the move kept lapsing"))
    }

    /// Leaves nothing of the move in the source's slot. A refused value must have been put back.
    pub async fn settle(&self, ending: Ending) -> Result<(), Reply> {
        let [permit, staged, origin] = self.notes_at_source();
        match ending {
            Ending::Untaken => self.call("DEL", &permit, &[]).await,
            Ending::Delivered => self.call("UNLINK", &staged, &[&permit, &origin]).await,
            Ending::Refused => Ok(()),
        }
    }

    pub async fn put_back(&self, manner: PutBack) -> Result<PutBackResult, Reply> {
        // A delivery may have used up the hold.
        Waited::reset();
        let Intent { source, action, .. } = &self.intent;
        let [permit, staged, origin] = self.notes_at_source();
        let (stranded, undoing) = (self.at_source("stranded"), action.undoing());
        let manner: &[u8] = match manner {
            PutBack::Return => b"return",
            PutBack::Late => b"late",
            PutBack::Withdraw => b"withdraw",
            PutBack::Strand => b"strand",
        };
        let keys = [&permit[..], &staged, &origin, source, &stranded];
        let lifetime = STRANDED_SECONDS.to_string();
        let args = [&[lifetime.as_bytes(), manner], &undoing.command()[..]].concat();
        let query = script(include_str!("put_back.lua"), &keys, &args);
        let fate = self.context.own_gateway().try_run(slot_of(source), &query).await?.text();
        let key = quoted(&stranded);
        let (what, whereabouts) = match fate.as_str() {
            "back" => return Ok(PutBackResult::Back),
            "staged" => return Ok(PutBackResult::Staged),
            "lost" => ("lost: its node evicted it, or failed over", String::new()),
            _ => (
                "stranded: it could land in neither key without undoing a later write",
                format!("; it is kept for a week under the key {key} on the cluster"),
            ),
        };
        if fate != "stranded before" {
            self.context.services().across.stranded_moves.inc();
            let [source, destination] = self.intent.keys().map(quoted);
            tracing::error!(
                "the value of a move from {source} to {destination} is {what}{whereabouts}"
            );
        }
        Ok(PutBackResult::Astray(Reply::unfinished(format!(
            "the value of the move between slots is {what}; see the proxies' logs"
        ))))
    }

    /// Ends a move that has been settled, and returns whether no one else had.
    pub async fn close(&self) -> Result<bool, Reply> {
        self.call("DEL", &self.at_destination("ticket"), &[]).await?;
        self.journal.clear(&self.context, &self.id).await
    }

    /// Like [`Self::close`], but the ticket stays for a while: the mover may be alive and need it.
    pub async fn close_with_receipt(&self) -> Result<bool, Reply> {
        self.call("PEXPIRE", &self.at_destination("ticket"), &[LIFETIME]).await?;
        self.journal.clear(&self.context, &self.id).await
    }

    async fn call(&self, command: &str, key: &[u8], args: &[&[u8]]) -> Result<(), Reply> {
        ask_as_proxy(&self.context, command, key, args).await.map(drop)
    }

    fn deliverable<'a>(&self, value: &'a Result<Dump, Reply>) -> Result<&'a Dump, Reply> {
        let value = value.as_ref().map_err(Reply::clone)?;
        check_size(&self.context, &self.intent, value.payload.len()).map(|()| value)
    }

    fn notes_at_source(&self) -> [Vec<u8>; 3] {
        ["permit", "staged", "origin"].map(|role| self.at_source(role))
    }

    fn at_source(&self, role: &str) -> Vec<u8> {
        scratch_key(slot_of(&self.intent.source), &format!("{role}:{}", self.id))
    }

    fn at_destination(&self, role: &str) -> Vec<u8> {
        scratch_key(slot_of(&self.intent.destination), &format!("{role}:{}", self.id))
    }
}

const NOT_LOADED: &str =
    "ERR slotmux: nothing was moved: the destination's node did not load the value";

/// A script that may be sent twice.
fn script(body: &str, keys: &[&[u8]], args: &[&[u8]]) -> Query {
    let count = keys.len().to_string();
    Query::repeatable(&[&[b"EVAL", body.as_bytes(), count.as_bytes()], keys, args].concat())
}

fn limits(context: &Context) -> [Limit<'_>; 2] {
    [Limit::on_copies(context), Limit::on_requests(context)]
}

pub fn check_size(context: &Context, intent: &Intent, bytes: usize) -> Result<(), Reply> {
    limits(context).iter().try_for_each(|limit| limit.check(intent.keys(), bytes))
}

/// What a dump may add to a value.
const FRAMING: usize = 1024;

/// The size of a list's element is unknown before it is taken. A larger one takes a second attempt.
const USUAL_ELEMENT: usize = 64 << 10;

/// Waits for the memory that a move's value takes on its way. Also returns the largest dump that fits.
pub async fn reserve_memory(
    context: &Context,
    intent: &Intent,
    size: Size,
) -> Result<(MemoryPermit, usize), MemoryError> {
    let ([source, destination], Size { bytes, memory }) = (intent.keys().map(slot_of), size);
    if memory > small_size(context) {
        wait_until_settled(context, source).await?;
        wait_until_settled(context, destination).await?;
    }
    // A script holds a copy of what passes through it.
    let needs = [
        Need { slot: source, expected: 2 * bytes, least: bytes, is_source: true },
        Need {
            slot: destination,
            expected: memory + 3 * bytes,
            least: memory + bytes,
            is_source: false,
        },
    ];
    let least = match intent.action {
        Action::Element { .. } => USUAL_ELEMENT.min(small_size(context)),
        _ => 0,
    };
    let capacity = (bytes + bytes / 8 + FRAMING).max(least);
    Ok((MemoryPermit::take(context, memory, capacity + bytes, needs.into_iter()).await?, capacity))
}
