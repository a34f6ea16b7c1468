//! Opens connections to nodes: TCP, TLS, authentication, and proof of who answered.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::kept::Kept;
use super::topology::own_id;
use super::{Connection, NodeInfo, is_denial};
use crate::config::{Address, ClusterSettings, ConfigError};
use crate::net::{Stream, keep_alive};
use crate::resp::{Protocol, Reply};

/// How a node at its `maxclients` begins its error.
pub(super) const FULL: &str = "ERR max number of clients";
/// After this long without an answer to a TLS handshake, the port is tried in plain text too.
const SUSPICIOUS_HANDSHAKE: Duration = Duration::from_millis(500);

/// A cluster user's name and password.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub username: Vec<u8>,
    pub password: Vec<u8>,
}

/// The state that a connection is put in. Requests share a connection only if theirs are equal.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub protocol: Protocol,
    /// `None` is the proxy's own user.
    pub user: Option<Credentials>,
    /// Whether the node reports changes to the keys that are read. Needs RESP3.
    pub tracking: bool,
    /// Zero, except on a standalone server.
    pub db: u32,
}

impl Profile {
    /// The proxy's own user, without tracking.
    pub fn own(protocol: Protocol) -> Self {
        Self { protocol, ..Self::default() }
    }
}

/// The name that a process gives to its connections. By it, others end the subscriptions of one
/// that has frozen, and a switch finds the proxies that are no members.
pub struct Identity {
    pub id: String,
    pub connection_name: String,
}

static IDENTITY: std::sync::OnceLock<Identity> = std::sync::OnceLock::new();

impl Identity {
    pub const PROXY: &str = "slotmux";
    pub const TOOL: &str = "slotmux-tool";

    /// The first call decides the role.
    pub fn as_role(role: &str) -> &'static Self {
        IDENTITY.get_or_init(|| {
            let id = format!("{:016x}", fastrand::u64(..));
            Self { connection_name: format!("{role}:{id}"), id }
        })
    }

    pub fn own() -> &'static Self {
        Self::as_role(Self::TOOL)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it did not answer in time")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error("cluster.password_file cannot be read: {0}")]
    PasswordFile(io::Error),
    #[error("it wants other credentials; check cluster.username and cluster.password ({0})")]
    OwnCredentials(String),
    /// The node refused a client's credentials with this error.
    #[error("the user's credentials were refused")]
    UserCredentials(Reply),
    #[error("it is a standalone server, not a cluster node (cluster-enabled is off)")]
    NotACluster,
    #[error("it is a cluster node; expected a standalone server")]
    NotStandalone,
    #[error("the proxies may have switched to another copy of the keys")]
    Outdated,
    #[error("it runs {0}; slotmux needs Redis 7.0, Valkey 7.2 or later")]
    TooOld(String),
    #[error(
        "that port speaks plain text, not TLS. If a node announced it, set tls-cluster to yes on \
         the nodes, or map it to the TLS port with cluster.address_map"
    )]
    PlainPort,
    #[error("that port speaks TLS, not plain text; use a rediss:// seed or set cluster.tls")]
    TlsPort,
    #[error("another node, {0}, answers at its address")]
    Impostor(String),
    #[error("it answered {command} with: {error}")]
    Refused { command: &'static str, error: String },
}

impl DialError {
    /// Its own text names the cluster's settings, which do not apply to a standalone server.
    pub fn for_server(&self) -> String {
        match self {
            Self::OwnCredentials(code) => format!(
                "it wants other credentials; give them in its URL, or set source_password_file ({code})"
            ),
            Self::PasswordFile(error) => format!("source_password_file cannot be read: {error}"),
            Self::TooOld(_) => "it lacks HELLO; expected Redis 6.0 or later".into(),
            Self::PlainPort => "that port speaks plain text, not TLS".into(),
            Self::TlsPort => "that port speaks TLS, not plain text; use a rediss:// URL".into(),
            other => other.to_string(),
        }
    }

    /// The node is at its `maxclients`.
    pub(super) fn is_full(&self) -> bool {
        matches!(self, Self::Refused { error, .. } if error.starts_with(FULL))
    }

    /// Whether connections that are already open to the node may go on working.
    pub fn spares_open_connections(&self) -> bool {
        self.is_full() || matches!(self, Self::OwnCredentials(_) | Self::PasswordFile(_))
    }

    pub(super) fn check(command: &'static str, reply: Reply) -> Result<Reply, Self> {
        reply.into_result().map_err(|error| Self::Refused { command, error: error.text() })
    }
}

/// `None` for a command that is denied or renamed away. Other errors, such as BUSY, will pass.
pub(super) fn unless_denied(
    command: &'static str,
    reply: Reply,
) -> Result<Option<Reply>, DialError> {
    if is_denial(&reply) { Ok(None) } else { DialError::check(command, reply).map(Some) }
}

/// The cluster's settings with their certificates loaded.
pub struct Dialer {
    pub settings: ClusterSettings,
    tls: Option<Arc<rustls::ClientConfig>>,
    /// They go with the settings that they were opened with.
    pub(super) kept: Kept,
}

impl Dialer {
    pub fn new(settings: ClusterSettings) -> Result<Self, ConfigError> {
        let section = if settings.is_standalone { "source_" } else { "cluster.tls." };
        let tls = settings.tls.as_ref().map(|tls| tls.load(section)).transpose()?;
        Ok(Self { settings, tls, kept: Kept::default() })
    }

    /// Connects to any server as the proxy's own user, and returns its reply to HELLO.
    pub async fn dial(
        &self,
        address: &Address,
        protocol: Protocol,
    ) -> Result<(Connection, Reply), DialError> {
        let mut connection = Connection::new(self.open_stream(address).await?);
        let password =
            OptionFuture::from(self.settings.password.as_ref().map(|it| it.fetch())).await;
        let password = password.transpose().map_err(DialError::PasswordFile)?;
        let username = self.settings.username.as_deref();
        let mut hello = vec![&b"HELLO"[..], protocol.pick(b"2", b"3")];
        if username.is_some() || password.is_some() {
            let password = password.as_deref().unwrap_or_default();
            hello.extend([b"AUTH", username.unwrap_or("default").as_bytes(), password]);
        }
        hello.extend([&b"SETNAME"[..], Identity::own().connection_name.as_bytes()]);
        let greeting = match connection.call(&hello).await {
            Err(_) if self.tls.is_none() && Box::pin(speaks_tls(address)).await => {
                return Err(DialError::TlsPort);
            }
            greeting => greeting?,
        };
        if greeting.is_error_of("WRONGPASS") || greeting.is_error_of("NOAUTH") {
            let code = greeting.text().split(' ').next().unwrap_or_default().to_owned();
            return Err(DialError::OwnCredentials(code));
        }
        // Such an error repeats the arguments, and with them the password.
        if greeting.is_error_of("ERR unknown command") {
            return Err(DialError::TooOld("a server without HELLO".into()));
        }
        connection.id = greeting.field("id").and_then(|id| id.as_integer());
        Ok((connection, DialError::check("HELLO", greeting)?))
    }

    /// Like [`Self::dial`], for a server that must be a cluster node of a supported version.
    pub async fn dial_node(
        &self,
        address: &Address,
        protocol: Protocol,
    ) -> Result<(Connection, Reply), DialError> {
        let (connection, greeting) = self.dial(address, protocol).await?;
        let field = |name| greeting.field(name).map(|value| value.text()).unwrap_or_default();
        if self.settings.is_standalone {
            let is_node = field("mode") == "cluster";
            return if is_node {
                Err(DialError::NotStandalone)
            } else {
                Ok((connection, greeting))
            };
        }
        let version = field("version");
        if version.split('.').next().and_then(|major| major.parse().ok()) < Some(7u32) {
            return Err(DialError::TooOld(format!("version {version}")));
        }
        if field("mode") != "cluster" {
            return Err(DialError::NotACluster);
        }
        Ok((connection, greeting))
    }

    /// Like [`Self::dial_node`], for a node that must also prove its id.
    pub async fn dial_member(
        &self,
        node: &NodeInfo,
        protocol: Protocol,
    ) -> Result<(Connection, Reply), DialError> {
        self.check_side(&node.id)?;
        let (mut connection, greeting) = self.dial_node(&node.address, protocol).await?;
        if !self.settings.is_standalone {
            let id = connection.call(&["CLUSTER", "MYID"]).await?;
            connection.prove_id(id, &node.id).await?;
        }
        Ok((connection, greeting))
    }

    /// After a switch, a node of the other side must not be given this side's password.
    pub(super) fn check_side(&self, id: &str) -> Result<(), DialError> {
        let is_own = id.starts_with(super::standalone::ID_START) == self.settings.is_standalone;
        is_own.then_some(()).ok_or(DialError::Outdated)
    }

    /// Gives `ask` a new connection to each node, with its greeting. The answers are in order.
    pub async fn visit<'a, T>(
        &self,
        nodes: impl IntoIterator<Item = &'a NodeInfo>,
        deadline: Duration,
        ask: impl AsyncFn(Connection, Reply) -> Result<T, DialError>,
    ) -> Vec<Result<T, DialError>> {
        const NODES_AT_ONCE: usize = 32;
        let visit = async |node| {
            let (connection, greeting) = self.dial_member(node, Protocol::Resp2).await?;
            ask(connection, greeting).await
        };
        let visits = stream::iter(nodes).map(async |node| timeout(deadline, visit(node)).await?);
        visits.buffered(NODES_AT_ONCE).collect().await
    }

    async fn open_stream(&self, address: &Address) -> Result<Stream, DialError> {
        let socket = open_socket(address).await?;
        let (Some(config), Some(tls)) = (&self.tls, &self.settings.tls) else {
            return Ok(Stream::Tcp(socket));
        };
        let name = tls.server_name.as_ref().unwrap_or(&address.host).clone();
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        // A plain port takes the handshake for a command, and mostly waits for the end of its line.
        let is_plain = async {
            sleep(SUSPICIOUS_HANDSHAKE).await;
            speaks_plain_text(address).await
        };
        let stream = tokio::select! {
            stream = Box::pin(TlsConnector::from(config.clone()).connect(name, socket)) => stream,
            true = Box::pin(is_plain) => return Err(DialError::PlainPort),
        };
        match stream {
            Err(error) if matches!(tls_error(&error), Some(rustls::Error::InvalidMessage(_))) => {
                let is_plain = Box::pin(speaks_plain_text(address)).await;
                Err(if is_plain { DialError::PlainPort } else { error.into() })
            }
            stream => Ok(Stream::other(stream?)),
        }
    }
}

async fn open_socket(address: &Address) -> io::Result<TcpStream> {
    let mut candidates: Vec<_> =
        lookup_host((address.host.as_str(), address.port)).await?.collect();
    // A seed's name may stand for many nodes, and the first may be the one that hangs.
    fastrand::shuffle(&mut candidates);
    let socket = TcpStream::connect(&candidates[..]).await?;
    // Otherwise the kernel goes on delivering the requests of a connection that was given up.
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    keep_alive((&socket).into())?;
    Ok(socket)
}

/// Only explains a failure. No password is sent.
async fn speaks_plain_text(address: &Address) -> bool {
    let Ok(socket) = open_socket(address).await else { return false };
    Connection::new(Stream::Tcp(socket)).call(&["PING"]).await.is_ok()
}

/// Only explains a failure. A TLS port answers an empty ClientHello with an alert.
async fn speaks_tls(address: &Address) -> bool {
    const EMPTY_HELLO: [u8; 9] = [22, 3, 1, 0, 4, 1, 0, 0, 0];
    const ALERT: u8 = 21;
    let first_byte = async {
        let mut socket = open_socket(address).await?;
        socket.write_all(&EMPTY_HELLO).await?;
        socket.read_u8().await
    };
    matches!(timeout(SUSPICIOUS_HANDSHAKE, first_byte).await, Ok(Ok(ALERT)))
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

impl Connection {
    /// Checks the node's answer to CLUSTER MYID. Where that is denied, CLUSTER NODES tells too.
    pub(super) async fn prove_id(&mut self, answer: Reply, id: &str) -> Result<(), DialError> {
        let found = match unless_denied("CLUSTER MYID", answer)? {
            Some(found) => found.text(),
            None => {
                own_id(&DialError::check("CLUSTER NODES", self.call(&["CLUSTER", "NODES"]).await?)?)
            }
        };
        if found == id { Ok(()) } else { Err(DialError::Impostor(found)) }
    }

    /// Goes on as another user.
    pub async fn become_user(&mut self, user: &Credentials) -> Result<(), DialError> {
        let reply = self.call(&[&b"AUTH"[..], &user.username, &user.password]).await?;
        reply.into_result().map(drop).map_err(DialError::UserCredentials)
    }
}
