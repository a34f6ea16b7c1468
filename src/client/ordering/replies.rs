//! Puts replies back in the order of their requests.
//!
//! ```text
//!  oldest                                              newest
//!  [ Waiting ][ Stashed ][ Merge ][ part ][ part ][ Waiting ]
//!       ▲ its reply goes straight to the socket, and takes the ready ones behind it along
//! ```

use std::ops::Range;

use bytes::Bytes;

use super::ring::Ring;
use crate::command::{Command, Kind};
use crate::execute::fan_out::Split;
use crate::keyspace::Slot;
use crate::net::{LARGE, Piece, append};

/// A longer reply that comes early gets memory of its own, which is freed as soon as it is out.
const LONGEST_STASHED: usize = 4 << 10;
/// Places point into the stash with 32 bits.
const LONGEST_STASH: usize = 1 << 30;
/// The room that an empty stash keeps. It does not count against the memory limit.
const SPARE_STASH: usize = 32 << 10;

/// Names a request's place. Tickets only grow.
pub type Ticket = u64;

/// Takes the replies, in order.
pub trait Output {
    fn put(&self, frame: Piece<'_>);

    /// Like [`Self::put`], when no reply is left to follow it.
    fn put_last(&self, frame: Piece<'_>);

    fn write(&self, write: impl FnOnce(&mut Vec<u8>));

    /// Whether more replies of the same batch are about to follow.
    fn expect_more(&self, is_expected: bool);
}

/// What must be known about a request when its reply arrives.
#[derive(Clone, Copy, Default)]
pub struct Label {
    /// The command that the client sent; `None` for a place that needs no bookkeeping.
    pub command: Option<&'static Command>,
    pub slot: Slot,
    pub is_write: bool,
    /// It publishes, which changes no key but must not happen twice.
    pub is_message: bool,
    /// The reply passes through `execute::amend`.
    pub needs_amending: bool,
    /// CLIENT REPLY has turned the reply off.
    pub is_silent: bool,
    /// For a part of a fan-out, how many places before it its merge stands; otherwise zero.
    pub part: u16,
}

impl Label {
    #[inline]
    pub fn of(command: &'static Command) -> Self {
        Self { command: Some(command), is_write: !command.flags.read_only, ..Self::default() }
    }

    /// A script or a transaction can publish too.
    #[inline]
    pub fn may_publish(&self) -> bool {
        self.command.is_none_or(|it| !matches!(it.kind, Kind::Keyed))
    }
}

#[derive(Default)]
enum Place {
    #[default]
    Waiting,
    Stashed(Range<u32>),
    Large(Box<Bytes>),
    Merge(Box<Merge>),
}

impl Place {
    #[inline(always)]
    fn hold(frame: Piece<'_>, stash: &mut Vec<u8>) -> Self {
        match frame {
            Piece::Small(bytes)
                if bytes.len() <= LONGEST_STASHED && stash.len() < LONGEST_STASH =>
            {
                append(stash, bytes);
                Self::Stashed((stash.len() - bytes.len()) as u32..stash.len() as u32)
            }
            _ => Self::large(frame),
        }
    }

    #[cold]
    fn large(frame: Piece<'_>) -> Self {
        Self::Large(Box::new(frame.to_bytes()))
    }

    #[inline(always)]
    fn frame<'a>(&'a self, stash: &'a [u8]) -> Piece<'a> {
        match self {
            Self::Stashed(range) => Piece::Small(&stash[range.start as usize..range.end as usize]),
            Self::Large(bytes) => Piece::Large(bytes),
            Self::Waiting | Self::Merge(_) => Piece::Small(&[]),
        }
    }
}

struct Merge {
    split: Split,
    parts: usize,
    missing: usize,
    /// The size of the parts' replies.
    bytes: usize,
    has_failed: bool,
}

/// How far a reply has brought its request.
pub enum Progress {
    Answered { has_failed: bool },
    PartsMissing,
}

#[derive(Default)]
pub struct ReplyOrder {
    places: Ring<(Label, Place)>,
    /// Where the batch ends whose replies are written together.
    batch_end: Ticket,
    /// Small replies that came early.
    stash: Vec<u8>,
    held_bytes: usize,
}

impl ReplyOrder {
    #[inline]
    pub fn len(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The places that are taken.
    #[inline]
    pub fn tickets(&self) -> Range<Ticket> {
        self.places.numbers()
    }

    /// The size of the replies that wait for earlier ones.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    #[inline]
    pub fn label(&self, ticket: Ticket) -> Label {
        self.places[ticket].0
    }

    /// Whether a place is that of a write to keys, and has no reply yet.
    pub fn awaits_write(&self, ticket: Ticket) -> bool {
        let (label, place) = &self.places[ticket];
        label.is_write && !label.is_message && matches!(place, Place::Waiting)
    }

    /// Keeps a place, which [`Self::fill`] must be called for exactly once.
    #[inline(always)]
    pub fn reserve(&mut self, label: Label) -> Ticket {
        let (ticket, room) = self.places.push();
        room.0 = label;
        // These own nothing, and dropping them would still cost a call.
        match std::mem::take(&mut room.1) {
            old @ (Place::Waiting | Place::Stashed(_)) => std::mem::forget(old),
            old => drop(old),
        }
        ticket
    }

    /// Makes a place that of a fan-out, whose parts are all the places behind it, numbered from 1.
    /// None of them may have been filled.
    pub fn set_split(&mut self, ticket: Ticket, split: Split) {
        let parts = (self.tickets().end - ticket - 1) as usize;
        let merge = Merge { split, parts, missing: parts, bytes: 0, has_failed: false };
        self.places[ticket].1 = Place::Merge(Box::new(merge));
    }

    /// Has the replies to all present requests written together, as a server does with those that
    /// it read together. They come from several nodes, and each would otherwise cost a write.
    #[inline]
    pub fn end_batch(&mut self) {
        self.batch_end = self.tickets().end;
    }

    /// Adds a frame that is ready now.
    pub fn append(&mut self, frame: Piece<'_>, out: &impl Output) {
        if self.places.is_empty() {
            return out.put(frame);
        }
        self.held_bytes += frame.len();
        // Such frames in a row share a place, which leaves the window to requests for the nodes.
        let newest = self.tickets().end - 1;
        if let (Label { is_silent: false, part: 0, .. }, Place::Stashed(range)) =
            &mut self.places[newest]
            && range.end as usize == self.stash.len()
            && range.len() + frame.len() <= LONGEST_STASHED
        {
            append(&mut self.stash, &frame);
            return range.end = self.stash.len() as u32;
        }
        let place = Place::hold(frame, &mut self.stash);
        *self.places.push().1 = (Label::default(), place);
    }

    /// Takes a reply. Call [`Self::write_ready`] after the last of those that came together.
    #[inline(always)]
    pub fn fill(
        &mut self,
        ticket: Ticket,
        reply: Piece<'_>,
        has_failed: bool,
        out: &impl Output,
    ) -> Progress {
        let is_oldest = ticket == self.tickets().start;
        let (Label { is_silent, part, .. }, place) = &mut self.places[ticket];
        if is_oldest {
            let is_silent = *is_silent;
            self.places.advance(1);
            match is_silent {
                true => {}
                false if self.places.is_empty() => out.put_last(reply),
                false => out.put(reply),
            }
            return Progress::Answered { has_failed };
        }
        let whole = ticket - u64::from(*part);
        self.held_bytes += reply.len();
        *place = Place::hold(reply, &mut self.stash);
        if whole < ticket
            && let Place::Merge(merge) = &mut self.places[whole].1
        {
            merge.missing -= 1;
            merge.bytes += reply.len();
            merge.has_failed |= has_failed;
            return match merge.missing {
                0 => Progress::Answered { has_failed: merge.has_failed },
                _ => Progress::PartsMissing,
            };
        }
        Progress::Answered { has_failed }
    }

    /// Writes out the replies that are now in order.
    #[inline(always)]
    pub fn write_ready(&mut self, out: &impl Output) {
        if !matches!(self.places.front(), None | Some((_, Place::Waiting))) {
            self.write_held(out);
        }
        out.expect_more(self.tickets().start < self.batch_end);
    }

    /// Frees the memory that a pipeline left behind.
    pub fn shrink(&mut self) {
        if self.places.is_empty() {
            self.places.shrink();
            self.stash = Vec::new();
        }
    }

    #[inline(never)]
    fn write_held(&mut self, out: &impl Output) {
        while let Some((label, place)) = self.places.front() {
            let oldest = self.tickets().start;
            let (count, to_free) = match place {
                Place::Stashed(range) => {
                    let (is_silent, length) = (label.is_silent, range.len());
                    if !is_silent {
                        out.write(|buffer| self.write_stashed(buffer));
                    }
                    // Nothing is written for a client that has gone.
                    if self.tickets().start > oldest {
                        continue;
                    }
                    self.held_bytes -= length;
                    (1, 0)
                }
                Place::Waiting => break,
                Place::Merge(merge) if merge.missing > 0 => break,
                Place::Merge(merge) => {
                    let part = |number| {
                        self.places[oldest + 1 + number as u64].1.frame(&self.stash).into_slice()
                    };
                    let parts = (0..merge.parts).map(part);
                    if !label.is_silent {
                        out.write(|it| merge.split.merge(parts, it));
                    }
                    // Replies that are too long for the stash have memory of their own.
                    let has_large = merge.bytes > LONGEST_STASHED;
                    self.held_bytes -= merge.bytes;
                    (1 + merge.parts, if has_large { 1 + merge.parts } else { 1 })
                }
                Place::Large(bytes) => {
                    if !label.is_silent {
                        out.put(Piece::Large(bytes));
                    }
                    self.held_bytes -= bytes.len();
                    (1, 1)
                }
            };
            (oldest..).take(to_free).for_each(|ticket| self.places[ticket].1 = Place::Waiting);
            self.places.advance(count);
        }
        if self.held_bytes == 0 {
            self.stash.clear();
            self.stash.shrink_to(SPARE_STASH);
        } else if self.stash.len() > LARGE + 2 * self.held_bytes {
            self.compact();
        }
    }

    /// Moves stashed replies from the front to the buffer, at most a large frame's worth.
    #[inline(never)]
    fn write_stashed(&mut self, buffer: &mut Vec<u8>) {
        let (before, mut count) = (buffer.len(), 0);
        for ticket in self.tickets().take(LARGE / LONGEST_STASHED) {
            let (Label { is_silent: false, .. }, Place::Stashed(range)) = &self.places[ticket]
            else {
                break;
            };
            append(buffer, &self.stash[range.start as usize..range.end as usize]);
            count += 1;
        }
        self.places.advance(count);
        self.held_bytes -= buffer.len() - before;
    }

    /// A pipeline that never runs dry would otherwise grow the stash for ever.
    #[cold]
    fn compact(&mut self) {
        let old = std::mem::take(&mut self.stash);
        for ticket in self.tickets() {
            if let (_, place @ Place::Stashed(_)) = &mut self.places[ticket] {
                *place = Place::hold(place.frame(&old), &mut self.stash);
            }
        }
    }
}
