//! Puts replies back in the order of their requests.
//!
//! ```text
//!  oldest                                              newest
//!  [ Waiting ][ Stashed ][ Merge ][ part ][ part ][ Waiting ]
//!       ▲ its reply goes straight to the socket, and takes the ready ones behind it along
//! ```

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use crate::command::Command;
use crate::execute::fan_out::Split;
use crate::keyspace::Slot;
use crate::net::{LARGE, Piece};

/// A longer reply that comes early gets memory of its own, which is freed as soon as it is out.
const LONGEST_STASHED: usize = 4 << 10;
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
}

enum Place {
    Waiting,
    Stashed(Range<usize>),
    Large(Box<Bytes>),
    Merge(Box<Merge>),
}

impl Place {
    #[inline(always)]
    fn hold(frame: Piece<'_>, stash: &mut Vec<u8>) -> Self {
        match frame {
            Piece::Small(bytes) if bytes.len() <= LONGEST_STASHED => {
                let start = stash.len();
                stash.extend_from_slice(bytes);
                Self::Stashed(start..start + bytes.len())
            }
            _ => Self::Large(Box::new(frame.to_bytes())),
        }
    }
}

struct Merge {
    split: Split,
    parts: usize,
    missing: usize,
    has_failed: bool,
}

/// How far a reply has brought its request.
pub enum Progress {
    Answered { has_failed: bool },
    PartsMissing,
}

#[derive(Default)]
pub struct ReplyOrder {
    places: VecDeque<(Label, Place)>,
    oldest: Ticket,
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
        self.oldest..self.oldest + self.places.len() as u64
    }

    /// The size of the replies that wait for earlier ones.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    #[inline]
    pub fn label(&self, ticket: Ticket) -> Label {
        self.places[(ticket - self.oldest) as usize].0
    }

    /// Keeps a place, which [`Self::fill`] must be called for exactly once.
    #[inline]
    pub fn reserve(&mut self, label: Label) -> Ticket {
        self.places.push_back((label, Place::Waiting));
        self.tickets().end - 1
    }

    /// Makes a place that of a fan-out, whose parts are all the places behind it, numbered from 1.
    /// None of them may have been filled.
    pub fn set_split(&mut self, ticket: Ticket, split: Split) {
        let index = (ticket - self.oldest) as usize;
        let parts = self.places.len() - index - 1;
        let merge = Merge { split, parts, missing: parts, has_failed: false };
        self.places[index].1 = Place::Merge(Box::new(merge));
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
        let place = Place::hold(frame, &mut self.stash);
        self.places.push_back((Label::default(), place));
    }

    /// Takes a reply, and writes out all that are now in order.
    #[inline(always)]
    pub fn fill(&mut self, ticket: Ticket, reply: Piece<'_>, out: &impl Output) -> Progress {
        let index = (ticket - self.oldest) as usize;
        let (label, place) = &mut self.places[index];
        let (label, mut has_failed) = (*label, reply.starts_with(b"-"));
        if index == 0 {
            self.pop();
            match label.is_silent {
                true => {}
                false if self.places.is_empty() => out.put_last(reply),
                false => out.put(reply),
            }
        } else {
            self.held_bytes += reply.len();
            *place = Place::hold(reply, &mut self.stash);
            let whole = index - usize::from(label.part);
            if label.part > 0
                && let Place::Merge(merge) = &mut self.places[whole].1
            {
                merge.missing -= 1;
                merge.has_failed |= has_failed;
                if merge.missing > 0 {
                    return Progress::PartsMissing;
                }
                has_failed = merge.has_failed;
            }
            if whole > 0 {
                return Progress::Answered { has_failed };
            }
        }
        if !matches!(self.places.front(), None | Some((_, Place::Waiting))) {
            self.write_ready(out);
        }
        out.expect_more(self.oldest < self.batch_end);
        Progress::Answered { has_failed }
    }

    /// Frees the memory that a pipeline left behind.
    pub fn shrink(&mut self) {
        if self.places.is_empty() {
            (self.places, self.stash) = Default::default();
        }
    }

    #[inline]
    fn pop(&mut self) {
        self.places.pop_front();
        self.oldest += 1;
    }

    fn write_ready(&mut self, out: &impl Output) {
        while let Some((label, place)) = self.places.front() {
            let (count, bytes) = match place {
                Place::Waiting => break,
                Place::Merge(merge) if merge.missing > 0 => break,
                Place::Merge(merge) => {
                    let parts = self.places.range(1..=merge.parts).map(|(_, it)| self.frame(it));
                    if !label.is_silent {
                        out.write(|it| merge.split.merge(parts.clone().map(Piece::into_slice), it));
                    }
                    (1 + merge.parts, parts.map(|part| part.len()).sum())
                }
                ready => {
                    let frame = self.frame(ready);
                    if !label.is_silent {
                        out.put(frame);
                    }
                    (1, frame.len())
                }
            };
            self.held_bytes -= bytes;
            (0..count).for_each(|_| self.pop());
        }
        if self.held_bytes == 0 {
            self.stash.clear();
            self.stash.shrink_to(SPARE_STASH);
        } else if self.stash.len() > LARGE + 2 * self.held_bytes {
            self.compact();
        }
    }

    #[inline]
    fn frame<'a>(&'a self, place: &'a Place) -> Piece<'a> {
        match place {
            Place::Stashed(range) => Piece::Small(&self.stash[range.clone()]),
            Place::Large(bytes) => Piece::Large(bytes),
            Place::Waiting | Place::Merge(_) => Piece::Small(&[]),
        }
    }

    /// A pipeline that never runs dry would otherwise grow the stash for ever.
    #[cold]
    fn compact(&mut self) {
        let old = std::mem::take(&mut self.stash);
        for (_, place) in &mut self.places {
            if let Place::Stashed(range) = place {
                let start = self.stash.len();
                self.stash.extend_from_slice(&old[range.clone()]);
                *range = start..self.stash.len();
            }
        }
    }
}
