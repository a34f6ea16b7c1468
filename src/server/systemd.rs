//! Tells systemd that the proxy listens, so that the services ordered after it can start.
//!
//! The `sd-notify` crate cannot reach a socket in the abstract namespace, and `libsystemd` builds
//! only on Linux.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{env, io};

use socket2::{Domain, SockAddr, Socket, Type};

/// Does nothing outside a unit with `Type=notify`.
pub fn announce_start() {
    if let Some(Err(error)) = env::var_os("NOTIFY_SOCKET").map(send_ready) {
        tracing::warn!("cannot tell systemd that the proxy has started: {error}");
    }
}

fn send_ready(name: OsString) -> io::Result<usize> {
    let mut name = name.into_vec();
    // That is how the variable spells a name in the abstract namespace.
    if let Some(first @ b'@') = name.first_mut() {
        *first = 0;
    }
    let address = SockAddr::unix(OsStr::from_bytes(&name))?;
    Socket::new(Domain::UNIX, Type::DGRAM, None)?.send_to(b"READY=1", &address)
}
