//! How many requests a client may have in flight, going by the size of its replies.

/// A new client's window. The size of its replies is unknown, and nothing can call them back.
const FIRST_SIZE: usize = 32;
const MAX_SIZE: usize = 128;
/// The window is narrowed so that about this many bytes of replies are on their way.
const REPLY_BYTES: usize = 4 << 20;

pub struct Window {
    pub size: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: FIRST_SIZE }
    }
}

impl Window {
    #[inline]
    pub fn note_reply(&mut self, bytes: usize) {
        if bytes > REPLY_BYTES / MAX_SIZE {
            self.size = (self.size + 1).min(REPLY_BYTES.div_ceil(bytes));
        } else if self.size < MAX_SIZE {
            self.size += 1;
        }
    }
}
