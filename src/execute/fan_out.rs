//! Commands that are split by slot and whose replies are merged: MGET, MSET, DEL and the like.

use futures_util::{StreamExt, stream};

use super::Context;
use crate::cluster::Query;
use crate::command::{AcrossSlots, Call, Command, Frame, Merge};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Fault, Reply, Request, RequestBuf, RespWrite, split_aggregate, split_frame};

/// The parts of one command that are in flight at a time, when it runs through [`run`].
const CONCURRENT_PARTS: usize = 256;
/// Splitting and merging a command with more arguments would keep a worker from its other clients.
pub const MANY_ARGUMENTS: usize = 2048;

/// A request's keys, grouped into parts.
pub struct Split {
    merge: Merge,
    shape: Shape,
    is_write: bool,
    /// Each key's slot and its number within the request, with a part's keys side by side.
    keys: Vec<(Slot, u32)>,
    by_key: bool,
}

/// Where the keys are among a request's arguments.
#[derive(Clone, Copy)]
struct Shape {
    /// 2 if the number of keys comes before them.
    first: usize,
    stride: usize,
    /// How many arguments follow the last key's values. Each part repeats them.
    shared: usize,
}

/// The keys that one request to a node carries.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    keys: &'a [(Slot, u32)],
    shape: &'a Shape,
}

impl Split {
    /// One part for each slot. Fails if the command is no fan-out, or its last key lacks a value.
    pub fn by_slot(command: &Command, request: Request<'_>) -> Result<Self, Reply> {
        let mut split = Self::by_key(command, request)?;
        split.keys.sort_unstable_by_key(|it| u64::from(it.0) << 32 | u64::from(it.1));
        split.by_key = false;
        Ok(split)
    }

    fn by_key(command: &Command, request: Request<'_>) -> Result<Self, Reply> {
        let AcrossSlots::FanOut { merge, stride, frame } = command.across_slots else {
            return Err(command.arity_error());
        };
        let after_name = request.arg_count() - 1;
        let (first, count) = match frame {
            Frame::Bare if after_name.is_multiple_of(stride) => (1, after_name / stride),
            Frame::Bare => return Err(command.arity_error()),
            Frame::LastShared => (1, after_name.saturating_sub(1) / stride),
            Frame::Counted => {
                (2, request.integer(1).unwrap_or(0).clamp(0, after_name as i64) as usize)
            }
        };
        let shared = request.arg_count().checked_sub(first + count * stride);
        let shape = Shape { first, stride, shared: shared.ok_or_else(|| command.arity_error())? };
        let key = |number| (slot_of(request.arg(first + number * stride)), number as u32);
        let (keys, is_write) = ((0..count).map(key).collect(), !command.flags.read_only);
        Ok(Self { merge, shape, is_write, keys, by_key: true })
    }

    /// The places of all keys among the request's arguments.
    pub fn key_indexes(&self) -> impl Iterator<Item = usize> {
        (0..self.keys.len()).map(|number| self.shape.first + number * self.shape.stride)
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> + Clone {
        let parts = self.keys.chunk_by(|left, right| !self.by_key && left.0 == right.0);
        parts.map(|keys| Part { keys, shape: &self.shape })
    }

    pub fn merged(&self, replies: &[Reply]) -> Reply {
        let merged = Reply::build(|out| self.merge(replies.iter().map(|it| &it.raw()[..]), out));
        match replies.iter().find(|reply| reply.is_error()) {
            Some(error) if error.raw() == merged.raw() => error.clone(),
            error => merged.with_fault(error.and_then(Reply::fault).and(Some(Fault::Unfinished))),
        }
    }

    /// Merges the encoded replies to the parts, given in the parts' order. An error wins.
    pub fn merge<'a>(
        &self,
        replies: impl ExactSizeIterator<Item = &'a [u8]> + Clone,
        out: &mut Vec<u8>,
    ) {
        let mut elements =
            vec![&b""[..]; if self.merge == Merge::Elements { self.keys.len() } else { 0 }];
        // Usually each key is a part of its own, and each reply one element.
        let mut place = |(&(_, number), reply): (&(Slot, u32), &'a [u8])| {
            reply.strip_prefix(b"*1\r\n").map(|it| elements[number as usize] = it).is_some()
        };
        if self.merge == Merge::Elements
            && replies.len() == self.keys.len()
            && self.keys.iter().zip(replies.clone()).all(&mut place)
        {
            return put_elements(&elements, out);
        }
        let (mut sum, mut answer) = (0i64, None);
        let mut replies = self.parts().zip(replies).enumerate();
        while let Some((number, (part, reply))) = replies.next() {
            let is_expected = match (self.merge, reply) {
                (Merge::AllOk, [b'+', ..] | b":1\r\n") => answer.get_or_insert(reply).len() > 1,
                (Merge::AllOk, b"$-1\r\n" | b"_\r\n") => answer.insert(reply).len() > 1,
                (Merge::Sum, [b':', count @ .., b'\r', b'\n']) => crate::resp::parse_integer(count)
                    .map(|it| sum = sum.saturating_add(it))
                    .is_some(),
                (Merge::Elements, [b'*', ..]) => part.place(reply, &mut elements).is_some(),
                (_, [b'-', error @ .., b'\r', b'\n'])
                    if self.is_write
                        && (number > 0 || replies.any(|(_, (_, it))| !it.starts_with(b"-"))) =>
                {
                    return out.put_line(b'-', &partial(error));
                }
                (_, [b'-' | b'!', ..]) => return out.put_raw(reply),
                _ => false,
            };
            if !is_expected {
                return out
                    .put_line(b'-', b"ERR slotmux: a node gave an unexpected reply to a part");
            }
        }
        match self.merge {
            Merge::AllOk => out.put_raw(answer.unwrap_or(b"+OK\r\n")),
            Merge::Sum => out.put_integer(sum),
            Merge::Elements => put_elements(&elements, out),
        }
    }
}

fn put_elements(elements: &[&[u8]], out: &mut Vec<u8>) {
    out.put_array(elements.len());
    out.reserve(elements.iter().map(|element| element.len()).sum());
    elements.iter().for_each(|element| crate::net::append(out, element));
}

impl Part<'_> {
    pub fn slot(&self) -> Slot {
        self.keys[0].0
    }

    /// The places of its keys among the whole request's arguments.
    pub fn key_indexes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.keys.iter().map(|(_, number)| self.shape.first + *number as usize * self.shape.stride)
    }

    /// Appends the part as a request of its own. `name` is the whole's encoded one.
    #[inline(always)]
    pub fn encode(&self, name: &[u8], whole: Request<'_>, out: &mut Vec<u8>) {
        let Shape { first, stride, shared } = *self.shape;
        out.put_array(first + self.keys.len() * stride + shared);
        out.put_raw(name);
        if first > 1 {
            out.put_bulk(itoa::Buffer::new().format(self.keys.len()));
        }
        for key in self.key_indexes() {
            out.put_raw(whole.encoded_args(key..key + stride));
        }
        if shared > 0 {
            out.put_raw(whole.encoded_args(whole.arg_count() - shared..whole.arg_count()));
        }
    }

    pub fn to_query(self, whole: &Call) -> Query {
        let mut bytes = Vec::new();
        self.encode(whole.view().encoded_name(), whole.view(), &mut bytes);
        Query { bytes: bytes.into(), ..Query::from(whole) }
    }

    /// For a command that hides keys from the node: refused whenever one of them has migrated.
    pub fn guard(&self, whole: &Call) -> Option<Query> {
        let keys = self.key_indexes().map(|index| whole.view().arg(index));
        (whole.command.flags.hides_keys && keys.len() > 1).then(|| Query::exists(keys))
    }

    #[inline]
    fn place<'a>(&self, reply: &'a [u8], elements: &mut [&'a [u8]]) -> Option<()> {
        if let ([(_, number)], Some(element)) = (self.keys, reply.strip_prefix(b"*1\r\n")) {
            elements[*number as usize] = element;
            return Some(());
        }
        let mut rest = split_aggregate(reply)?;
        for (_, number) in self.keys {
            (elements[*number as usize], rest) = split_frame(rest)?;
        }
        Some(())
    }
}

/// A part's error, which must not read as if nothing had been written.
#[cold]
fn partial(error: &[u8]) -> Vec<u8> {
    const NOTE: &[u8] = b"slotmux: the command ran for only some of its keys";
    match error.strip_prefix(b"ERR slotmux: ") {
        Some(cause) => [b"ERR ", NOTE, b"; for the others, ", cause].concat(),
        None => [error, b" (", NOTE, b")"].concat(),
    }
}

pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (command, request) = (call.command, call.request.clone());
    let split = aside_if_large(call, move || Split::by_slot(command, request.view())).await?;
    let parts = stream::iter(split.parts())
        .map(async |part| run_part(context, call, part).await.unwrap_or_else(|error| error));
    let replies: Vec<_> = parts.buffered(CONCURRENT_PARTS).collect().await;
    aside_if_large(call, move || split.merged(&replies)).await.into_result()
}

/// Does work that grows with a call's size on another thread, if the call is large.
pub async fn aside_if_large<T: Send + 'static>(
    call: &Call,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    crate::net::aside_if(call.view().arg_count() > MANY_ARGUMENTS, work).await
}

/// TRYAGAIN would last for the whole migration if one of the keys is missing, so it is not waited
/// out: the keys go one by one instead.
async fn run_part(context: &Context, whole: &Call, part: Part<'_>) -> Result<Reply, Reply> {
    let query = part.to_query(whole);
    let run = async |query: &Query| context.gateway.run_unless_torn(part.slot(), query).await;
    let reply = match part.guard(whole) {
        // A node that is full refuses the transaction, and serves the keys one by one.
        Some(guard) => run(&Query::transaction([query.clone(), guard]))
            .await?
            .and_then(|replies| replies.elements().next()),
        None => run(&query).await?,
    };
    if let Some(reply) = reply {
        return Ok(reply);
    }
    let request = RequestBuf::decode(query.bytes).ok_or_else(|| whole.command.arity_error())?;
    let call = &Call::new(whole.command, request);
    let split = Split::by_key(call.command, call.view())?;
    // A key may be given twice, and then MSET's last value must win.
    let at_once = if split.shape.stride > 1 { 1 } else { CONCURRENT_PARTS };
    let parts = stream::iter(split.parts()).map(async |part| {
        context.gateway.run(part.slot(), &part.to_query(call)).await.unwrap_or_else(Reply::from)
    });
    Ok(split.merged(&parts.buffered(at_once).collect::<Vec<_>>().await))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Failure, builtin_commands};

    #[test]
    fn a_merged_failure_says_whether_anything_ran() {
        let mut table = crate::command::CommandTable::default();
        table.learn(&builtin_commands::reply());
        let unlink = table.named("unlink").unwrap();
        let split = Split::by_slot(unlink, RequestBuf::new(&["UNLINK", "a", "b"]).view()).unwrap();
        let fault = |first| split.merged(&[first, Failure::StillBusy.into()]).fault();
        assert_eq!(fault(Failure::StillBusy.into()), Some(Fault::Unavailable));
        assert_eq!(fault(Reply::integer(1)), Some(Fault::Unfinished));
        assert_eq!(fault(Reply::error("OOM")), None);
    }
}
