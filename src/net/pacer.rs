//! Spaces out the turns of a busy worker, as a network card spaces out its interrupts.
//!
//! A worker that keeps up with its clients is woken for nearly every request and reply, and makes a
//! write and a read on a node's connection for each. Turns that are a little apart share those
//! costs among several requests, on the nodes as well.

use std::cell::Cell;
use std::time::Duration;

/// The microseconds over which the load is measured.
const WINDOW: u64 = 4000;
/// Turns are at most a round trip to a node, divided by this, apart.
const ROUND_TRIP_SHARES: u64 = 2;
/// A spacing that would gather fewer reads from clients is not worth its delay.
const LEAST_READS_PER_TURN: u64 = 2;
/// Below so many replies from nodes within the widest spacing, a worker has CPU to spare, and latency
/// matters more. By default that is 25,000 a second.
const BUSY_REPLIES: u64 = 5;
/// A sleep of fewer microseconds costs more than it saves.
const SHORTEST_PAUSE: u64 = 20;

/// All times are in microseconds.
#[derive(Default)]
pub struct Pacer {
    /// The widest spacing; zero turns pacing off.
    limit: Cell<u64>,
    spacing: Cell<u64>,
    turn_began: Cell<Option<u64>>,
    window_began: Cell<u64>,
    client_reads: Cell<u64>,
    replies: Cell<u64>,
    was_busy: Cell<bool>,
    round_trips: Cell<u64>,
    round_trip_time: Cell<u64>,
}

impl Pacer {
    pub fn set_limit(&self, limit: Duration) {
        self.limit.set(limit.as_micros() as u64);
    }

    #[inline]
    pub fn note_client_read(&self) {
        self.client_reads.update(|reads| reads + 1);
    }

    /// Takes the replies that arrived together, and the age of their oldest request.
    #[inline]
    pub fn note_replies(&self, count: u64, micros: u64) {
        self.replies.update(|replies| replies + count);
        // One slow command must not outweigh many quick ones.
        let counted = micros.min(2 * ROUND_TRIP_SHARES * self.limit.get());
        self.round_trips.update(|count| count + 1);
        self.round_trip_time.update(|total| total + counted);
    }

    pub(super) fn note_time(&self, now: u64) {
        self.turn_began.update(|began| began.or(Some(now)));
    }

    /// How long to wait before the next turn. A turn that was long enough is followed at once, so a
    /// saturated worker loses no time.
    pub(super) fn end_turn(&self, now: impl FnOnce() -> u64) -> Option<Duration> {
        let began = self.turn_began.take()?;
        if began - self.window_began.get() >= WINDOW {
            self.spacing.set(self.spacing_for(began - self.window_began.replace(began)));
        }
        let spacing = Some(self.spacing.get()).filter(|spacing| *spacing > 0)?;
        let pause = (began + spacing).saturating_sub(now());
        (pause >= SHORTEST_PAUSE).then(|| Duration::from_micros(pause))
    }

    fn spacing_for(&self, window: u64) -> u64 {
        let round_trip = self.round_trip_time.take().checked_div(self.round_trips.take());
        let spacing = self.limit.get().min(round_trip.unwrap_or(0) / ROUND_TRIP_SHARES);
        let within = |count: u64, micros| count.saturating_mul(micros) / window;
        // One busy window can be chance, or the end of a stall.
        let is_busy = within(self.replies.take(), self.limit.get()) >= BUSY_REPLIES;
        let stays_busy = self.was_busy.replace(is_busy) && is_busy;
        let gathers = within(self.client_reads.take(), spacing) >= LEAST_READS_PER_TURN;
        if stays_busy && gathers { spacing } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause after a turn of `busy`, once clients have sent a request every `gap` for a while.
    fn pause(limit: u64, gap: u64, round_trip: u64, busy: u64) -> Option<u128> {
        pause_in_pipelines(1, limit, gap, round_trip, busy)
    }

    fn pause_in_pipelines(
        length: u64,
        limit: u64,
        gap: u64,
        round_trip: u64,
        busy: u64,
    ) -> Option<u128> {
        let pacer = Pacer::default();
        pacer.set_limit(Duration::from_micros(limit));
        let window = |end| {
            for _ in 0..WINDOW / gap {
                pacer.note_client_read();
                pacer.note_replies(length, round_trip);
            }
            pacer.note_time(end);
            pacer.end_turn(|| end + busy).map(|pause| pause.as_micros())
        };
        assert_eq!(window(WINDOW), None);
        window(2 * WINDOW)
    }

    #[test]
    fn the_spacing_is_bounded_by_the_limit_and_by_the_round_trip() {
        assert_eq!(pause(200, 10, 5000, 30), Some(170));
        assert_eq!(pause(200, 10, 90 * ROUND_TRIP_SHARES, 30), Some(60));
        assert_eq!(pause(0, 10, 5000, 0), None);
    }

    #[test]
    fn a_lone_client_is_never_delayed() {
        for round_trip in [20, 100, 500, 2000] {
            assert_eq!(pause(200, round_trip, round_trip, 0), None, "{round_trip}");
            assert_eq!(pause_in_pipelines(100, 200, round_trip, round_trip, 0), None);
        }
    }

    #[test]
    fn a_moderate_rate_is_not_delayed_however_far_the_nodes_are() {
        assert_eq!(pause(200, 50, 5000, 0), None);
        assert_eq!(pause(200, 40, 5000, 0), Some(200));
        assert_eq!(pause_in_pipelines(32, 200, 80, 5000, 0), Some(200));
    }

    #[test]
    fn a_saturated_worker_does_not_pause() {
        assert_eq!(pause(200, 10, 5000, 200), None);
    }

    #[test]
    fn pacing_ends_with_the_load() {
        let pacer = Pacer::default();
        pacer.set_limit(Duration::from_micros(200));
        let turn = |now| {
            pacer.note_replies(1000, 5000);
            pacer.note_time(now);
            pacer.end_turn(|| now)
        };
        for (window, pause) in [(1, None), (2, Some(Duration::from_micros(200)))] {
            (0..1000).for_each(|_| pacer.note_client_read());
            assert_eq!(turn(window * WINDOW), pause);
        }
        assert_eq!(turn(3 * WINDOW), None);
    }
}
