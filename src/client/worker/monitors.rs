//! Sends each request that this proxy takes to the clients that have run MONITOR.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use tokio::sync::mpsc;

/// Lines on their way from other workers to one monitor.
const BACKLOG: usize = 1 << 16;

#[derive(Default)]
pub struct Monitors {
    are_listening: AtomicBool,
    feeds: Mutex<Vec<(u64, mpsc::Sender<Bytes>)>>,
}

impl Monitors {
    #[inline]
    pub fn are_listening(&self) -> bool {
        self.are_listening.load(Relaxed)
    }

    /// The lines end if the client falls too far behind.
    pub fn add(&self, id: u64) -> mpsc::Receiver<Bytes> {
        let (feed, lines) = mpsc::channel(BACKLOG);
        self.edit(|feeds| feeds.push((id, feed)));
        lines
    }

    pub fn remove(&self, id: u64) {
        self.edit(|feeds| feeds.retain(|(other, _)| *other != id));
    }

    pub fn show<'a>(&self, db: u32, origin: &str, args: impl Iterator<Item = &'a [u8]>) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let mut line = format!("+{seconds}.{micros:06} [{db} {origin}]").into_bytes();
        for arg in args {
            line.push(b' ');
            quote(arg, &mut line);
        }
        line.extend_from_slice(b"\r\n");
        let line = Bytes::from(line);
        self.edit(|feeds| feeds.retain(|(_, feed)| feed.try_send(line.clone()).is_ok()));
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<(u64, mpsc::Sender<Bytes>)>)) {
        let mut feeds = self.feeds.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut feeds);
        self.are_listening.store(!feeds.is_empty(), Relaxed);
    }
}

/// Quotes as the server does, which clients parse.
fn quote(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for &byte in text {
        // Writing to a vector cannot fail.
        let _ = match byte {
            b'\'' => write!(out, "'"),
            0x07 => write!(out, "\\a"),
            0x08 => write!(out, "\\b"),
            _ => write!(out, "{}", byte.escape_ascii()),
        };
    }
    out.push(b'"');
}
