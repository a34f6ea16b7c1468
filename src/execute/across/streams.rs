//! XREAD and XREADGROUP, as one read for each slot.

use std::collections::{BTreeMap, HashMap};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};

use super::lines::{Collection, Want};
use super::scratch::concurrently;
use super::waiting::{Availability, Waiter};
use crate::cluster::{Effect, Query};
use crate::command::{Call, stream_options};
use crate::execute::Context;
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Fault, Protocol, Reply, RequestBuf, RespWrite};

/// A consumer's history after this id is empty. The highest id of all is the server's own for `>`.
const END_OF_HISTORY: &[u8] = b"18446744073709551615-18446744073709551614";

pub struct Read<'a> {
    context: &'a Context,
    effect: Effect,
    /// The arguments up to STREAMS, without BLOCK.
    head: Vec<&'a [u8]>,
    group: Option<&'a [u8]>,
    /// The value of CLAIM, with which a pending entry falls due by the mere passing of time.
    claim: Option<&'a [u8]>,
    sources: Vec<Source<'a>>,
}

#[derive(Clone, Copy)]
struct Source<'a> {
    /// Its place among the streams of the request, which is its place in the reply too.
    number: usize,
    key: &'a [u8],
    id: &'a [u8],
}

/// The entries that one source yielded, or the error of a read that began with it.
type Yield<'a> = (Source<'a>, Result<Reply, Reply>);

impl<'a> Read<'a> {
    pub fn parse(context: &'a Context, call: &'a Call) -> Self {
        let (request, keys) = (call.view(), stream_options(call.view()).keys);
        let (mut head, mut group, mut claim, mut index) = (vec![request.arg(0)], None, None, 1);
        while index < keys.start {
            let length = match () {
                () if request.is(index, "group") => 3,
                () if request.is(index, "noack") || request.is(index, "streams") => 1,
                () => 2,
            };
            if request.is(index, "group") {
                group = Some(request.arg(index + 1));
            }
            if request.is(index, "claim") {
                claim = Some(request.arg(index + 1));
            }
            if !request.is(index, "block") {
                head.extend((index..index + length).map(|index| request.arg(index)));
            }
            index += length;
        }
        let sources = keys.clone().enumerate().map(|(number, key)| Source {
            number,
            key: request.arg(key),
            id: request.arg(key + keys.len()),
        });
        let (effect, sources) = (Query::from(call).effect, sources.collect());
        Self { context, effect, head, group, claim, sources }
    }

    pub fn wants(&self) -> Vec<Want> {
        let wants = self.sources.iter().map(|source| Want {
            key: source.key.into(),
            kind: match (self.group, self.claim) {
                (None, _) => Collection::Stream,
                (Some(_), None) => Collection::GroupStream,
                (Some(_), Some(_)) => Collection::ClaimedStream,
            },
            detail: [self.claim.unwrap_or_default(), b" ", self.group.unwrap_or(source.id)]
                .concat(),
        });
        wants.collect()
    }

    /// Must come before the first attempt.
    pub async fn check_group(&self) -> Result<(), Reply> {
        if self.effect == Effect::Write { self.check().await } else { Ok(()) }
    }

    /// Fails with the error of the first stream that has one, and delivers nothing to a consumer.
    async fn check(&self) -> Result<(), Reply> {
        let trials = self.sources.iter().map(async |source| {
            let is_number = |part: &str| part.parse::<u64>().is_ok();
            let is_valid = |id: &str| id == ">" || id.splitn(2, '-').all(is_number);
            let would_deliver =
                self.effect == Effect::Write && str::from_utf8(source.id).is_ok_and(is_valid);
            let id = if would_deliver { END_OF_HISTORY } else { source.id };
            let query = Query { effect: Effect::Read, ..self.query(&[Source { id, ..*source }]) };
            self.context.gateway.try_run(slot_of(source.key), &query).await.map(drop)
        });
        concurrently(trials).try_collect().await
    }

    pub async fn attempt(&self, waiter: &Waiter<'_>) -> Result<Option<Reply>, Reply> {
        let states = waiter.look_at_keys(if waiter.has_waited() { self.sources.len() } else { 0 });
        let states = states.await?;
        // A key that is named twice goes into two parts, or their entries could not be told apart.
        let (mut parts, mut mentions) = (BTreeMap::<_, Vec<_>>::new(), HashMap::<_, u32>::new());
        for source in &self.sources {
            let mention = *mentions.entry(source.key).and_modify(|it| *it += 1).or_default();
            match states.get(source.number) {
                Some(Availability::Nothing | Availability::Owed) => {}
                None if source.id == b">" && waiter.must_queue(source.number) => {}
                // A plain reader outwaits a key that has changed its type; a group is gone with it.
                Some(Availability::WrongType(_)) if self.group.is_none() => {}
                _ => parts.entry((slot_of(source.key), mention)).or_default().push(*source),
            }
        }
        let yields =
            concurrently(parts.iter().map(|((slot, _), part)| self.read_slot(*slot, part)));
        let mut yields = match self.effect {
            Effect::Read => waiter.patiently(yields.concat()).await?,
            Effect::Write => yields.concat().await,
        };
        yields.sort_by_key(|(source, _)| source.number);
        for source in parts.values().flatten().filter(|source| source.id == b">") {
            let found = yields.binary_search_by_key(&source.number, |(source, _)| source.number);
            waiter.note_read(source.number, found.is_ok());
        }
        let found = yields.iter().filter_map(|(source, it)| Some((source.key, it.as_ref().ok()?)));
        let found: Vec<_> = found.collect();
        let mut errors = yields.iter().filter_map(|(_, it)| it.as_ref().err());
        // A node that was lost may have handed out entries, and the consumer must learn that.
        if let Some(lost) = errors.clone().find(|error| error.fault() == Some(Fault::Lost)) {
            return Err(lost.clone());
        }
        match errors.next() {
            // Entries that a group has handed out must reach the consumer. The error can wait.
            Some(error) if self.effect == Effect::Read || found.is_empty() => {
                if error.fault().is_none() {
                    self.check().await?;
                }
                Err(error.clone())
            }
            _ => Ok((!found.is_empty()).then(|| self.merge(&found))),
        }
    }

    async fn read_slot(&self, slot: Slot, sources: &[Source<'a>]) -> Vec<Yield<'a>> {
        let gateway = &self.context.gateway;
        match gateway.run_unless_torn(slot, &self.query(sources)).await {
            Ok(Some(reply)) => self.split(sources, reply),
            Err(failure) => self.split(sources, failure.into()),
            Ok(None) => {
                let reads = sources.chunks(1).map(async |source| {
                    let reply = gateway.run(slot, &self.query(source)).await;
                    self.split(source, reply.unwrap_or_else(Reply::from))
                });
                concurrently(reads).concat().await
            }
        }
    }

    fn query(&self, sources: &[Source<'_>]) -> Query {
        let (keys, ids) = (sources.iter().map(|it| it.key), sources.iter().map(|it| it.id));
        let args: Vec<_> = self.head.iter().copied().chain(keys).chain(ids).collect();
        Query::new(self.effect, &args)
    }

    /// A reply leaves out the streams that have nothing, and keeps the order of the others.
    fn split(&self, sources: &[Source<'a>], reply: Reply) -> Vec<Yield<'a>> {
        if reply.is_error() {
            return vec![(sources[0], Err(reply))];
        }
        let streams: Vec<_> = match self.context.protocol() {
            Protocol::Resp2 => reply.elements().flat_map(|stream| stream.pairs()).collect(),
            Protocol::Resp3 => reply.pairs().collect(),
        };
        let mut sources = sources.iter();
        let with_source = |(key, entries): (Reply, Reply)| {
            Some((*sources.find(|source| key.as_bytes() == Some(source.key))?, Ok(entries)))
        };
        streams.into_iter().filter_map(with_source).collect()
    }

    fn merge(&self, streams: &[(&[u8], &Reply)]) -> Reply {
        let protocol = self.context.protocol();
        Reply::build(|out| {
            out.put_header(protocol.pick(b'*', b'%'), streams.len());
            for (key, entries) in streams {
                out.put_raw(protocol.pick(b"*2\r\n", b""));
                out.put_bulk(key);
                out.put_raw(entries.raw());
            }
        })
    }
}

pub const NO_LAST_ID: Reply = Reply::fixed(
    b"-ERR slotmux: XREAD with $ could miss entries, as the cluster denies both XINFO and \
      XREVRANGE; allow one of them, or give an id\r\n",
);

/// Replaces each `$` of an XREAD by its stream's last id, so that no entry slips in between two
/// attempts. The streams may be in any slots. `+` stays: the server, too, looks it up afresh
/// whenever it wakes the reader.
pub async fn resolve_last_ids(context: &Context, call: &Call) -> Result<Call, Reply> {
    let request = call.view();
    let keys = stream_options(request).keys;
    let count = keys.len();
    let open_keys: Vec<_> = keys.filter(|key| request.arg(key + count) == b"$").collect();
    if !call.command.flags.read_only || open_keys.is_empty() {
        return Ok(call.clone());
    }
    let ids = try_join_all(open_keys.iter().map(|key| last_id(context, request.arg(*key)))).await?;
    let mut args: Vec<_> = request.args().collect();
    for (key, id) in open_keys.iter().zip(&ids) {
        args[key + count] = id.as_bytes();
    }
    Ok(Call { request: RequestBuf::new(&args), ..call.clone() })
}

async fn last_id(context: &Context, key: &[u8]) -> Result<String, Reply> {
    let question = Query::read(&[&b"XINFO"[..], b"STREAM", key]);
    let info = context.own_gateway().run(slot_of(key), &question).await?;
    match info.field("last-generated-id") {
        Some(id) => return Ok(id.text()),
        // The read itself will report a wrong type.
        None if info.is_error_of("ERR no such key") || info.is_error_of("WRONGTYPE") => {
            return Ok("0-0".into());
        }
        None => {}
    }
    // No entry lies between the last one and the last id, so either will do.
    let question = Query::read(&[&b"XREVRANGE"[..], key, b"+", b"-", b"COUNT", b"1"]);
    for gateway in [&context.own_gateway(), &context.gateway] {
        let entries = gateway.run(slot_of(key), &question).await?;
        if !entries.is_error() || entries.is_error_of("WRONGTYPE") {
            let id = entries.elements().next().and_then(|entry| entry.elements().next());
            return Ok(id.map_or("0-0".into(), |id| id.text()));
        }
    }
    Err(NO_LAST_ID)
}
