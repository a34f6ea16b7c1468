//! The pipelined path: a request takes a place in the reply order and goes onto a shared link.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use super::Client;
use super::dispatch::Flow;
use super::hazards::Likeness;
use super::order::{Label, Ticket};
use super::pipeline::Pipeline;
use super::recovery::Fate;
use crate::cluster::{Effect, Gateway, Link, LinkSet, ReplicaRead, Risk};
use crate::command::{Call, Command, Kind};
use crate::execute::fan_out::Split;
use crate::execute::{self, Finished, Ran, pubsub, scripts, wide};
use crate::hotkeys::HotRead;
use crate::keyspace::slot_of;
use crate::net::{LARGE, Piece};
use crate::resp::{Reply, Request};

impl Label {
    #[inline]
    pub fn of(command: &'static Command) -> Self {
        Self { command: Some(command), is_write: !command.flags.read_only, ..Self::default() }
    }

    #[inline]
    pub fn finished<'a>(&self, request: &'a [u8], ran: Ran<'a>) -> Finished<'a> {
        Finished::Forwarded { slot: self.slot, is_write: self.is_write, request, ran }
    }

    #[inline]
    fn effect(&self) -> Effect {
        if self.is_write { Effect::Write } else { Effect::Read }
    }
}

#[inline]
fn piece_of(request: Request<'_>) -> Piece<'_> {
    request.owner().map_or(Piece::Small(request.raw()), Piece::of)
}

impl Client {
    /// Forwards a request whose only key, `key`, is its first argument.
    #[inline(always)]
    pub(super) fn forward_sole(
        self: &Rc<Self>,
        label: Label,
        key: &[u8],
        request: Request<'_>,
    ) -> Flow {
        let label = Label { slot: slot_of(key), ..label };
        let (pipeline, context) = (&mut *self.pipeline.borrow_mut(), self.context.borrow());
        let follows_write = |it: &Pipeline| it.hazards.is_written(label.slot);
        let Some(set) = self.choose_links(pipeline, label, request, follows_write) else {
            return Flow::Park;
        };
        if label.is_write {
            if pipeline.hazards.bars_write(label.slot, None) {
                return Flow::Park;
            }
            pipeline.hazards.note_write(label.slot);
            wide::note_written(&context, key);
        }
        self.worker.executor.hot_keys.observe(key, label.effect());
        if !label.is_write && (self.worker.detours_reads() || set != LinkSet::MAIN) {
            self.send_read(pipeline, &context.gateway, set, label, request);
        } else {
            self.send(
                pipeline,
                label,
                piece_of(request),
                context.gateway.direct_link(set, label.slot),
            );
        }
        Flow::Next
    }

    /// Forwards any prepared call of one slot.
    pub(super) fn forward_call(self: &Rc<Self>, label: Label, call: &Call) -> Flow {
        let context = self.context();
        let label = Label { slot: execute::slot_for(&context, call), ..label };
        let pipeline = &mut *self.pipeline.borrow_mut();
        let follows_write = |it: &Pipeline| it.hazards.is_written(label.slot);
        let Some(set) = self.choose_links(pipeline, label, call.view(), follows_write) else {
            return Flow::Park;
        };
        let likeness = (call.key_positions.len() > 1).then(|| likeness_of(call)).flatten();
        if call.command.kind == Kind::Publish {
            // A message often announces a write, which its receiver then expects to see.
            if pipeline.hazards.has_writes() {
                return Flow::Park;
            }
        } else if label.is_write {
            if pipeline.hazards.bars_write(label.slot, likeness) {
                return Flow::Park;
            }
            pipeline.hazards.note_write(label.slot);
        }
        if likeness.is_some() {
            pipeline.hazards.note_fragile(label.slot, likeness);
        }
        context.before_sending(call);
        if !label.is_write
            && (self.worker.detours_reads() || set != LinkSet::MAIN)
            && !matches!(call.command.kind, Kind::Script(_) | Kind::Publish)
        {
            self.send_read(pipeline, &context.gateway, set, label, call.view());
            return Flow::Next;
        }
        // The end of an outage could make a script's refusal look like its own error.
        let is_risky = matches!(call.command.kind, Kind::Script(_))
            && self.worker.snapshot().view.problem.is_some();
        let must_pause = call.command.flags.sharded && pubsub::must_pause(&context, label.slot);
        let link = context
            .gateway
            .direct_link(set, label.slot)
            .filter(|_| pipeline.unsettled.is_empty() && !is_risky && !must_pause);
        if link.as_ref().is_some_and(|link| scripts::send_body_ahead(&context, call, link)) {
            pipeline.hazards.note_fragile(label.slot, None);
        }
        self.send(pipeline, label, Piece::of(call.request.raw()), link);
        Flow::Next
    }

    /// Forwards one part of a fan-out for each slot.
    pub(super) fn forward_split(
        self: &Rc<Self>,
        label: Label,
        request: Request<'_>,
        split: Split,
    ) -> Flow {
        let (pipeline, context) = (&mut *self.pipeline.borrow_mut(), self.context.borrow());
        if label.is_write && split.parts().any(|it| pipeline.hazards.bars_write(it.slot(), None)) {
            return Flow::Park;
        }
        let follows_write =
            |it: &Pipeline| split.parts().any(|part| it.hazards.is_written(part.slot()));
        let Some(set) = self.choose_links(pipeline, label, request, follows_write) else {
            return Flow::Park;
        };
        let (hot_keys, mut encoded) = (&self.worker.executor.hot_keys, self.worker.scratch.take());
        let detours = !label.is_write && self.worker.detours_reads();
        let whole = pipeline.order.reserve(label);
        let (name, mut ready) = (request.encoded_name(), Vec::new());
        for (part, number) in split.parts().zip(1..) {
            let label = Label { slot: part.slot(), part: number, ..label };
            for index in part.key_indexes() {
                hot_keys.observe(request.arg(index), label.effect());
            }
            if label.is_write {
                pipeline.hazards.note_write(label.slot);
                part.key_indexes().for_each(|it| wide::note_written(&context, request.arg(it)));
            }
            if part.key_indexes().len() > 1 || pipeline.links.is_apart(set) {
                pipeline.hazards.note_fragile(label.slot, None);
            }
            encoded.clear();
            part.encode(name, request, &mut encoded);
            let link = || context.gateway.direct_link(set, label.slot);
            if encoded.len() >= LARGE {
                self.send(
                    pipeline,
                    label,
                    Piece::Large(&std::mem::take(&mut encoded).into()),
                    link(),
                );
            } else if detours {
                self.worker.executor.parse_again(&encoded, |part| {
                    ready.extend(self.route_read(pipeline, &context.gateway, set, label, part));
                });
            } else {
                self.send(pipeline, label, Piece::Small(&encoded), link());
            }
        }
        self.worker.scratch.set(encoded);
        pipeline.order.set_split(whole, split);
        for (ticket, reply) in ready {
            self.deliver(pipeline, ticket, &[], Piece::of(reply.raw()), 0);
        }
        Flow::Next
    }

    /// `None` if the request must wait until the earlier ones have been answered.
    #[inline(always)]
    fn choose_links(
        &self,
        pipeline: &mut Pipeline,
        label: Label,
        request: Request<'_>,
        follows_write: impl FnOnce(&Pipeline) -> bool,
    ) -> Option<LinkSet> {
        if !self.worker.parts_reads.get() && !pipeline.links.is_special() {
            return Some(LinkSet::MAIN);
        }
        let follows_write = follows_write(pipeline);
        self.choose_by_risk(pipeline, label.command?, request, follows_write)
    }

    #[inline(never)]
    fn choose_by_risk(
        &self,
        pipeline: &mut Pipeline,
        command: &Command,
        request: Request<'_>,
        follows_write: bool,
    ) -> Option<LinkSet> {
        let gateway = &self.context.borrow().gateway;
        // On another link, a reply could come after the news that its key has changed.
        if gateway.profile.tracking {
            return Some(LinkSet::MAIN);
        }
        let has_get_option = || (3..request.arg_count()).any(|index| request.is(index, "get"));
        let risk = match command.flags.read_only && !matches!(command.kind, Kind::Script(_)) {
            true if follows_write => Risk::ReadAfterWrite,
            true => Risk::Read,
            false if command.flags.returns_data || has_get_option() => Risk::WriteWithData,
            false => Risk::Write,
        };
        let (is_idle, has_limits) = (pipeline.order.is_empty(), self.worker.parts_reads.get());
        pipeline
            .links
            .choose(risk, is_idle, has_limits, self.worker.now(), || gateway.free_private_set())
    }

    /// Without a link, or behind a request that was refused, it is left to recovery.
    #[inline(always)]
    fn send(
        self: &Rc<Self>,
        pipeline: &mut Pipeline,
        label: Label,
        request: Piece<'_>,
        link: Option<Rc<Link>>,
    ) {
        let ticket = pipeline.order.reserve(label);
        pipeline.request_bytes += request.len();
        match link {
            Some(link) if pipeline.unsettled.is_empty() => {
                pipeline.in_flight += 1;
                link.send(request, self.clone(), ticket);
            }
            _ => self.unsettle(pipeline, ticket, request, Fate::NotRun, 0),
        }
    }

    fn send_read(
        self: &Rc<Self>,
        pipeline: &mut Pipeline,
        gateway: &Rc<Gateway>,
        set: LinkSet,
        label: Label,
        request: Request<'_>,
    ) {
        if let Some((ticket, reply)) = self.route_read(pipeline, gateway, set, label, request) {
            self.deliver(pipeline, ticket, request.raw(), Piece::of(reply.raw()), 0);
        }
    }

    /// Sends a read to a hot key's copy, a replica or the owner, or returns the cached reply.
    fn route_read(
        self: &Rc<Self>,
        pipeline: &mut Pipeline,
        gateway: &Rc<Gateway>,
        set: LinkSet,
        label: Label,
        request: Request<'_>,
    ) -> Option<(Ticket, Reply)> {
        let (mode, slot) = (self.mode.get(), label.slot);
        let is_free = mode.may_detour && !pipeline.hazards.is_written(slot);
        if let Some(command) = label.command.filter(|it| is_free && it.flags.pure_read) {
            let has_one_key =
                command.has_sole_key() || command.fans_out() && request.arg_count() == 2;
            if mode.may_spread && has_one_key {
                let hot_keys = &self.worker.executor.hot_keys;
                match hot_keys.read(gateway, command, request, request.arg(1), slot) {
                    HotRead::Owner => {}
                    HotRead::Ready(reply) => return Some((pipeline.order.reserve(label), reply)),
                    HotRead::Later(reply) => {
                        pipeline.hazards.note_fragile(slot, None);
                        self.await_reply(pipeline, label, reply);
                        return None;
                    }
                }
            }
            // Other replies about several keys would not show that one of them has migrated.
            if (has_one_key || command.flags.shows_each_key)
                && pipeline.unsettled.is_empty()
                && let Some(replica) = gateway.replica_link(slot)
            {
                pipeline.hazards.note_fragile(slot, None);
                pipeline.request_bytes += request.raw().len();
                pipeline.in_flight += 1;
                let read = ReplicaRead { receiver: self.clone(), has_many_keys: !has_one_key };
                replica.send(piece_of(request), Rc::new(read), pipeline.order.reserve(label));
                return None;
            }
        }
        if pipeline.links.is_apart(set) {
            pipeline.hazards.note_fragile(slot, None);
        }
        self.send(pipeline, label, piece_of(request), gateway.direct_link(set, slot));
        None
    }

    fn await_reply(
        self: &Rc<Self>,
        pipeline: &mut Pipeline,
        label: Label,
        reply: impl Future<Output = Reply> + 'static,
    ) {
        let (client, ticket, began) =
            (self.clone(), pipeline.order.reserve(label), self.worker.now());
        pipeline.in_flight += 1;
        tokio::task::spawn_local(async move {
            let reply = reply.await;
            let (pipeline, micros) =
                (&mut *client.pipeline.borrow_mut(), client.worker.now() - began);
            pipeline.in_flight -= 1;
            client.deliver(pipeline, ticket, &[], Piece::of(reply.raw()), micros);
        });
    }
}

fn likeness_of(call: &Call) -> Likeness {
    let mut hasher = DefaultHasher::new();
    if matches!(call.command.kind, Kind::Script(_)) && scripts::is_guarded(call) {
        call.slot().hash(&mut hasher);
    } else {
        call.keys().for_each(|key| key.hash(&mut hasher));
    }
    Some(hasher.finish())
}
