//! A blocking client that knows nothing of clusters and never retries.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use socket2::Socket;

use super::{Command, PATIENCE, Server, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Resp2,
    Resp3,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Resp2, Self::Resp3];
}

trait Stream: Read + Write + Send {}

impl<S: Read + Write + Send> Stream for S {}

pub struct Client {
    socket: Socket,
    stream: BufReader<Box<dyn Stream>>,
    pushes: VecDeque<Value>,
}

impl Client {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).expect("connect");
        stream.set_nodelay(true).unwrap();
        Self::over(stream.into(), |socket| socket)
    }

    #[track_caller]
    pub fn connect_unix(path: &Path) -> Self {
        Self::over(UnixStream::connect(path).expect("connect").into(), |socket| socket)
    }

    /// Connects straight to a server, with its password if it has one.
    #[track_caller]
    pub fn of_server(server: &Server) -> Self {
        let mut client = Self::connect(server.address());
        if let Some(password) = server.password() {
            client.ok(["AUTH", password]);
        }
        client
    }

    /// Talks through a layer, such as TLS, that `wrap` puts on the socket.
    pub fn over<S>(socket: Socket, wrap: impl FnOnce(Socket) -> S) -> Self
    where
        S: Read + Write + Send + 'static,
    {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        let stream: Box<dyn Stream> = Box::new(wrap(socket.try_clone().unwrap()));
        Self { socket, stream: BufReader::new(stream), pushes: VecDeque::new() }
    }

    /// Sends `HELLO 3` if asked for RESP3.
    #[track_caller]
    pub fn speaking(mut self, protocol: Protocol) -> Self {
        if protocol == Protocol::Resp3 {
            assert_eq!(self.call("HELLO 3").get("proto"), 3);
        }
        self
    }

    /// Sends a command and returns its reply, which may be an error.
    #[track_caller]
    pub fn call(&mut self, command: impl Into<Command>) -> Value {
        let command = command.into();
        match self.try_call(&command) {
            Ok(reply) => reply,
            Err(error) => panic!("no reply to {command:?}: {error}"),
        }
    }

    /// [`Client::call`] for a connection that may break.
    pub fn try_call(&mut self, command: impl Into<Command>) -> io::Result<Value> {
        self.try_send_raw(&command.into().encode())?;
        self.try_reply()
    }

    /// [`Client::call`] for a command that must not fail.
    #[track_caller]
    pub fn ok(&mut self, command: impl Into<Command>) -> Value {
        let command = command.into();
        let reply = self.call(&command);
        assert!(!reply.is_error(), "{command:?} failed: {reply:?}");
        reply
    }

    /// Writes all the commands, and only then reads their replies.
    #[track_caller]
    pub fn pipeline(&mut self, commands: impl IntoIterator<Item: Into<Command>>) -> Vec<Value> {
        let count = self.send_all(commands);
        self.replies(count)
    }

    #[track_caller]
    pub fn send(&mut self, command: impl Into<Command>) {
        self.send_all([command]);
    }

    /// Sends the commands in one write and returns their number.
    #[track_caller]
    pub fn send_all(&mut self, commands: impl IntoIterator<Item: Into<Command>>) -> usize {
        let frames: Vec<_> = commands.into_iter().map(|command| command.into().encode()).collect();
        self.send_raw(&frames.concat());
        frames.len()
    }

    #[track_caller]
    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.try_send_raw(bytes).expect("send");
    }

    pub fn try_send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)?;
        self.stream.get_mut().flush()
    }

    /// The next reply. RESP3 pushes that come first are kept for [`Client::push`].
    #[track_caller]
    pub fn reply(&mut self) -> Value {
        self.try_reply().expect("a reply")
    }

    #[track_caller]
    pub fn replies(&mut self, count: usize) -> Vec<Value> {
        (0..count).map(|_| self.reply()).collect()
    }

    pub fn try_reply(&mut self) -> io::Result<Value> {
        loop {
            match Value::read(&mut self.stream)? {
                push @ Value::Push(_) => self.pushes.push_back(push),
                reply => return Ok(reply),
            }
        }
    }

    /// The next push that was kept, or else the next frame of any kind: in RESP2, pub/sub
    /// messages are plain arrays.
    #[track_caller]
    pub fn push(&mut self) -> Value {
        self.try_push().expect("a push")
    }

    pub fn try_push(&mut self) -> io::Result<Value> {
        self.pushes.pop_front().map_or_else(|| Value::read(&mut self.stream), Ok)
    }

    /// The pushes that arrived before the latest reply.
    pub fn take_pushes(&mut self) -> Vec<Value> {
        self.pushes.drain(..).collect()
    }

    /// Every remaining frame. Panics if the peer does not close the connection.
    #[track_caller]
    pub fn replies_until_closed(&mut self) -> Vec<Value> {
        let mut replies = Vec::new();
        loop {
            match Value::read(&mut self.stream) {
                Ok(reply) => replies.push(reply),
                Err(error) => match error.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => return replies,
                    _ => panic!("expected the connection to close after {replies:?}: {error}"),
                },
            }
        }
    }

    /// Whether the connection stays open with nothing to read for this long.
    pub fn is_silent_for(&mut self, period: Duration) -> bool {
        let usual = self.socket.read_timeout().unwrap();
        self.set_read_timeout(period);
        let outcome = self.stream.fill_buf().map(drop).map_err(|error| error.kind());
        self.socket.set_read_timeout(usual).unwrap();
        outcome == Err(ErrorKind::WouldBlock)
    }

    pub fn set_read_timeout(&mut self, timeout: Duration) {
        self.socket.set_read_timeout(Some(timeout)).unwrap();
    }

    /// Closes the sending half only.
    pub fn finish_sending(&mut self) {
        self.socket.shutdown(Shutdown::Write).unwrap();
    }

    pub fn local_address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap().as_socket().expect("a TCP connection")
    }
}
