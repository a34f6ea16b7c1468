//! Keeps a client's messages back until the confirmation that they belong beside is known.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use super::account::Account;
use crate::net::Pressure;
use crate::resp::{Protocol, Reply, RespWrite};

const MAX_KEPT_BYTES: usize = 32 << 20;

/// A client, as one who is sent messages or invalidations.
pub trait Recipient {
    fn protocol(&self) -> Protocol;

    /// Queues a frame behind the replies that are in flight. It must not end a subscription.
    fn send(&self, frame: &Reply);

    /// RESP2 has pushes only for a subscriber.
    fn takes_pushes(&self) -> bool;

    /// It may have missed a message, and the protocol has no other way to say so. It is sent no
    /// later one. This must not end a subscription before it returns.
    fn disconnect(&self);
}

/// Shared by the gates of one client, and emptied to shut them all at once.
pub type SharedRecipient = Rc<RefCell<Option<Weak<dyn Recipient>>>>;

pub struct Gate {
    client: SharedRecipient,
    memory: Account,
    /// `None` once it is open.
    kept: RefCell<Option<Vec<u8>>>,
    has_overflowed: Cell<bool>,
    /// It is that of a subscription that was confirmed and is ending.
    is_leaving: bool,
}

impl Gate {
    pub fn closed(client: &SharedRecipient, memory: Account, is_leaving: bool) -> Rc<Self> {
        let (client, kept) = (client.clone(), RefCell::new(Some(Vec::new())));
        Rc::new(Self { client, memory, kept, has_overflowed: Cell::new(false), is_leaving })
    }

    pub fn is_open(&self) -> bool {
        self.kept.borrow().is_none()
    }

    /// Before its confirmation and its first message, a subscription can miss nothing.
    pub fn client_if_owed(&self) -> Option<Weak<dyn Recipient>> {
        let has_begun = self.kept.borrow().as_ref().is_none_or(|kept| !kept.is_empty());
        self.client.borrow().clone().filter(|_| has_begun || self.is_leaving)
    }

    /// Whether it has had to drop a message, and with that all later ones.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed.get()
    }

    /// Returns the messages that it has kept.
    pub fn open(&self) -> Vec<u8> {
        self.memory.set(0);
        self.kept.take().unwrap_or_default()
    }

    pub fn pass<'a>(&self, encode: impl FnOnce(Protocol) -> &'a Reply) {
        let Some(client) = self.client.borrow().as_ref().and_then(Weak::upgrade) else { return };
        let frame = encode(client.protocol());
        match &mut *self.kept.borrow_mut() {
            None => client.send(frame),
            Some(_)
                if self.has_overflowed() || self.memory.is_full(MAX_KEPT_BYTES, Pressure::High) =>
            {
                self.has_overflowed.set(true);
            }
            Some(kept) => {
                kept.put_raw(frame.raw());
                self.memory.set(kept.len());
            }
        }
    }
}
