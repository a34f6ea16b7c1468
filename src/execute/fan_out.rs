//! Commands that are split by slot and whose replies are merged: MGET, MSET, DEL and the like.

use futures_util::StreamExt;
use futures_util::stream;

use super::Context;
use crate::cluster::{Failure, Unit};
use crate::command::{AcrossSlots, Call, Command, Merge};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Reply, Request, RequestBuf, RespWrite, split_aggregate, split_frame};

/// The parts of one command that are in flight at a time, when it runs through [`run`].
const CONCURRENT_PARTS: usize = 512;

/// A request's keys, grouped into parts.
pub struct Split {
    merge: Merge,
    stride: usize,
    /// Each key's slot and its number within the request, with a part's keys side by side.
    keys: Vec<(Slot, u32)>,
    by_key: bool,
}

/// The keys that one request to a node carries.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    keys: &'a [(Slot, u32)],
    stride: usize,
}

impl Split {
    /// One part for each slot. Fails if the command is no fan-out, or its last key lacks a value.
    pub fn by_slot(command: &Command, request: Request<'_>) -> Result<Self, Reply> {
        let mut split = Self::by_key(command, request)?;
        split
            .keys
            .sort_unstable_by_key(|(slot, number)| u64::from(*slot) << 32 | u64::from(*number));
        split.by_key = false;
        Ok(split)
    }

    fn by_key(command: &Command, request: Request<'_>) -> Result<Self, Reply> {
        let (merge, stride) = match command.across_slots {
            AcrossSlots::FanOut { merge, stride }
                if (request.arg_count() - 1).is_multiple_of(stride) =>
            {
                (merge, stride)
            }
            _ => return Err(command.arity_error()),
        };
        let numbers = 0..(request.arg_count() - 1) / stride;
        let keys = numbers.map(|number| (slot_of(request.arg(1 + number * stride)), number as u32));
        Ok(Self { merge, stride, keys: keys.collect(), by_key: true })
    }

    /// The places of all keys among the request's arguments.
    pub fn key_indexes(&self) -> impl Iterator<Item = usize> {
        (0..self.keys.len()).map(|number| 1 + number * self.stride)
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let parts = self.keys.chunk_by(|left, right| !self.by_key && left.0 == right.0);
        parts.map(|keys| Part { keys, stride: self.stride })
    }

    /// Merges the encoded replies to the parts, given in the parts' order. An error wins.
    pub fn merge<'a>(&self, replies: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
        let mut elements =
            vec![&b""[..]; if self.merge == Merge::Elements { self.keys.len() } else { 0 }];
        let mut sum = 0i64;
        for (part, reply) in self.parts().zip(replies) {
            let is_expected = match (self.merge, reply) {
                (Merge::AllOk, [b'+', ..]) => true,
                (Merge::Sum, [b':', count @ .., b'\r', b'\n']) => crate::resp::parse_integer(count)
                    .map(|it| sum = sum.saturating_add(it))
                    .is_some(),
                (Merge::Elements, [b'*', ..]) => part.place(reply, &mut elements).is_some(),
                (_, [b'-' | b'!', ..]) => return out.put_raw(reply),
                _ => false,
            };
            if !is_expected {
                return out
                    .put_line(b'-', b"ERR slotmux: a node gave an unexpected reply to a part");
            }
        }
        match self.merge {
            Merge::AllOk => out.put_raw(Reply::OK.raw()),
            Merge::Sum => out.put_integer(sum),
            Merge::Elements => {
                out.put_array(elements.len());
                elements.iter().for_each(|element| out.put_raw(element));
            }
        }
    }
}

impl Part<'_> {
    pub fn slot(&self) -> Slot {
        self.keys[0].0
    }

    /// The places of its keys among the whole request's arguments.
    pub fn key_indexes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.keys.iter().map(|(_, number)| 1 + *number as usize * self.stride)
    }

    /// Appends the part as a request of its own. `name` is the whole's encoded one.
    #[inline(always)]
    pub fn encode(&self, name: &[u8], whole: Request<'_>, out: &mut Vec<u8>) {
        out.put_array(1 + self.keys.len() * self.stride);
        out.put_raw(name);
        for first in self.key_indexes() {
            out.put_raw(whole.encoded_args(first..first + self.stride));
        }
    }

    pub fn to_unit(&self, whole: &Call) -> Unit {
        let mut bytes = Vec::new();
        self.encode(whole.view().encoded_name(), whole.view(), &mut bytes);
        Unit { bytes: bytes.into(), ..Unit::from(whole) }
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

pub async fn run(context: &Context, call: &Call) -> Reply {
    let split = match Split::by_slot(call.command, call.view()) {
        Ok(split) => split,
        Err(error) => return error,
    };
    let parts = stream::iter(split.parts())
        .map(async |part| run_part(context, call, part).await.unwrap_or_else(Reply::from));
    merged(&split, &parts.buffered(CONCURRENT_PARTS).collect::<Vec<_>>().await)
}

fn merged(split: &Split, replies: &[Reply]) -> Reply {
    Reply::build(|out| split.merge(replies.iter().map(|reply| &reply.raw()[..]), out))
}

/// TRYAGAIN would last for the whole migration if one of the keys is missing, so it is not waited
/// out: the keys go one by one instead.
async fn run_part(context: &Context, whole: &Call, part: Part<'_>) -> Result<Reply, Failure> {
    let unit = part.to_unit(whole);
    if let Some(reply) = context.gateway.run_unless_torn(part.slot(), &unit).await? {
        return Ok(reply);
    }
    Ok(match RequestBuf::decode(unit.bytes) {
        Some(request) => run_by_key(context, &Call::new(whole.command, request)).await,
        None => whole.command.arity_error(),
    })
}

async fn run_by_key(context: &Context, call: &Call) -> Reply {
    let split = match Split::by_key(call.command, call.view()) {
        Ok(split) => split,
        Err(error) => return error,
    };
    // A key may be given twice, and then MSET's last value must win.
    let at_once = if split.merge == Merge::AllOk { 1 } else { CONCURRENT_PARTS };
    let parts = stream::iter(split.parts()).map(async |part| {
        context.gateway.run(part.slot(), &part.to_unit(call)).await.unwrap_or_else(Reply::from)
    });
    merged(&split, &parts.buffered(at_once).collect::<Vec<_>>().await)
}
