//! Who may connect: `clients.max`, protected mode and the TLS handshake.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::Descriptors;
use super::listener::Accepted;
use crate::client::Peer;
use crate::config::{AuthMode, ClientSettings, LiveSettings};
use crate::metrics::Metrics;
use crate::net::Stream;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// Redis's own words, which client libraries know.
const FULL: &[u8] = b"-ERR max number of clients reached\r\n";
const DENIED: &[u8] = b"-DENIED slotmux is running in protected mode: clients need no password, \
    so only those on the loopback interface are served. To serve other hosts, do one of these: \
    1) Set clients.password. 2) Set clients.auth to cluster, so that the cluster's users log in. \
    3) Require client certificates with clients.tls.ca_file. 4) If everyone who can reach this \
    port may read and change all of the data, set clients.protected_mode to false.\r\n";

#[derive(Clone, Copy)]
pub enum Rejection {
    MaxClients,
    Descriptors,
    ProtectedMode,
    Tls,
}

/// In the order of [`Rejection`].
const LABELS: [&str; 4] = ["max_clients", "descriptors", "protected_mode", "tls"];

pub struct Admission {
    settings: LiveSettings,
    descriptors: Descriptors,
    /// New connections use these certificates; open ones keep theirs.
    pub tls: ArcSwapOption<ServerConfig>,
    /// Includes clients in their handshake.
    pub connected: IntGauge,
    pub accepted: IntCounter,
    refused: IntCounterVec,
}

impl Admission {
    pub fn new(settings: LiveSettings, metrics: &Metrics) -> Self {
        let refused = metrics.counters_by(
            "connections_refused_total",
            "Client connections that were turned away or failed their TLS handshake.",
            "reason",
            &LABELS,
        );
        Self {
            settings,
            descriptors: Descriptors::raise_limit(),
            tls: ArcSwapOption::empty(),
            connected: metrics.gauge("client_connections", "Clients that are connected."),
            accepted: metrics
                .counter("connections_accepted_total", "Client connections that were admitted."),
            refused,
        }
    }

    pub fn warn_of_descriptor_shortage(&self) {
        let max_clients = self.settings.borrow().clients.max;
        if let Some(shortage) = self.descriptors.shortage(max_clients) {
            tracing::warn!("{shortage}");
        }
    }

    /// Passes the connection on, unless it is refused.
    pub fn check(&self, accepted: Accepted) -> Option<Accepted> {
        let connected = self.connected.get() as usize;
        let rejection = if connected >= self.settings.borrow().clients.max {
            Rejection::MaxClients
        } else if connected >= self.descriptors.room_for_clients() {
            Rejection::Descriptors
        } else if self.tls_for(&accepted.peer).is_none() && self.is_denied(&accepted.peer) {
            Rejection::ProtectedMode
        } else {
            return Some(accepted);
        };
        self.refuse(accepted, rejection);
        None
    }

    /// A TLS client is told nothing, as in Redis: a handshake costs too much for a full proxy.
    pub fn refuse(&self, accepted: Accepted, rejection: Rejection) {
        self.record(&accepted.peer, rejection, None);
        if self.tls_for(&accepted.peer).is_none() {
            let is_denied = matches!(rejection, Rejection::ProtectedMode);
            accepted.send_and_close(if is_denied { DENIED } else { FULL });
        }
    }

    /// Unix sockets are never encrypted, as in Redis.
    pub fn tls_for(&self, peer: &Peer) -> Option<TlsAcceptor> {
        matches!(peer, Peer::Tcp { .. }).then(|| self.tls.load_full())?.map(TlsAcceptor::from)
    }

    /// The encrypted stream, unless the client is refused.
    pub async fn handshake(&self, tls: TlsAcceptor, plain: Stream, peer: &Peer) -> Option<Stream> {
        let handshake = async {
            let mut stream = tls.accept(plain).await?;
            if !self.is_denied(peer) {
                return Ok(Some(Stream::other(stream)));
            }
            self.record(peer, Rejection::ProtectedMode, None);
            if stream.write_all(DENIED).await.is_ok() {
                let _ = stream.shutdown().await;
            }
            Ok::<_, io::Error>(None)
        };
        match async { timeout(HANDSHAKE_DEADLINE, handshake).await? }.await {
            Ok(stream) => return stream,
            // The TCP probes of load balancers end like this.
            Err(error) if is_hang_up(&error) => {}
            Err(error) => self.record(peer, Rejection::Tls, Some(error)),
        }
        None
    }

    fn is_denied(&self, peer: &Peer) -> bool {
        matches!(peer, Peer::Tcp { remote, .. } if !is_this_host(remote.ip())) && {
            let clients = &self.settings.borrow().clients;
            clients.protected_mode && are_anonymous(clients)
        }
    }

    /// Each reason has a log statement of its own, so that a flood of one hides no other.
    fn record(&self, peer: &Peer, rejection: Rejection, error: Option<io::Error>) {
        self.refused.with_label_values(&[LABELS[rejection as usize]]).inc();
        let client = match peer {
            Peer::Tcp { remote, .. } => format!("a client at {remote}"),
            Peer::Unix(path) => format!("a client on {}", path.display()),
        };
        match rejection {
            Rejection::MaxClients => tracing::warn!("refused {client}: clients.max is reached"),
            Rejection::Descriptors => {
                tracing::warn!("refused {client}: too many open files; raise `ulimit -n`");
            }
            Rejection::ProtectedMode => {
                tracing::warn!("refused {client}: clients.protected_mode is on, with no password");
            }
            Rejection::Tls => {
                let error = error.map(|error| error.to_string()).unwrap_or_default();
                tracing::warn!("refused {client}: the TLS handshake failed: {error}");
            }
        }
    }
}

/// Whether clients are served without a password or a certificate.
pub fn are_anonymous(clients: &ClientSettings) -> bool {
    clients.password.is_none()
        && clients.auth == AuthMode::Local
        && clients.tls.as_ref().is_none_or(|tls| tls.ca_file.is_none())
}

/// Not all of 127.0.0.0/8, as in Redis: service meshes forward other hosts from such addresses.
pub fn is_this_host(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
}
