//! The client that suffers. It sends on a schedule without waiting for replies, and times each
//! request from when it was due, so a stall counts once for every request that it delays.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use slotmux::resp::{Reply, RespWrite, split_frame};

use super::GRACE;
use crate::scenarios::paced::Client;

pub const PER_SECOND: u32 = 1000;

/// Commands that are sent together, and timed as one request.
type Step = &'static [&'static [&'static str]];

const INCR: &[&str] = &["INCR", "{a}counter"];
const GET: &[&str] = &["GET", "{a}own"];
const PLAIN: &[Step] = &[&[INCR], &[GET]];
const WATCHING: &[Step] =
    &[&[INCR], &[GET], &[&["WATCH", "{a}own"], &["MULTI"], INCR, &["EXEC"]], &[GET]];

pub struct Bystander {
    stream: TcpStream,
    steps: &'static [Step],
}

pub struct Latencies {
    /// Never empty. Requests that failed are included.
    sorted: Vec<Duration>,
    pub errors: usize,
}

impl Latencies {
    pub fn millis(&self, percentile: usize) -> f64 {
        self.sorted[(self.sorted.len() * percentile).div_ceil(100) - 1].as_secs_f64() * 1e3
    }
}

impl Bystander {
    pub fn connect(address: SocketAddr, watches: bool) -> io::Result<Self> {
        Client::connect(address)?.pipeline([["SET", GET[1], "value"]])?;
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(GRACE))?;
        Ok(Self { stream, steps: if watches { WATCHING } else { PLAIN } })
    }

    pub fn run_until(&self, is_over: impl Fn() -> bool) -> io::Result<Latencies> {
        let (sent, awaited) = mpsc::channel();
        let (finished, has_finished) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || finished.send(self.receive(awaited)));
            self.send(sent, is_over);
            has_finished.recv_timeout(GRACE).or_else(|_| {
                self.stream.shutdown(Shutdown::Both)?;
                has_finished.recv().map_err(io::Error::other)
            })
        })
    }

    fn send(&self, sent: mpsc::Sender<(Instant, Step)>, is_over: impl Fn() -> bool) {
        let (mut due, mut is_open) = (Instant::now(), true);
        for &step in self.steps.iter().cycle() {
            let mut bytes = Vec::new();
            step.iter().for_each(|command| bytes.put_strings(command));
            thread::sleep(due.saturating_duration_since(Instant::now()));
            // The schedule outlives the connection: what cannot be sent gets no reply, and fails.
            is_open = is_open && (&self.stream).write_all(&bytes).is_ok();
            let is_awaited = sent.send((due, step)).is_ok();
            due += Duration::from_secs(1) / PER_SECOND;
            if !is_awaited || (is_over() && due > Instant::now()) {
                return;
            }
        }
    }

    fn receive(&self, awaited: mpsc::Receiver<(Instant, Step)>) -> Latencies {
        let (mut sorted, mut errors, mut unread) = (Vec::new(), 0, BytesMut::new());
        for (due, step) in awaited {
            let replies = step.iter().map(|_| self.next_reply(&mut unread));
            let good = replies.flatten().filter(|it| !it.is_error() && !it.is_null()).count();
            errors += usize::from(good < step.len());
            sorted.push(due.elapsed());
        }
        sorted.sort();
        Latencies { sorted, errors }
    }

    /// `None` once the connection has ended.
    fn next_reply(&self, unread: &mut BytesMut) -> Option<Reply> {
        let mut chunk = [0; 4096];
        loop {
            if let Some(length) = split_frame(unread).map(|(frame, _)| frame.len()) {
                return Some(Reply::from_raw(unread.split_to(length)));
            }
            let length = (&self.stream).read(&mut chunk).ok().filter(|length| *length > 0)?;
            unread.extend_from_slice(&chunk[..length]);
        }
    }
}
