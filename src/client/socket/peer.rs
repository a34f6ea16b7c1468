//! The two ends of a client's socket.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub enum Peer {
    Tcp { remote: SocketAddr, local: SocketAddr },
    Unix(Arc<Path>),
}

impl Peer {
    pub fn local(&self) -> String {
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
