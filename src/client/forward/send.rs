//! Gives a request its place in the reply order, and puts it on a link.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use super::parts::PartEncoder;
use super::receive::{answer, set_aside};
use crate::client::ordering::{Fate, Label, Likeness, Ticket, Way};
use crate::client::state::Client;
use crate::cluster::{Effect, Link, LinkSet, ReplicaRead, Risk};
use crate::command::{Call, Kind};
use crate::execute::fan_out::Split;
use crate::execute::{self, Context, pubsub, scripts, wide};
use crate::hotkeys::HotRead;
use crate::keyspace::{Slot, slot_of};
use crate::net::{LARGE, Piece};
use crate::resp::{Reply, Request};

/// `None` if the request must wait until the earlier ones have been answered.
pub type Sent = Option<()>;

#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub client: &'a Rc<Client>,
    pub context: &'a Context,
}

impl Sender<'_> {
    /// Forwards a request whose only key, `key`, is its first argument.
    #[inline(always)]
    pub fn sole(self, label: Label, key: &[u8], request: Request<'_>) -> Sent {
        let (slot, worker) = (slot_of(key), self.client.worker());
        if request.owner().is_none()
            && !worker.detours[usize::from(label.is_write)].get()
            && !worker.nodes_have_limits.get()
            && let Some(link) = self.plain_link(slot, label.is_write)
        {
            self.note_key(label, key);
            self.send_plain(&link, Label { slot, ..label }, request.raw());
            return Some(());
        }
        self.sole_with_care(Label { slot, ..label }, key, request)
    }

    /// The main link to a slot's owner, if nothing that the client has in flight is in the way.
    #[inline(always)]
    fn plain_link(self, slot: Slot, is_write: bool) -> Option<Rc<Link>> {
        self.client.socket.pipeline(move |it| it.is_clear_for(slot, is_write)).then_some(())?;
        self.context.gateway.direct_link(LinkSet::MAIN, slot)
    }

    #[inline(never)]
    fn sole_with_care(self, label: Label, key: &[u8], request: Request<'_>) -> Sent {
        let set = self.admit(label, None, request, [label.slot].into_iter())?;
        self.note_key(label, key);
        if self.client.worker().detours[usize::from(label.is_write)].get() {
            return self.detour(label, set, request);
        }
        self.send(label, set, Way::Plain, piece_of(request));
        Some(())
    }

    /// Tells INFO and hot-key detection.
    #[inline(always)]
    fn note_key(self, label: Label, key: &[u8]) {
        if label.is_write {
            wide::note_written(self.context, key);
        }
        self.context.executor.hot_keys.observe(key, effect_of(label));
    }

    #[inline(always)]
    fn send_plain(self, link: &Link, label: Label, request: &[u8]) {
        let bytes = request.len();
        let ticket = self.client.socket.pipeline(
            #[inline(always)]
            move |it| it.send_plain(label, bytes),
        );
        link.send_for(Piece::Small(request), self.client, ticket);
    }

    /// Like the end of [`Self::sole`], when a request need not go to its owner by itself.
    #[inline(never)]
    fn detour(self, label: Label, set: LinkSet, request: Request<'_>) -> Sent {
        let (socket, gateway) = (&self.client.socket, &self.context.gateway);
        if !label.is_write
            && socket.worker.detours_reads.get()
            && self.read_elsewhere(label, Way::Plain, request)
        {
            return Some(());
        }
        if socket.worker.combines.get() {
            let combiner = &self.context.executor.hot_keys.combiner;
            let booking =
                combiner.book(label.command?, request, || gateway.direct_link(set, label.slot));
            combiner.make_way(socket.id, label.slot, booking.as_ref())?;
            if let Some(booking) = booking {
                match socket.pipeline(|it| it.send(label, set, Way::Plain, request.raw().len())) {
                    Ok(ticket) => combiner.send(
                        booking,
                        (socket.id, label.slot),
                        request,
                        self.client.clone(),
                        ticket,
                    ),
                    Err(ticket) => set_aside(socket, ticket, piece_of(request), Fate::NotRun, 0),
                }
                return Some(());
            }
        }
        self.send(label, set, Way::Plain, piece_of(request));
        Some(())
    }

    /// Sends the client's requests that wait to be combined in these slots.
    fn make_way(self, mut slots: impl Iterator<Item = Slot>) -> Sent {
        let (socket, combiner) = (&self.client.socket, &self.context.executor.hot_keys.combiner);
        match socket.worker.combines.get() {
            true => slots.try_for_each(|slot| combiner.make_way(socket.id, slot, None)),
            false => Some(()),
        }
    }

    /// Like [`Self::sole`], when the key needs its stored name.
    #[inline(never)]
    pub fn mapped(self, label: Label, request: Request<'_>) -> Sent {
        let (context, scratch) = (self.context, &self.client.worker().scratch);
        let key = context.names().stored(context.db, request.arg(1));
        let (mut encoded, mut sent) = (scratch.take(), Some(()));
        encoded.clear();
        request.write_with_key(&key, &mut encoded);
        context.executor.parse_again(&encoded, |request| {
            sent = self.sole(Label { needs_amending: true, ..label }, &key, request);
        });
        scratch.set(encoded);
        sent
    }

    /// Forwards any prepared call of one slot.
    pub fn call(self, label: Label, call: &Call) -> Sent {
        let (context, kind) = (self.context, call.command.kind);
        let (slot, is_script) = (execute::slot_for(context, call), matches!(kind, Kind::Script(_)));
        let label = Label { slot, is_message: kind == Kind::Publish, ..label };
        let likeness = (call.key_positions.len() > 1).then(|| likeness_of(call));
        let set = self.admit(label, likeness, call.view(), [slot].into_iter())?;
        self.make_way([slot].into_iter())?;
        let mut way = if likeness.is_some() { Way::Fragile(likeness) } else { Way::Plain };
        context.before_sending(call);
        let socket = &self.client.socket;
        if label.is_message && socket.pipeline(|it| it.holds_messages()) {
            let (request, began) = (call.request.raw().clone(), socket.activity.last_read.get());
            socket.pipeline(|it| it.hold_message(label, set, request, began));
            return Some(());
        }
        let detours = !label.is_write && !is_script && self.client.worker().detours_reads.get();
        if detours && self.read_elsewhere(label, way, call.view()) {
            return Some(());
        }
        // The end of an outage could make a script's refusal look like its own error.
        let is_risky = is_script && context.snapshot.view.problem.is_some();
        let must_pause = label.is_message && pubsub::must_pause(context, slot);
        let may_go = socket.pipeline(|it| it.is_flowing()) && !is_risky && !must_pause;
        let link = context.gateway.direct_link(set, slot).filter(|_| may_go);
        if link.as_ref().is_some_and(|link| scripts::send_body_ahead(context, call, link)) {
            way = Way::Fragile(None);
        }
        self.send_on(link, label, set, way, Piece::of(call.request.raw()));
        Some(())
    }

    /// Otherwise some feature must see each of a transaction's commands, or choose its link.
    pub fn takes_transactions(self) -> bool {
        let (client, worker) = (self.client, self.client.worker());
        !(worker.executor.spreads_hot_keys
            || worker.nodes_have_limits.get()
            || client.tracking.is_on()
            || client.socket.pipeline(|it| it.has_special_links()))
    }

    /// Forwards MULTI, its commands and EXEC as one request.
    pub fn whole(self, label: Label, whole: &execute::transaction::Whole<'_>) -> Sent {
        let (socket, slot, request) = (&self.client.socket, whole.slot, &whole.query.bytes);
        let label = Label { slot, is_write: true, needs_amending: true, ..label };
        let mut keys = Vec::from_iter(whole.calls.iter().flat_map(|call| call.keys()));
        keys.sort_unstable();
        keys.dedup();
        let likeness = (keys.len() > 1).then(|| hash_of(keys.into_iter()));
        socket.pipeline(|it| !it.must_wait(label, likeness)).then_some(())?;
        self.make_way([slot].into_iter())?;
        whole.calls.iter().for_each(|call| self.context.before_sending(call));
        let (way, bytes) =
            (if likeness.is_some() { Way::Fragile(likeness) } else { Way::Plain }, request.len());
        let sent = socket.pipeline(|it| it.send(label, LinkSet::MAIN, way, bytes));
        match (sent, self.context.gateway.direct_link(LinkSet::MAIN, slot)) {
            (Ok(ticket), Some(link)) => link.send_query(&whole.query, self.client.clone(), ticket),
            (Ok(ticket) | Err(ticket), _) => {
                set_aside(socket, ticket, Piece::of(request), Fate::NotRun, 0)
            }
        }
        Some(())
    }

    /// Forwards one part of a fan-out for each slot.
    pub fn split(self, label: Label, request: Request<'_>, split: Split) -> Sent {
        let socket = &self.client.socket;
        let set = self.admit(label, None, request, split.parts().map(|part| part.slot()))?;
        self.make_way(split.parts().map(|part| part.slot()))?;
        let detours = !label.is_write && socket.worker.detours_reads.get();
        let whole = socket.pipeline(|it| it.reserve(label, Way::Plain));
        let mut encoder = PartEncoder::new(request, &split, socket.worker.scratch.take());
        let (is_plain, mut ready) = (set == LinkSet::MAIN && !detours, Vec::new());
        for (part, number) in split.parts().zip(1..) {
            let (slot, has_one_key) = (part.slot(), part.key_indexes().len() == 1);
            for index in part.key_indexes() {
                self.note_key(label, request.arg(index));
            }
            let encoded = encoder.encode(part);
            if is_plain
                && has_one_key
                && encoded.len() < LARGE
                && let Some(link) = self.plain_link(slot, label.is_write)
            {
                self.send_plain(&link, Label { slot, part: number, ..label }, encoded);
            } else {
                let way = if has_one_key { Way::Plain } else { Way::Fragile(None) };
                let label = Label { slot, part: number, ..label };
                ready.extend(self.send_part(label, set, way, detours, &mut encoder));
            }
        }
        socket.worker.scratch.set(encoder.into_buffer());
        socket.pipeline(|it| it.set_split(whole, split));
        for (ticket, reply) in ready {
            answer(self.client, ticket, &[], &reply, 0);
        }
        Some(())
    }

    /// Sends the part that was encoded last, or returns its cached reply.
    #[inline(never)]
    fn send_part(
        self,
        label: Label,
        set: LinkSet,
        way: Way,
        detours: bool,
        encoder: &mut PartEncoder<'_>,
    ) -> Option<(Ticket, Reply)> {
        let mut cached = None;
        if encoder.last().len() >= LARGE {
            self.send(label, set, way, Piece::Large(&encoder.take_last()));
        } else if detours {
            self.context.executor.parse_again(encoder.last(), |part| {
                match self.route_read(label, way, part) {
                    Route::Owner => self.send(label, set, way, piece_of(part)),
                    Route::Cached(ticket, reply) => cached = Some((ticket, reply)),
                    Route::Elsewhere => {}
                }
            });
        } else {
            self.send(label, set, way, Piece::Small(encoder.last()));
        }
        cached
    }

    /// The links for a request on these slots, or `None` if it must wait.
    #[inline(always)]
    fn admit(
        self,
        label: Label,
        likeness: Likeness,
        request: Request<'_>,
        slots: impl Iterator<Item = Slot> + Clone + Send,
    ) -> Option<LinkSet> {
        let (socket, mut to_check) = (&self.client.socket, slots.clone());
        let is_special = socket.pipeline(|it| {
            let must_wait = |slot| it.must_wait(Label { slot, ..label }, likeness);
            (!label.is_write || !to_check.any(must_wait)).then(|| it.has_special_links())
        })?;
        if !is_special && !socket.worker.nodes_have_limits.get() {
            return Some(LinkSet::MAIN);
        }
        let follows_write = socket.pipeline(|it| slots.into_iter().any(|slot| it.is_written(slot)));
        self.choose_links(label, request, follows_write)
    }

    #[inline(never)]
    fn choose_links(
        self,
        label: Label,
        request: Request<'_>,
        follows_write: bool,
    ) -> Option<LinkSet> {
        let (command, gateway) = (label.command?, &self.context.gateway);
        // On another link, a reply could come after the news that its key has changed.
        if gateway.profile.tracking {
            return Some(LinkSet::MAIN);
        }
        let risk = match command.flags.read_only && !matches!(command.kind, Kind::Script(_)) {
            true if follows_write => Risk::ReadAfterWrite,
            true => Risk::Read,
            false if command.may_return_data(request) => Risk::WriteWithData,
            false => Risk::Write,
        };
        self.client.socket.choose_links(risk, gateway)
    }

    #[inline(always)]
    fn send(self, label: Label, set: LinkSet, way: Way, request: Piece<'_>) {
        self.send_on(self.context.gateway.direct_link(set, label.slot), label, set, way, request);
    }

    /// Without a link, or behind a request that was refused, it is left to recovery.
    #[inline(always)]
    fn send_on(
        self,
        link: Option<Rc<Link>>,
        label: Label,
        set: LinkSet,
        way: Way,
        request: Piece<'_>,
    ) {
        let bytes = request.len();
        let sent = self.client.socket.pipeline(
            #[inline(always)]
            move |it| it.send(label, set, way, bytes),
        );
        match (sent, link) {
            (Ok(ticket), Some(link)) => link.send_for(request, self.client, ticket),
            (Ok(ticket) | Err(ticket), _) => {
                set_aside(&self.client.socket, ticket, request, Fate::NotRun, 0)
            }
        }
    }

    /// Returns false if the read is left to the owner.
    #[inline(never)]
    fn read_elsewhere(self, label: Label, way: Way, request: Request<'_>) -> bool {
        match self.route_read(label, way, request) {
            Route::Owner => return false,
            Route::Cached(ticket, reply) => answer(self.client, ticket, request.raw(), &reply, 0),
            Route::Elsewhere => {}
        }
        true
    }

    /// Sends a read to a hot key's copy or a replica if it can, or finds the cached reply.
    fn route_read(self, label: Label, way: Way, request: Request<'_>) -> Route {
        let (Self { client, context }, slot) = (self, label.slot);
        let (socket, gateway) = (&client.socket, &context.gateway);
        let is_free = client.may_detour() && !socket.pipeline(|it| it.is_written(slot));
        if let Some(command) = label.command.filter(|it| is_free && it.flags.pure_read) {
            let has_one_key =
                command.has_sole_key() || command.fans_out() && request.arg_count() == 2;
            if has_one_key && context.executor.spreads_hot_keys && gateway.profile.user.is_none() {
                let reserve = |way| socket.pipeline(|it| it.reserve(label, way));
                match context.executor.hot_keys.read(
                    gateway,
                    command,
                    request,
                    request.arg(1),
                    slot,
                ) {
                    HotRead::Owner => {}
                    HotRead::Ready(reply) => return Route::Cached(reserve(Way::Plain), reply),
                    HotRead::Later(reply) => {
                        let (client, ticket, began) =
                            (client.clone(), reserve(Way::Fragile(None)), socket.worker.now());
                        tokio::task::spawn_local(async move {
                            let reply = reply.await;
                            answer(&client, ticket, &[], &reply, client.worker().now() - began);
                        });
                        return Route::Elsewhere;
                    }
                }
            }
            // Other replies about several keys would not show that one of them has migrated.
            if (has_one_key || command.flags.shows_each_key)
                && socket.pipeline(|it| it.is_flowing())
                && let Some(replica) = gateway.replica_link(slot)
            {
                let bytes = request.raw().len();
                let (Ok(ticket) | Err(ticket)) =
                    socket.pipeline(|it| it.send(label, LinkSet::REPLICA, way, bytes));
                let read = ReplicaRead { receiver: client.clone(), has_many_keys: !has_one_key };
                replica.send(piece_of(request), Rc::new(read), ticket);
                return Route::Elsewhere;
            }
        }
        Route::Owner
    }
}

enum Route {
    Owner,
    Cached(Ticket, Reply),
    Elsewhere,
}

#[inline]
fn effect_of(label: Label) -> Effect {
    if label.is_write { Effect::Write } else { Effect::Read }
}

#[inline]
fn piece_of(request: Request<'_>) -> Piece<'_> {
    request.owner().map_or(Piece::Small(request.raw()), Piece::of)
}

fn likeness_of(call: &Call) -> u64 {
    match matches!(call.command.kind, Kind::Script(_)) && scripts::is_guarded(call) {
        true => hash_of(call.slot().into_iter()),
        false => hash_of(call.keys()),
    }
}

fn hash_of(parts: impl Iterator<Item: Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.for_each(|part| part.hash(&mut hasher));
    hasher.finish()
}
