//! Keeps a client's messages back until the confirmation that they belong beside is known.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use super::audience::Recipient;
use crate::resp::{Protocol, Reply, RespWrite};

const MAX_KEPT_BYTES: usize = 32 << 20;

pub struct Gate {
    client: Weak<dyn Recipient>,
    /// `None` once it is open.
    kept: RefCell<Option<Vec<u8>>>,
    has_overflowed: Cell<bool>,
    /// It is that of a subscription that was confirmed and is ending.
    is_leaving: bool,
}

impl Gate {
    pub fn closed(client: &Weak<dyn Recipient>, is_leaving: bool) -> Rc<Self> {
        let (client, kept) = (client.clone(), RefCell::new(Some(Vec::new())));
        Rc::new(Self { client, kept, has_overflowed: Cell::new(false), is_leaving })
    }

    pub fn is_open(&self) -> bool {
        self.kept.borrow().is_none()
    }

    /// Before its confirmation and its first message, a subscription can miss nothing.
    pub fn client_if_owed(&self) -> Option<Weak<dyn Recipient>> {
        let has_begun = self.kept.borrow().as_ref().is_none_or(|kept| !kept.is_empty());
        (has_begun || self.is_leaving).then(|| self.client.clone())
    }

    /// Whether it has had to drop a message, and with that all later ones.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed.get()
    }

    /// Returns the messages that it has kept.
    pub fn open(&self) -> Vec<u8> {
        self.kept.take().unwrap_or_default()
    }

    pub fn pass<'a>(&self, encode: impl FnOnce(Protocol) -> &'a Reply) {
        let Some(client) = self.client.upgrade() else { return };
        let frame = encode(client.protocol());
        match &mut *self.kept.borrow_mut() {
            None => client.send(frame),
            Some(kept) if kept.len() < MAX_KEPT_BYTES => kept.put_raw(frame.raw()),
            Some(_) => self.has_overflowed.set(true),
        }
    }
}
