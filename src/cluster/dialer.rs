//! Opens connections to nodes: TCP, TLS, authentication, and proof of who answered.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;

use super::{Connection, NodeInfo};
use crate::config::{Address, ClusterSettings, ConfigError};
use crate::net::{Stream, keep_alive};
use crate::resp::{Protocol, Reply};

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
}

impl Profile {
    /// The proxy's own user, without tracking.
    pub fn own(protocol: Protocol) -> Self {
        Self { protocol, ..Self::default() }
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
    #[error("it runs {0}; slotmux needs Redis 7.0, Valkey 7.2 or later")]
    TooOld(String),
    #[error("another node, {0}, answers at its address")]
    Impostor(String),
    #[error("it answered {command} with: {error}")]
    Refused { command: &'static str, error: String },
}

impl DialError {
    pub(super) fn check(command: &'static str, reply: Reply) -> Result<Reply, Self> {
        reply.into_result().map_err(|error| Self::Refused { command, error: error.text() })
    }
}

/// The cluster's settings with their certificates loaded.
pub struct Dialer {
    pub settings: ClusterSettings,
    tls: Option<Arc<rustls::ClientConfig>>,
}

impl Dialer {
    pub fn new(settings: ClusterSettings) -> Result<Self, ConfigError> {
        let tls = settings.tls.as_ref().map(|tls| tls.load()).transpose()?;
        Ok(Self { settings, tls })
    }

    /// Connects to any server as the proxy's own user, and returns its reply to HELLO.
    pub async fn dial(
        &self,
        address: &Address,
        protocol: Protocol,
    ) -> Result<(Connection, Reply), DialError> {
        let mut connection = Connection::new(self.open_stream(address).await?);
        let password = self.settings.password.as_ref().map(|secret| secret.read());
        let password = password.transpose().map_err(DialError::PasswordFile)?;
        let username = self.settings.username.as_deref();
        let mut hello = vec![&b"HELLO"[..], protocol.pick(b"2", b"3")];
        if username.is_some() || password.is_some() {
            let password = password.as_deref().unwrap_or_default();
            hello.extend([b"AUTH", username.unwrap_or("default").as_bytes(), password]);
        }
        hello.extend([&b"SETNAME"[..], b"slotmux"]);
        let greeting = connection.call(&hello).await?;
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
        let (mut connection, greeting) = self.dial_node(&node.address, protocol).await?;
        let id =
            DialError::check("CLUSTER MYID", connection.call(&["CLUSTER", "MYID"]).await?)?.text();
        if id == node.id { Ok((connection, greeting)) } else { Err(DialError::Impostor(id)) }
    }

    async fn open_stream(&self, address: &Address) -> io::Result<Stream> {
        let mut candidates: Vec<_> =
            lookup_host((address.host.as_str(), address.port)).await?.collect();
        // A seed's name may stand for many nodes, and the first may be the one that hangs.
        fastrand::shuffle(&mut candidates);
        let socket = TcpStream::connect(&candidates[..]).await?;
        // Otherwise the kernel goes on delivering the requests of a connection that was given up.
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        keep_alive((&socket).into())?;
        let (Some(config), Some(tls)) = (&self.tls, &self.settings.tls) else {
            return Ok(Stream::Tcp(socket));
        };
        let name = tls.server_name.as_ref().unwrap_or(&address.host).clone();
        let name = ServerName::try_from(name).map_err(io::Error::other)?;
        Ok(Stream::other(TlsConnector::from(config.clone()).connect(name, socket).await?))
    }
}

impl Connection {
    /// Goes on as another user.
    pub async fn become_user(&mut self, user: &Credentials) -> Result<(), DialError> {
        let reply = self.call(&[&b"AUTH"[..], &user.username, &user.password]).await?;
        reply.into_result().map(drop).map_err(DialError::UserCredentials)
    }
}

/// A field of the text that INFO or CLUSTER INFO returns.
pub fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
