//! Counts the replies on a connection, at a cost that does not show beside the server's.

use std::io::Read;

use slotmux::resp::split_frame;
use socket2::Socket;

use crate::Result;

pub struct Replies {
    pub socket: Socket,
    buffer: Vec<u8>,
    filled: usize,
}

impl Replies {
    pub fn new(socket: Socket) -> Self {
        Self { socket, buffer: vec![0; 128 << 10], filled: 0 }
    }

    /// Reads once, and returns how many replies that has completed. An error or a null fails.
    pub fn read(&mut self) -> Result<usize> {
        match self.socket.read(&mut self.buffer[self.filled..])? {
            0 => return Err("the connection was closed".into()),
            length => self.filled += length,
        }
        let (mut rest, mut count) = (&self.buffer[..self.filled], 0);
        while let Some((reply, after)) = split_frame(rest) {
            if matches!(reply, [b'-', ..] | [b'$' | b'*', b'-', ..]) {
                return Err(format!("unexpected reply {}", reply.escape_ascii()).into());
            }
            (rest, count) = (after, count + 1);
        }
        let start = self.filled - rest.len();
        self.buffer.copy_within(start..self.filled, 0);
        self.filled -= start;
        Ok(count)
    }
}
