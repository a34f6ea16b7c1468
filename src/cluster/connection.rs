//! A connection to a server that one task uses by itself.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::Stream;
use crate::resp::{Reply, ReplyScanner, RespWrite, Scanned};

const READ_SIZE: usize = 4096;
/// After a read of this much, the thread's other tasks get a turn.
const LONG_READ: usize = 256 << 10;
/// The most that is set aside on a server's word alone.
const LARGEST_RESERVE: usize = 512 << 20;

pub struct Connection {
    /// What CLIENT ID would answer.
    pub id: Option<i64>,
    stream: Stream,
    buffer: BytesMut,
    scanner: ReplyScanner,
}

impl Connection {
    pub fn new(stream: Stream) -> Self {
        Self { id: None, stream, buffer: BytesMut::new(), scanner: ReplyScanner::default() }
    }

    /// Writes encoded requests.
    pub async fn send(&mut self, requests: &[u8]) -> io::Result<()> {
        self.stream.write_all(requests).await?;
        self.stream.flush().await
    }

    /// Tells the server that no more requests will come. Replies on their way can still be read.
    pub async fn stop_sending(&mut self) -> io::Result<()> {
        self.stream.shutdown().await
    }

    /// The next reply or push. Cancelling it loses nothing.
    pub async fn receive(&mut self) -> io::Result<Reply> {
        loop {
            let needed = match self.scanner.scan(&self.buffer).map_err(io::Error::other)? {
                Scanned::Reply(length) => return Ok(Reply::from_raw(self.take(length))),
                Scanned::Partial(needed) => needed.saturating_sub(self.buffer.len()),
            };
            // With room to spare, so that the last small read does not double a large buffer.
            if self.buffer.capacity() - self.buffer.len() < needed.clamp(READ_SIZE, LARGEST_RESERVE)
            {
                self.buffer.reserve(needed.min(LARGEST_RESERVE) + READ_SIZE);
            }
            match self.stream.read_buf(&mut self.buffer).await? {
                0 => {
                    let closed = "the server closed the connection";
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, closed));
                }
                LONG_READ.. => tokio::task::yield_now().await,
                _ => {}
            }
        }
    }

    /// Reads the start of the next reply, and returns its least length if that is over `small`.
    pub(super) async fn length_over(&mut self, small: usize) -> io::Result<Option<usize>> {
        loop {
            match self.scanner.scan(&self.buffer).map_err(io::Error::other)? {
                Scanned::Partial(needed) if needed > small => return Ok(Some(needed)),
                Scanned::Partial(_) => self.buffer.reserve(READ_SIZE),
                Scanned::Reply(_) => return Ok(None),
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Ok(None);
            }
        }
    }

    pub async fn call<T: AsRef<[u8]>>(&mut self, args: &[T]) -> io::Result<Reply> {
        let mut request = Vec::new();
        request.put_strings(args);
        self.send(&request).await?;
        self.receive().await
    }

    /// Sends the commands together and returns their replies.
    pub async fn call_all<const N: usize>(
        &mut self,
        commands: [&[&str]; N],
    ) -> io::Result<[Reply; N]> {
        let mut requests = Vec::new();
        commands.iter().for_each(|command| requests.put_strings(command));
        self.send(&requests).await?;
        let mut replies = [Reply::OK; N];
        for reply in &mut replies {
            *reply = self.receive().await?;
        }
        Ok(replies)
    }

    /// Whether the server has neither spoken nor hung up, as far as is known without waiting.
    pub fn is_quiet(&mut self) -> bool {
        tokio::task::unconstrained(self.receive()).now_or_never().is_none()
            && self.buffer.is_empty()
    }

    pub(super) fn into_stream(self) -> Stream {
        self.stream
    }

    /// A small reply is copied so that it does not keep the buffer alive, and a large one takes
    /// the buffer with it so that an idle connection does not.
    fn take(&mut self, length: usize) -> Bytes {
        if length <= READ_SIZE {
            let reply = Bytes::copy_from_slice(&self.buffer[..length]);
            self.buffer.advance(length);
            return reply;
        }
        let reply = self.buffer.split_to(length).freeze();
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
        reply
    }
}
