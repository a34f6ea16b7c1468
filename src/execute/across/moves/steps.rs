//! The steps of one move. Every step but the taking may be repeated, by any proxy.
//!
//! The scripts that touch several keys name one that does not exist, so a slot that is migrating
//! refuses them before they start.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use bytes::Bytes;

use super::ATTEMPTS;
use super::intent::Intent;
use super::ledger::Ledger;
use crate::cluster::{Effect, Failure, Gateway, Unit};
use crate::execute::Context;
use crate::execute::across::parcel::{Parcel, check_size};
use crate::execute::across::{ask_as_proxy, scratch_key};
use crate::keyspace::{quoted, slot_of};
use crate::resp::Reply;

/// The milliseconds for which a permit, an open ticket and a rescuer's receipt last.
const LIFETIME: &[u8] = b"30000";
/// The seconds for which a value that no key would take is kept: a week.
const STRANDED_LIFETIME: &[u8] = b"604800";

pub struct Move {
    context: Context,
    id: String,
    ledger: Ledger,
    pub intent: Intent,
}

pub enum Ticket {
    Open(Bytes),
    /// The reply of the command that delivered, or failed to.
    Answered(Reply),
}

pub enum Taken {
    Staged(Parcel),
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

impl Ending {
    /// From the reply on the ticket. RENAMENX refuses with a zero.
    pub fn of(verdict: Option<&Reply>) -> Self {
        match verdict {
            None => Self::Untaken,
            Some(reply) if reply.is_error() || reply.raw() == ":0\r\n" => Self::Refused,
            Some(_) => Self::Delivered,
        }
    }
}

impl Move {
    pub fn begin(context: &Context, intent: &Intent) -> Self {
        Self::resume(context, Ledger::near(context.cluster(), intent), unique_id(), intent.clone())
    }

    pub fn resume(context: &Context, ledger: Ledger, id: String, intent: Intent) -> Self {
        Self { context: context.clone(), id, ledger, intent }
    }

    pub async fn permit(&self) -> Result<(), Reply> {
        self.call("SET", &self.at_source("permit"), &[b"", b"PX", LIFETIME]).await
    }

    pub async fn record(&self) -> Result<(), Reply> {
        self.ledger.record(&self.context, &self.id, &self.intent).await
    }

    /// Fails on a full node, so that a move does not begin. One that has begun may always end.
    pub async fn open_ticket(&self) -> Result<Ticket, Reply> {
        self.claim_by(include_str!("claim.lua")).await
    }

    /// Reads the ticket, and opens it if there is none.
    async fn claim(&self) -> Result<Ticket, Reply> {
        self.claim_by(concat!("#!lua flags=allow-oom\n", include_str!("claim.lua"))).await
    }

    async fn claim_by(&self, body: &str) -> Result<Ticket, Reply> {
        let (ticket, token) = (self.at_destination("ticket"), unique_id());
        let unit = script(body, &[&ticket], &[token.as_bytes(), LIFETIME]);
        let reply = self.context.own_gateway().try_run(slot_of(&ticket), &unit).await?;
        let mut fields = reply.elements();
        let token = fields.next().and_then(|token| token.to_bytes()).unwrap_or_default();
        Ok(fields.next().map_or(Ticket::Open(token), Ticket::Answered))
    }

    pub async fn take(&self, gateway: &Rc<Gateway>) -> Taken {
        let Intent { source, action, .. } = &self.intent;
        let keys = [&self.at_source("permit")[..], source, &self.at_source("staged")];
        let unit = script(include_str!("take.lua"), &keys, &action.command());
        let reply =
            match gateway.run(slot_of(source), &Unit { effect: Effect::Write, ..unit }).await {
                Ok(reply) if reply.is_error() => return Taken::InDoubt(reply),
                Err(failure @ Failure::OutcomeUnknown) => return Taken::InDoubt(failure.into()),
                Err(failure) => return Taken::Nothing(failure.into()),
                Ok(reply) => reply,
            };
        let mut replies = reply.elements();
        match (replies.next(), Parcel::from_replies(replies)) {
            (_, Some(parcel)) => Taken::Staged(parcel),
            (Some(reply), None) => Taken::Nothing(reply),
            (None, None) => Taken::NoPermit,
        }
    }

    /// The reply on the ticket afterwards, or `None` if the token is no longer the ticket's. The
    /// inner error is the node's, about the script.
    pub async fn deliver(
        &self,
        gateway: &Rc<Gateway>,
        token: &[u8],
        parcel: &Parcel,
    ) -> Result<Result<Option<Reply>, Reply>, Failure> {
        let Intent { destination, action, .. } = &self.intent;
        let excess = check_size(&self.context, &self.intent.keys(), parcel.payload.len()).err();
        let (payload, refusal) = match &excess {
            None => (&parcel.payload[..], NOT_LOADED.as_bytes()),
            Some(error) => (&b""[..], error.as_bytes().unwrap_or_default()),
        };
        let keys = [&self.at_destination("ticket")[..], &self.at_destination("copy"), destination];
        let args = [&[token, refusal, parcel.expiry.as_bytes(), payload], &action.command()[..]];
        let unit = script(include_str!("deliver.lua"), &keys, &args.concat());
        let reply = gateway.run(slot_of(destination), &unit).await?;
        self.context.services().across.report.copied_bytes.inc_by(payload.len() as u64);
        Ok(reply.into_result().map(|reply| reply.elements().next()))
    }

    /// Goes on from any state up to the delivery, and returns the reply on the ticket. `None` if
    /// nothing is staged, and nothing will be.
    pub async fn recover(&self) -> Result<Option<Reply>, Reply> {
        let gateway = self.context.own_gateway();
        for _ in 0..ATTEMPTS {
            let token = match self.claim().await? {
                Ticket::Open(token) => token,
                Ticket::Answered(verdict) => return Ok(Some(verdict)),
            };
            self.call("DEL", &self.at_source("permit"), &[]).await?;
            let Some(parcel) = Parcel::copy_of(&gateway, &self.at_source("staged")).await? else {
                // Someone else may have finished the move since the ticket was read.
                return Ok(match self.claim().await? {
                    Ticket::Open(_) => None,
                    Ticket::Answered(verdict) => Some(verdict),
                });
            };
            if let Some(verdict) = self.deliver(&gateway, &token, &parcel).await?? {
                return Ok(Some(verdict));
            }
        }
        Err(Reply::error("ERR slotmux: the ticket of the move kept lapsing"))
    }

    /// Leaves nothing of the move in the source's slot.
    pub async fn settle(&self, ending: Ending) -> Result<(), Reply> {
        match ending {
            Ending::Untaken => self.call("DEL", &self.at_source("permit"), &[]).await,
            Ending::Delivered => self.call("UNLINK", &self.at_source("staged"), &[]).await,
            Ending::Refused => self.put_back().await,
        }
    }

    async fn put_back(&self) -> Result<(), Reply> {
        let Intent { source, destination, action } = &self.intent;
        let (stranded, undoing) = (self.at_source("stranded"), action.undoing());
        let keys = [&self.at_source("staged")[..], source, &stranded];
        let args = [&[STRANDED_LIFETIME], &undoing.command()[..]].concat();
        let unit = script(include_str!("put_back.lua"), &keys, &args);
        if !self.context.own_gateway().try_run(slot_of(source), &unit).await?.is_null() {
            self.context.services().across.report.stranded_moves.inc();
            tracing::error!(
                "both {} and {} were overwritten during a move between them; the value is kept \
                 for a week under the key {} on the cluster",
                quoted(source),
                quoted(destination),
                quoted(&stranded)
            );
        }
        Ok(())
    }

    /// Ends a move that has been settled, and returns whether no one else had.
    pub async fn close(&self) -> Result<bool, Reply> {
        self.call("DEL", &self.at_destination("ticket"), &[]).await?;
        self.ledger.clear(&self.context, &self.id).await
    }

    /// Like [`Self::close`], but the ticket stays for a while: the mover may be alive and need it.
    pub async fn close_with_receipt(&self) -> Result<bool, Reply> {
        self.call("PEXPIRE", &self.at_destination("ticket"), &[LIFETIME]).await?;
        self.ledger.clear(&self.context, &self.id).await
    }

    async fn call(&self, command: &str, key: &[u8], args: &[&[u8]]) -> Result<(), Reply> {
        ask_as_proxy(&self.context, &[command], key, args).await.map(drop)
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
fn script(body: &str, keys: &[&[u8]], args: &[&[u8]]) -> Unit {
    let count = keys.len().to_string();
    Unit::repeatable(&[&[b"EVAL", body.as_bytes(), count.as_bytes()], keys, args].concat())
}

/// 128 bits from the hasher's keys, which the operating system seeds.
fn unique_id() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}
