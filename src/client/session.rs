//! What a client has said about itself.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use crate::cluster::Credentials;
use crate::config::{AuthMode, ClientSettings};
use crate::resp::Protocol;

/// The two ends of a client's socket.
#[derive(Clone)]
pub enum Peer {
    Tcp { remote: SocketAddr, local: SocketAddr },
    Unix(Arc<Path>),
}

impl Peer {
    pub(super) fn local(&self) -> String {
        match self {
            Self::Tcp { local, .. } => local.to_string(),
            Self::Unix(_) => self.to_string(),
        }
    }
}

/// The client's end, as CLIENT LIST shows it.
impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { remote, .. } => remote.fmt(formatter),
            Self::Unix(path) => write!(formatter, "{}:0", path.display()),
        }
    }
}

/// The state of CLIENT REPLY.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
}

#[derive(Default)]
pub(super) struct Session {
    pub db: u32,
    pub protocol: Protocol,
    pub is_authenticated: bool,
    /// The cluster user that it acts as, with `clients.auth: cluster`.
    pub user: Option<Credentials>,
    pub replies: Replies,
    pub is_monitor: bool,
    pub no_evict: bool,
    pub name: Box<str>,
    pub library_name: Box<str>,
    pub library_version: Box<str>,
}

impl Session {
    pub fn new(settings: &ClientSettings) -> Self {
        let is_authenticated = settings.auth == AuthMode::Local && settings.password.is_none();
        Self { is_authenticated, ..Self::default() }
    }

    pub fn username(&self) -> &[u8] {
        self.user.as_ref().map_or(b"default", |user| &user.username)
    }
}

/// A client's or library's name, if it is fit for a line of CLIENT LIST.
pub(super) fn printable_word(text: &[u8]) -> Option<Box<str>> {
    str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_graphic)).map(Box::from)
}
