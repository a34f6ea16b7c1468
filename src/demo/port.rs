//! Loopback ports that stay ours while the process behind them starts, dies and restarts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

pub(super) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Below the ephemeral ranges of Linux and macOS, so that no outgoing connection takes a port
/// between our choosing it and a child binding it.
const CANDIDATES: Range<u16> = 17000..32000;
const ATTEMPTS: usize = 1000;

/// A free TCP port that no other launcher, in this process or another, picks until it is dropped.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    /// The UDP port of the same number is the lock: the kernel releases it however we die.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> io::Result<Self> {
        let claim = || Self::claim(fastrand::u16(CANDIDATES));
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut attempts = std::iter::repeat_with(claim).take(ATTEMPTS);
        attempts.find(|it| !it.as_ref().is_err_and(is_taken)).unwrap_or_else(claim)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }

    fn claim(number: u16) -> io::Result<Self> {
        let address = SocketAddr::new(LOOPBACK, number);
        let lock = UdpSocket::bind(address)?;
        // The probe never listens: a concurrent fork may keep it open for a moment, and a
        // listening copy would make the real bind fail.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        probe.set_reuse_address(true)?;
        probe.bind(&address.into())?;
        Ok(Self { address, _lock: lock })
    }
}
