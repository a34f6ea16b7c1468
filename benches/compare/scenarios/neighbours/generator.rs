//! Sends a flood cheaply: one thread for all its clients, requests that are encoded once, and
//! replies that are only counted.

use std::cell::{Cell, OnceCell};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::future::{join, try_join_all};
use slotmux::resp::{ReplyScanner, Scanned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::GRACE;

const READ_SIZE: usize = 64 * 1024;
/// After a connection has ended. It also keeps the last clean-up within the measurement.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Traffic {
    pub clients: usize,
    /// Encoded requests, which each client sends again and again.
    pub batch: Vec<u8>,
    /// How many replies a batch gets.
    pub replies: usize,
    /// How many batches a client has in flight.
    pub depth: usize,
    pub habit: Habit,
}

#[derive(Default)]
pub enum Habit {
    #[default]
    Reads,
    /// Reads nothing until the time is up.
    ReadsLate,
    /// Closes the connection after each batch.
    Reconnects,
    /// Is blocked until the bystander is done, when another client sends this request.
    WaitsFor(Vec<u8>),
}

pub struct Tally {
    served: usize,
    /// Replies that were errors or nulls, or never came.
    pub errors: usize,
    pub first_bad_reply: Option<String>,
    elapsed: Duration,
}

impl Tally {
    pub fn per_second(&self) -> f64 {
        self.served as f64 / self.elapsed.as_secs_f64()
    }
}

pub struct Generator {
    streams: Vec<TcpStream>,
    runtime: Runtime,
    address: SocketAddr,
    traffic: Traffic,
}

impl Generator {
    pub fn connect(address: SocketAddr, traffic: Traffic) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let streams = (0..traffic.clients)
            .map(|_| runtime.block_on(async { timeout(GRACE, connect(address)).await? }))
            .collect::<io::Result<_>>()?;
        Ok(Self { streams, runtime, address, traffic })
    }

    /// Whether its clients stay until the bystander is done, and not the other way round.
    pub fn is_idle(&self) -> bool {
        matches!(self.traffic.habit, Habit::WaitsFor(_))
    }

    /// Sends for `length`, and then waits for the replies that are missing.
    pub fn run(self, length: Duration, bystander_done: oneshot::Receiver<()>) -> io::Result<Tally> {
        let start = Instant::now();
        let run = Run {
            address: self.address,
            traffic: self.traffic,
            end: start + length,
            expected: Cell::new(0),
            served: Cell::new(0),
            first_bad_reply: OnceCell::new(),
        };
        self.runtime.block_on(async {
            let clients = self.streams.into_iter().map(|stream| run.client(stream));
            tokio::select! {
                (result, ()) = join(try_join_all(clients), sleep_until(run.end)) => result.map(drop),
                result = run.give_up(bystander_done) => result,
            }
        })?;
        let served = run.served.get();
        Ok(Tally {
            served,
            errors: run.expected.get() - served,
            first_bad_reply: run.first_bad_reply.into_inner(),
            elapsed: start.elapsed(),
        })
    }
}

struct Run {
    address: SocketAddr,
    traffic: Traffic,
    end: Instant,
    expected: Cell<usize>,
    served: Cell<usize>,
    first_bad_reply: OnceCell<String>,
}

impl Run {
    /// Returns when missing replies are no longer worth waiting for.
    async fn give_up(&self, bystander_done: oneshot::Receiver<()>) -> io::Result<()> {
        sleep_until(self.end).await;
        if let Habit::WaitsFor(request) = &self.traffic.habit {
            // Waking the waiters sooner would free what the bystander may be waiting for.
            bystander_done.await.map_err(io::Error::other)?;
            let mut stream = connect(self.address).await?;
            stream.write_all(request).await?;
            timeout(GRACE, stream.read_u8()).await??;
        }
        sleep(GRACE).await;
        Ok(())
    }

    async fn client(&self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            // A lost connection shows in the tally, as replies that never came.
            let is_lost = self.converse(stream).await.is_err();
            if is_lost || matches!(self.traffic.habit, Habit::Reconnects) {
                sleep(PAUSE).await;
            }
            if Instant::now() >= self.end {
                return Ok(());
            }
            stream = connect(self.address).await?;
        }
    }

    fn count(&self, reply: &[u8]) {
        if matches!(reply, [b'-', ..] | [b'$' | b'*', b'-', ..]) {
            self.first_bad_reply.get_or_init(|| reply.trim_ascii().escape_ascii().to_string());
        } else {
            self.served.update(|count| count + 1);
        }
    }

    async fn converse(&self, mut stream: TcpStream) -> io::Result<()> {
        let Traffic { batch, replies, depth, habit, .. } = &self.traffic;
        let (mut input, mut output) = stream.split();
        // Each batch holds a permit until its replies have been read.
        let room = &Semaphore::new(*depth);
        let (sent, mut in_flight) = mpsc::unbounded_channel();
        let write = async move {
            while let Ok(permit) = room.acquire().await
                && Instant::now() < self.end
            {
                self.expected.update(|count| count + replies);
                sent.send(permit).map_err(|_| io::ErrorKind::BrokenPipe)?;
                output.write_all(batch).await?;
                if matches!(habit, Habit::Reconnects) {
                    break;
                }
            }
            io::Result::Ok(())
        };
        let read = async {
            if matches!(habit, Habit::ReadsLate) {
                sleep_until(self.end).await;
            }
            let (mut unread, mut scanner) = (BytesMut::new(), ReplyScanner::default());
            while let Some(_permit) = in_flight.recv().await {
                let mut missing = *replies;
                while missing > 0 {
                    match scanner.scan(&unread).map_err(io::Error::other)? {
                        Scanned::Reply(length) => {
                            self.count(&unread[..length]);
                            unread.advance(length);
                            missing -= 1;
                        }
                        Scanned::Partial(length) => {
                            unread.reserve(READ_SIZE.max(length - unread.len()));
                            if input.read_buf(&mut unread).await? == 0 {
                                return Err(io::ErrorKind::UnexpectedEof.into());
                            }
                        }
                    }
                }
            }
            Ok(())
        };
        tokio::try_join!(write, read).map(drop)
    }
}

/// Waits for a reply, so that many connections in a row cannot overflow the listener's backlog.
async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(b"PING\r\n").await?;
    let mut reply = [0; 7];
    stream.read_exact(&mut reply).await?;
    match &reply {
        b"+PONG\r\n" => Ok(stream),
        _ => Err(io::Error::other(format!("PING was answered with {}", reply.escape_ascii()))),
    }
}
