//! How many requests a link may have at its node, so that their replies fit the node's limits.
//!
//! A node makes all replies to what it has read before it sends any, and their size is unknown
//! until they arrive. So the window starts small, opens while requests wait for it and replies are
//! small, and closes as soon as one is large.

/// The size that is expected of the replies to a new burst.
const UNKNOWN_REPLY: usize = 2 << 20;
/// However small the replies have been, the next ones may have this size.
const SMALLEST_REPLY: usize = 16 << 10;
/// The size of a large reply counts for half as much after this many others.
const HALF_LIFE: usize = 16;

pub(super) struct Window {
    pub size: usize,
    budget: usize,
    reply_size: usize,
    /// The most requests that the link has had since it was last adjusted.
    peak: usize,
}

impl Window {
    /// With a budget of zero, nothing is sent.
    pub fn new(budget: usize) -> Self {
        let mut window = Self { size: 0, budget, reply_size: 0, peak: 0 };
        window.adjust(budget);
        window
    }

    /// After a read from the node. `waiting` requests were in flight or held back before it.
    #[inline]
    pub fn note_replies(&mut self, count: usize, largest: usize, waiting: usize) {
        self.peak = self.peak.max(waiting);
        if waiting > self.size || largest.max(self.reply_size) > SMALLEST_REPLY {
            self.resize(count, largest, waiting);
        }
    }

    fn resize(&mut self, count: usize, largest: usize, waiting: usize) {
        let faded = self.reply_size as f64 * 0.5f64.powf(count as f64 / HALF_LIFE as f64);
        self.reply_size = largest.max(faded as usize);
        let wanted = self.size + if waiting > self.size { count } else { 0 };
        self.size = wanted.min(self.ceiling());
    }

    /// Several times a second: takes back what the link has not used.
    pub fn adjust(&mut self, budget: usize) {
        self.budget = budget;
        let used = self.size.min(2 * std::mem::take(&mut self.peak));
        self.size = used.max(budget / UNKNOWN_REPLY).max(1).min(self.ceiling());
    }

    fn ceiling(&self) -> usize {
        self.budget.div_ceil(self.reply_size.max(SMALLEST_REPLY))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_rounds(window: &mut Window, rounds: usize, reply: usize) -> usize {
        (0..rounds).for_each(|_| window.note_replies(window.size, reply, 10_000));
        window.size
    }

    #[test]
    fn it_opens_for_small_replies_and_closes_for_large_ones() {
        let mut window = Window::new(4 << 20);
        assert_eq!(window.size, 2);
        assert_eq!(after_rounds(&mut window, 3, 10), 16);
        assert_eq!(after_rounds(&mut window, 20, 10), 256);
        assert_eq!(after_rounds(&mut window, 1, 1 << 20), 4);
        assert_eq!(after_rounds(&mut window, 1, 100 << 20), 1);
        assert_eq!(after_rounds(&mut window, 200, 10), 256);
    }

    #[test]
    fn it_closes_when_it_is_not_used() {
        let mut window = Window::new(4 << 20);
        after_rounds(&mut window, 20, 10);
        window.adjust(4 << 20);
        assert_eq!(window.size, 256);
        window.note_replies(5, 10, 5);
        window.adjust(4 << 20);
        assert_eq!(window.size, 10);
        window.adjust(4 << 20);
        assert_eq!(window.size, 2);
    }
}
