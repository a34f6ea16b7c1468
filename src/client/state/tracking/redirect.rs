//! Sends invalidations to another client, each after the replies that were on their way before it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use crate::client::ordering::Ticket;
use crate::client::socket::Socket;
use crate::client::state::session::Session;
use crate::execute::pubsub::{Address, Invalidation};
use crate::net::Piece;
use crate::resp::{Protocol, Reply, RespWrite};

/// How often waiting invalidations look whether the replies before them are out.
const RELEASE_PERIOD: Duration = Duration::from_millis(1);

pub struct Redirect {
    socket: Rc<Socket>,
    session: Rc<Session>,
    pub to: i64,
    address: Address,
    /// Each with the first reply that it need not wait for.
    waiting: RefCell<VecDeque<(Ticket, Invalidation)>>,
    pub is_broken: Cell<bool>,
}

impl Redirect {
    pub fn new(socket: Rc<Socket>, session: Rc<Session>, to: i64, address: Address) -> Rc<Self> {
        let (waiting, is_broken) = Default::default();
        Rc::new(Self { socket, session, to, address, waiting, is_broken })
    }

    pub fn queue(self: Rc<Self>, invalidation: Invalidation) {
        let next = self.socket.pipeline(|it| it.tickets().end);
        let was_idle = self.waiting.borrow().is_empty();
        self.waiting.borrow_mut().push_back((next, invalidation));
        if !self.release() && was_idle {
            tokio::task::spawn_local(async move {
                while !self.release() {
                    tokio::time::sleep(RELEASE_PERIOD).await;
                }
            });
        }
    }

    /// Sends those whose replies are out. Returns whether that was all.
    fn release(&self) -> bool {
        let socket = &self.socket;
        let oldest =
            if socket.is_killed() { Ticket::MAX } else { socket.pipeline(|it| it.tickets().start) };
        let mut waiting = self.waiting.borrow_mut();
        while let Some((_, invalidation)) = waiting.pop_front_if(|(next, _)| *next <= oldest) {
            if self.address.send(invalidation).is_ok() {
                continue;
            }
            self.is_broken.set(true);
            if self.session.protocol.get() == Protocol::Resp3 {
                let notice = Reply::build(|out| {
                    out.put_push(Protocol::Resp3, 2);
                    out.put_bulk("tracking-redir-broken");
                    out.put_integer(self.to);
                });
                socket.push(Piece::of(notice.raw()));
            }
        }
        waiting.is_empty()
    }
}
