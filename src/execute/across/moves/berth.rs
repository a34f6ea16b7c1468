//! The room that a move's value takes on its way.

use super::intent::{Action, Intent};
use crate::execute::Context;
use crate::execute::across::parcel::Size;
use crate::execute::across::room::{Need, Room, small_size, wait_until_settled};
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// What a dump may add to a value.
const FRAMING: usize = 1024;

/// The size of a list's element is unknown before it is taken. A larger one takes a second attempt.
const USUAL_ELEMENT: usize = 64 << 10;

pub struct Berth {
    room: Room,
    /// The largest dump that there is room for.
    pub capacity: usize,
}

impl Berth {
    /// Waits for its turn.
    pub async fn take(context: &Context, intent: &Intent, size: Size) -> Result<Self, Reply> {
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
        let room = Room::take(context, memory, capacity + bytes, needs.into_iter()).await?;
        Ok(Self { room, capacity })
    }

    /// The capacity, if the value is large.
    pub fn large(&self) -> Option<usize> {
        self.room.is_large().then_some(self.capacity)
    }

    pub fn load(&mut self, bytes: usize) {
        self.room.resize(2 * bytes);
    }
}
