//! The keys that a client watches, and the leased connection on which a server watches them.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use tokio::task::spawn_local;

use super::plan::Part;
use crate::cluster::{Failure, Lease, Outcome, Profile, Query, Refusal, Retry};
use crate::command::{Call, Kind};
use crate::execute::{Context, atomic, scripts};
use crate::keyspace::{Slot, slot_of};
use crate::resp::Reply;

/// What a queued command or a watched key is taken to cost beside its bytes.
pub const ENTRY_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Watch {
    /// By their stored names.
    pub keys: BTreeSet<Vec<u8>>,
    pub bytes: usize,
    pub spans_slots: bool,
    /// Does the watching, if the first keys were atomic.
    pub atomic: atomic::Watch,
    /// That of the first key.
    slot: Option<Slot>,
    /// The proxy's count of switches at the first WATCH.
    switches: u64,
    /// Missing although there are keys, if the proxy cannot tell whether they have changed.
    watching: Option<Box<WatchLease>>,
}

/// A connection that has watched all of the keys from the start.
struct WatchLease {
    lease: Lease,
    term: u32,
    /// Who the connection acts as. HELLO or AUTH may have changed the client since.
    profile: Profile,
    /// What it has selected on a standalone server. If that is not the profile's, it is not reused.
    db: u32,
}

impl WatchLease {
    /// Returns false if the connection could not be brought to the client's database.
    async fn follow_select(&mut self, client: &Profile) -> bool {
        let select = Query::read(&["SELECT", &client.db.to_string()]);
        std::mem::replace(&mut self.db, client.db) == client.db
            || matches!(self.lease.exchange_promptly(&select).await, Outcome::Replied(it) if !it.is_error())
    }

    fn is_reliable(&mut self, client: &Profile) -> bool {
        let (node, connection) = (&self.lease.node, &mut self.lease.connection);
        (self.profile.protocol, &self.profile.user) == (client.protocol, &client.user)
            && node.term() == self.term
            && !node.is_written_off()
            && connection.is_quiet()
    }
}

impl Watch {
    pub fn slot(&self) -> Option<Slot> {
        self.slot
    }

    /// No server has watched the keys across a switch.
    pub fn is_outdated(&self, context: &Context) -> bool {
        self.slot.is_some() && self.switches != context.settings().in_force.switches
    }

    /// The same keys under the names of another layout, with no connection.
    pub fn renamed(&self, from: &Context, to: &Context) -> Self {
        let keys = self.keys.iter().filter_map(|key| {
            let (db, key) = from.names().original(key)?;
            Some(to.names().stored(if from.is_standalone() { from.db } else { db }, key).into())
        });
        let keys: BTreeSet<Vec<u8>> = keys.collect();
        let slot = keys.first().map(|key| slot_of(key));
        let spans_slots = keys.iter().any(|key| Some(slot_of(key)) != slot);
        Self { keys, slot, spans_slots, ..Self::default() }
    }

    /// Runs a prepared WATCH.
    ///
    /// Keys in several slots are accepted, and EXEC is refused. An error here would leave a client
    /// that has pipelined its transaction to run it unguarded. For the same reason the keys count
    /// as watched even if the cluster could not be reached.
    pub async fn add(&mut self, context: &Context, call: &Call) -> Reply {
        if call.key_positions.is_empty() || self.is_outdated(context) {
            return Reply::OK;
        }
        let (slot, earlier_slot) = (crate::execute::slot_for(context, call), self.slot);
        (self.slot, self.switches) =
            (earlier_slot.or(Some(slot)), context.settings().in_force.switches);
        for key in call.keys() {
            if self.keys.insert(key.into()) {
                self.bytes += key.len() + ENTRY_OVERHEAD;
            }
        }
        let mut keys = call.keys().map(|key| context.names().original(key));
        let is_agreed = |key: Option<(u32, &[u8])>| {
            key.is_some_and(|(db, key)| atomic::is_agreed(context, db, key))
        };
        if !self.atomic.is_empty() || earlier_slot.is_none() && keys.any(is_agreed) {
            return Box::pin(self.atomic.add(context, call)).await;
        }
        self.spans_slots |= call.spans_slots() && !context.is_standalone()
            || earlier_slot.is_some_and(|it| it != slot);
        if self.spans_slots {
            self.end_lease();
            return Reply::OK;
        }
        let query = Query::repeating(call);
        if earlier_slot.is_none() {
            let (lease, reply) = match Retry::new(&context.gateway, slot).run_leased(&query).await {
                Ok(answered) => answered,
                Err(failure) => return failure.into(),
            };
            let (term, profile) = (lease.node.term(), context.gateway.profile.clone());
            self.watching = (!reply.is_error())
                .then(|| Box::new(WatchLease { lease, term, db: profile.db, profile }));
            return reply;
        }
        let Some(mut watching) = self.watching.take() else { return Reply::OK };
        if !watching.follow_select(&context.gateway.profile).await {
            return Reply::OK;
        }
        match watching.lease.exchange_promptly(&query).await {
            Outcome::Replied(reply) if reply.is_error() => return reply,
            Outcome::Replied(_) => self.watching = Some(watching),
            Outcome::Refused(refusal) => learn_from(context, slot, refusal).await,
            Outcome::Lost => {}
        }
        Reply::OK
    }

    /// Runs the part, which is made of `calls`, if the keys have not changed. Otherwise, or if that
    /// is in doubt, the reply is null. Past the part's replies, an array may have more.
    pub async fn exec(
        &mut self,
        context: &Context,
        part: &Part,
        calls: impl Iterator<Item = &Call> + Clone,
    ) -> Result<Reply, Failure> {
        let aborted = || Ok(Reply::null_array(context.protocol()));
        track_reads(context, calls.clone()).await;
        let Some(mut watching) = self.watching.take() else { return aborted() };
        let profile = &context.gateway.profile;
        if !watching.is_reliable(profile) || !watching.follow_select(profile).await {
            return aborted();
        }
        if part.needs_whole_slot && context.cluster().is_migrating(part.slot) {
            // The client's next attempt is made once the script can reach all of its keys.
            scripts::retry(context, part.slot, true).await?;
            return aborted();
        }
        let (is_reusable, mut lease) = (watching.db == watching.profile.db, watching.lease);
        let query = Query::transaction(part.queries().chain(self.guard(calls)));
        match lease.exchange_promptly(&query).await {
            Outcome::Replied(reply) => {
                // Only an EXEC that was understood has cleared the connection.
                if !reply.is_error() && is_reusable {
                    lease.release();
                }
                Ok(reply)
            }
            Outcome::Refused(refusal) => {
                is_reusable.then(|| lease.end_after(&refusal));
                learn_from(context, part.slot, refusal).await;
                aborted()
            }
            lost => context.gateway.judge(&lease.node, &query, lost)?.or_else(|_| aborted()),
        }
    }

    /// A node refuses an EXEC unless the keys of its commands are there, but does not look at the
    /// watched ones. A missing one may have been created on another node meanwhile, so a command is
    /// added that names them.
    fn guard<'a>(&self, calls: impl Iterator<Item = &'a Call>) -> Option<Query> {
        let mut unnamed: BTreeSet<&[u8]> = self.keys.iter().map(Vec::as_slice).collect();
        for key in calls.flat_map(Call::keys) {
            unnamed.remove(key);
        }
        (!unnamed.is_empty()).then(|| Query::exists(unnamed))
    }

    pub fn end(&mut self) {
        self.atomic.end();
        self.end_lease();
        *self = Self::default();
    }

    /// The lease is cleaned in the background, so that a sick node does not hold the client up.
    fn end_lease(&mut self) {
        let Some(watching) = self.watching.take().filter(|it| it.db == it.profile.db) else {
            return;
        };
        let mut lease = watching.lease;
        spawn_local(async move {
            let outcome = lease.exchange_promptly(&Query::read(&["UNWATCH"])).await;
            if matches!(outcome, Outcome::Replied(reply) if !reply.is_error()) {
                lease.release();
            }
        });
    }
}

/// A node reports changes only to keys that were read on a tracking link, which a lease is not. So
/// before a tracking client reads on a lease, its keys are read on such a link as well.
async fn track_reads(context: &Context, calls: impl Iterator<Item = &Call>) {
    if !context.gateway.profile.tracking {
        return;
    }
    let gateway = context.own_gateway();
    let may_read =
        |call: &&Call| call.command.flags.read_only || matches!(call.command.kind, Kind::Script(_));
    let keys = calls.filter(may_read).flat_map(Call::keys);
    // What makes one of these fail also invalidates the key.
    let read = async |key| gateway.run(slot_of(key), &Query::read(&[b"EXISTS", key])).await;
    join_all(keys.map(read)).await;
}

/// Lets the client's next attempt find the slot.
async fn learn_from(context: &Context, slot: Slot, refusal: Refusal) {
    // The transaction is aborted whether or not the slot can be reached.
    let _ = Retry::new(&context.gateway, slot).absorb(refusal).await;
}
