//! Addresses to connect to and to listen on.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

/// Where a node is. `host` is a name or an IP address, without brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected host:port")]
pub struct AddressError;

impl FromStr for Address {
    type Err = AddressError;

    /// The brackets around an IPv6 address are optional, as servers announce it without.
    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = text.rsplit_once(':').ok_or(AddressError)?;
        let port = port.parse().ok().filter(|&port| port != 0).ok_or(AddressError)?;
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = match bracketed.unwrap_or(host).parse::<Ipv6Addr>() {
            Ok(ip) => ip.to_string(),
            Err(_) if is_host_name(host) => host.to_owned(),
            Err(_) => return Err(AddressError),
        };
        Ok(Self { host, port })
    }
}

fn is_host_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    !text.is_empty() && text.bytes().all(allowed)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl ListenAddress {
    pub(super) fn parse(text: &str) -> Option<Self> {
        match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            Some("") => None,
            Some(path) => Some(Self::Unix(path.into())),
            None => parse_local(text).map(Self::Tcp),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Parses `ip:port`, `localhost:port` or a port alone, which stays private to this host.
pub(super) fn parse_local(text: &str) -> Option<SocketAddr> {
    match text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_addresses_parse_and_print() {
        for (text, host, printed) in [
            ("redis_1.example:7000", "redis_1.example", "redis_1.example:7000"),
            ("10.0.0.1:7000", "10.0.0.1", "10.0.0.1:7000"),
            ("[0::1]:7000", "::1", "[::1]:7000"),
            ("::1:7000", "::1", "[::1]:7000"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.host.as_str(), address.port), (host, 7000));
            assert_eq!(address.to_string(), printed);
        }
        for text in ["", "host", ":1", "host:", "host:0", "host:65536", "a b:1", "[a]:1", "::1"] {
            assert_eq!(text.parse::<Address>(), Err(AddressError), "{text}");
        }
    }

    #[test]
    fn listen_addresses_parse_and_print() {
        for (text, printed) in [
            ("6380", Some("127.0.0.1:6380")),
            ("localhost:0", Some("127.0.0.1:0")),
            ("[::]:6379", Some("[::]:6379")),
            ("unix:/run/a.sock", Some("unix:/run/a.sock")),
            ("unix:///run/a.sock", Some("unix:/run/a.sock")),
            ("unix:", None),
            ("example.com:6379", None),
            ("70000", None),
        ] {
            let address = ListenAddress::parse(text).map(|address| address.to_string());
            assert_eq!(address.as_deref(), printed, "{text}");
        }
    }
}
