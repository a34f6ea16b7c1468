//! A connection to a server that one task uses by itself.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{Decoder, FramedRead};

use crate::net::Stream;
use crate::resp::{Reply, ReplyScanner, RespWrite, Scanned};

const READ_SIZE: usize = 4096;
/// A longer reply is read in turns with the thread's other tasks.
const SMALL_REPLY: usize = 32 << 10;
/// The most that is set aside on a server's word alone.
const LARGEST_RESERVE: usize = 512 << 20;

pub struct Connection {
    /// What CLIENT ID would answer.
    pub id: Option<i64>,
    frames: FramedRead<Stream, ReplyDecoder>,
}

impl Connection {
    pub fn new(stream: Stream) -> Self {
        Self {
            id: None,
            frames: FramedRead::with_capacity(stream, ReplyDecoder::default(), READ_SIZE),
        }
    }

    /// Writes encoded requests.
    pub async fn send(&mut self, requests: &[u8]) -> io::Result<()> {
        self.frames.get_mut().write_all(requests).await?;
        self.frames.get_mut().flush().await
    }

    /// Tells the server that no more requests will come. Replies on their way can still be read.
    pub async fn stop_sending(&mut self) -> io::Result<()> {
        self.frames.get_mut().shutdown().await
    }

    /// The next reply or push. Cancelling it loses nothing.
    pub async fn receive(&mut self) -> io::Result<Reply> {
        loop {
            match self.receive_part().await? {
                Decoded::Reply(reply) => return Ok(reply),
                Decoded::Part { .. } => tokio::task::yield_now().await,
            }
        }
    }

    pub(super) async fn receive_part(&mut self) -> io::Result<Decoded> {
        let closed =
            || io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection");
        self.frames.next().await.ok_or_else(closed)?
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
            && self.frames.read_buffer().is_empty()
    }

    pub fn into_stream(self) -> Stream {
        self.frames.into_inner()
    }
}

pub(super) enum Decoded {
    Reply(Reply),
    /// More of a large reply has arrived.
    Part {
        needed: usize,
    },
}

#[derive(Default)]
struct ReplyDecoder {
    scanner: ReplyScanner,
    /// How much of the next reply had arrived at the last [`Decoded::Part`].
    reported: usize,
}

impl Decoder for ReplyDecoder {
    type Item = Decoded;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Decoded>> {
        let needed = match self.scanner.scan(buffer).map_err(io::Error::other)? {
            Scanned::Reply(length) => {
                self.reported = 0;
                return Ok(Some(Decoded::Reply(Reply::from_raw(take(buffer, length)))));
            }
            Scanned::Partial(needed) => needed,
        };
        if needed > SMALL_REPLY
            && std::mem::replace(&mut self.reported, buffer.len()) < buffer.len()
        {
            return Ok(Some(Decoded::Part { needed }));
        }
        // With room to spare, so that the last small read does not double a large buffer.
        let missing = needed.saturating_sub(buffer.len()).min(LARGEST_RESERVE);
        if buffer.capacity() - buffer.len() < missing.max(READ_SIZE / 2) {
            buffer.reserve(missing + READ_SIZE);
        }
        Ok(None)
    }

    /// Half a reply is no other error than none.
    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Decoded>> {
        self.decode(buffer)
    }
}

/// A small reply is copied so that it does not keep the buffer alive, and a large one takes the
/// buffer with it so that an idle connection does not.
fn take(buffer: &mut BytesMut, length: usize) -> Bytes {
    if length <= READ_SIZE {
        let reply = Bytes::copy_from_slice(&buffer[..length]);
        buffer.advance(length);
        return reply;
    }
    let reply = buffer.split_to(length).freeze();
    if buffer.is_empty() {
        *buffer = BytesMut::new();
    }
    reply
}
