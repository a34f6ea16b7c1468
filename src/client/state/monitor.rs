//! A client that has run MONITOR.

use std::cell::RefCell;
use std::rc::Rc;

use tokio::task::{spawn_local, unconstrained};
use tokio_util::task::AbortOnDropHandle;

use crate::client::socket::Socket;
use crate::client::worker::DropReason;
use crate::net::Piece;
use crate::resp::Reply;

/// While it is on, it has a task that passes the lines on.
#[derive(Default)]
pub struct Monitor(RefCell<Option<AbortOnDropHandle<()>>>);

impl Monitor {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn start(&self, socket: &Rc<Socket>) -> Reply {
        if self.is_on() {
            return Reply::fixed(b"");
        }
        let (mut lines, socket) = (socket.worker.shared.monitors.add(socket.id), socket.clone());
        let task = spawn_local(unconstrained(async move {
            while let Some(line) = lines.recv().await {
                socket.push(Piece::of(&line));
            }
            socket.drop_for(DropReason::SlowSubscriber);
        }));
        self.0.replace(Some(AbortOnDropHandle::new(task)));
        Reply::OK
    }

    pub fn end(&self, socket: &Socket) {
        if self.0.take().is_some() {
            socket.worker.shared.monitors.remove(socket.id);
        }
    }
}
