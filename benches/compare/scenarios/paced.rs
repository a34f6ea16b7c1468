//! Loads at a set rate and with any choice of keys, which `redis-benchmark` does not offer.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use slotmux::resp::{Reply, RespWrite, split_frame};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Client(TcpStream);

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
    }

    /// A reply that is an error or a null fails the run.
    pub fn pipeline<'a>(
        &mut self,
        commands: impl IntoIterator<Item: AsRef<[&'a str]>>,
    ) -> io::Result<Vec<Reply>> {
        let mut requests = Vec::new();
        let count =
            commands.into_iter().map(|command| requests.put_strings(command.as_ref())).count();
        self.0.write_all(&requests)?;
        let (mut replies, mut unread, mut chunk) = (Vec::new(), Vec::new(), [0; 16 * 1024]);
        while replies.len() < count {
            match self.0.read(&mut chunk)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => unread.extend_from_slice(&chunk[..length]),
            }
            let mut rest = &unread[..];
            while let Some((frame, after)) = split_frame(rest) {
                replies.push(Reply::from_raw(frame.to_vec()));
                rest = after;
            }
            unread = rest.to_vec();
        }
        match replies.iter().find(|reply| reply.is_error() || reply.is_null()) {
            Some(reply) => Err(io::Error::other(format!("unexpected reply {reply:?}"))),
            None => Ok(replies),
        }
    }
}

/// Takes `per_second` steps a second for `length`, or as many as it can. Returns their number.
pub fn keep_pace(
    per_second: u32,
    length: Duration,
    mut step: impl FnMut() -> io::Result<()>,
) -> io::Result<u32> {
    let (start, mut steps) = (Instant::now(), 0);
    loop {
        let due = Duration::from_secs(steps.into()) / per_second;
        if due.max(start.elapsed()) >= length {
            return Ok(steps);
        }
        thread::sleep(due.saturating_sub(start.elapsed()));
        step()?;
        steps += 1;
    }
}

/// Keys of which the one of rank `n` is chosen in proportion to `n` to the power of `-exponent`.
pub struct Zipf {
    pub keys: Vec<String>,
    cumulative_weights: Vec<f64>,
}

impl Zipf {
    pub fn new(keys: u32, exponent: f64) -> Self {
        let cumulative_weights = (1..=keys).scan(0.0, |sum, rank| {
            *sum += f64::from(rank).powf(-exponent);
            Some(*sum)
        });
        Self {
            keys: (1..=keys).map(|rank| format!("product:{rank}")).collect(),
            cumulative_weights: cumulative_weights.collect(),
        }
    }

    pub fn pick(&self, random: &mut fastrand::Rng) -> &str {
        let point = random.f64() * self.cumulative_weights[self.keys.len() - 1];
        &self.keys[self.cumulative_weights.partition_point(|sum| *sum < point)]
    }
}
