//! How many requests a client may have in flight, going by the size of its replies and by how far
//! away the nodes are.

use std::ops::Range;

/// A new client's window. The size of its replies is unknown, and nothing can call them back.
const FIRST_SIZE: u32 = 32;
/// Enough to keep nearby nodes busy. More would only stand in line before other clients.
pub const USUAL_SIZE: u32 = 128;
const MAX_SIZE: u32 = 4096;
/// The window is narrowed so that about this many bytes of replies are on their way.
const REPLY_BYTES: usize = 4 << 20;
/// However small the replies have been, the next ones may have this size.
const SMALLEST_REPLY: usize = 16 << 10;

pub struct Window {
    size: u32,
    /// What it grows to, by one with each small reply.
    limit: u32,
    /// In microseconds, to the farthest node that has answered lately.
    round_trip: u32,
    /// It counts until so many requests have been answered. A link's first replies can be slow,
    /// which makes a near node look far for a moment.
    far_until: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: FIRST_SIZE, limit: USUAL_SIZE, round_trip: 0, far_until: 0 }
    }
}

impl Window {
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    #[inline]
    pub fn note_reply(&mut self, bytes: usize) {
        if bytes * self.size() >= REPLY_BYTES {
            self.size = REPLY_BYTES.div_ceil(bytes) as u32;
        } else if self.size < self.limit {
            self.size += 1;
        }
    }

    #[inline]
    pub fn note_round_trip(&mut self, micros: u64, in_flight: Range<u64>) {
        let micros = micros.try_into().unwrap_or(u32::MAX);
        if micros >= self.round_trip || in_flight.start > self.far_until {
            (self.round_trip, self.far_until) = (micros, in_flight.end + u64::from(self.size));
        }
    }

    /// Lets it grow to what the nodes answer in a round trip, at about a request a microsecond, as
    /// far as the replies would fit in `room` bytes.
    pub fn fit(&mut self, room: usize, answered: u64) {
        let round_trip = if answered > self.far_until { 0 } else { self.round_trip };
        let wanted = round_trip.saturating_sub(USUAL_SIZE).min(MAX_SIZE);
        self.limit = ((wanted as usize).min(room / SMALLEST_REPLY) as u32).max(USUAL_SIZE);
        self.size = self.size.min(self.limit);
    }

    /// Forgets that the nodes are far.
    pub fn narrow(&mut self) {
        self.round_trip = 0;
        self.fit(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size_after(round_trip: u64, room: usize, reply: usize) -> usize {
        let mut window = Window::default();
        window.note_round_trip(round_trip, 0..1);
        window.fit(room, 1);
        (0..10_000).for_each(|_| window.note_reply(reply));
        window.size()
    }

    #[test]
    fn it_grows_with_the_round_trip() {
        let sizes = [0, 250, 1128, 1 << 40].map(|micros| size_after(micros, usize::MAX, 64));
        assert_eq!(sizes, [128, 128, 1000, 4096]);
    }

    #[test]
    fn a_slow_start_is_forgotten() {
        for (later_round_trip, expected) in [(None, 128), (Some(1128), 1000)] {
            let mut window = Window::default();
            window.note_round_trip(20_000, 0..1);
            later_round_trip.inspect(|&micros| window.note_round_trip(micros, 500..501));
            window.fit(usize::MAX, 501);
            (0..10_000).for_each(|_| window.note_reply(64));
            assert_eq!(window.size(), expected);
        }
    }

    #[test]
    fn it_keeps_to_the_memory_that_it_is_given() {
        assert_eq!([0, 8 << 20].map(|room| size_after(5000, room, 64)), [128, 512]);
        assert_eq!([8 << 10, 1 << 20].map(|reply| size_after(5000, usize::MAX, reply)), [512, 4]);
    }
}
