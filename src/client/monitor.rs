//! MONITOR, about the requests that this proxy takes.

use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Client;
use super::session::Peer;
use super::sweep::Reason;
use crate::command::Command;
use crate::net::Piece;
use crate::resp::{Reply, Request};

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

    fn edit(&self, change: impl FnOnce(&mut Vec<(u64, mpsc::Sender<Bytes>)>)) {
        let mut feeds = self.feeds.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut feeds);
        self.are_listening.store(!feeds.is_empty(), Relaxed);
    }
}

impl Client {
    pub(super) fn start_monitoring(self: &Rc<Self>) -> Reply {
        if std::mem::replace(&mut self.session.borrow_mut().is_monitor, true) {
            return Reply::fixed(b"");
        }
        let (feed, mut lines) = mpsc::channel(BACKLOG);
        self.worker.clients.monitors.edit(|feeds| feeds.push((self.id, feed)));
        let client = self.clone();
        tokio::task::spawn_local(tokio::task::unconstrained(async move {
            while let Some(line) = lines.recv().await {
                if !client.session.borrow().is_monitor {
                    return;
                }
                client.push(Piece::of(&line));
            }
            let mut is_fed_anew = false;
            client
                .worker
                .clients
                .monitors
                .edit(|feeds| is_fed_anew = feeds.iter().any(|(id, _)| *id == client.id));
            if client.session.borrow().is_monitor && !is_fed_anew {
                client.drop_for(Reason::SlowSubscriber);
            }
        }));
        Reply::OK
    }

    pub(super) fn end_monitoring(&self) {
        if std::mem::take(&mut self.session.borrow_mut().is_monitor) {
            self.worker.clients.monitors.edit(|feeds| feeds.retain(|(id, _)| *id != self.id));
        }
    }

    pub(super) fn feed_monitors(&self, command: &Command, request: Request<'_>) {
        let monitors = &self.worker.clients.monitors;
        if !monitors.are_listening() || command.flags.admin {
            return;
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let origin = match &self.peer {
            Peer::Unix(path) => format!("unix:{}", path.display()),
            peer => peer.to_string(),
        };
        let (seconds, micros, db) = (now.as_secs(), now.subsec_micros(), self.session.borrow().db);
        let mut line = format!("+{seconds}.{micros:06} [{db} {origin}]").into_bytes();
        for arg in command.without_secrets(request.args()) {
            line.push(b' ');
            quote(arg, &mut line);
        }
        line.extend_from_slice(b"\r\n");
        let line = Bytes::from(line);
        monitors.edit(|feeds| feeds.retain(|(_, feed)| feed.try_send(line.clone()).is_ok()));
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
