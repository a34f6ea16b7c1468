//! Listening sockets, and the connections that come from them.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::net::{self, SocketAddr};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};

use crate::client::Peer;
use crate::config::ListenAddress;
use crate::net::{Stream, keep_alive};

/// The kernel lowers this to its own limit, `net.core.somaxconn` on Linux.
const BACKLOG: i32 = 65535;

/// Bound on one thread, and then [registered](Self::register) with the runtime of another.
pub struct Listener<S = Socket> {
    // Dropped first: while the socket is open, no other file can get its inode.
    place: Place,
    socket: S,
}

enum Place {
    Tcp(SocketAddr),
    Unix(SocketFile),
}

impl Listener {
    /// `mode` is the permissions of a Unix socket.
    pub fn bind(address: &ListenAddress, mode: u32) -> io::Result<Self> {
        match address {
            ListenAddress::Tcp(address) => {
                let socket = bind_tcp(*address)?;
                // Connections inherit the options, which saves each of them four system calls.
                keep_alive(SockRef::from(&socket))?;
                Ok(Self { place: Place::Tcp(socket.local_addr()?), socket: socket.into() })
            }
            ListenAddress::Unix(path) => {
                remove_if_stale(path)?;
                let socket = unix_socket()?;
                socket.bind(&SockAddr::unix(path)?)?;
                let file = SocketFile::own(path)?;
                // Nobody can connect before `listen`, so the umask's mode is never in force.
                fs::set_permissions(path, Permissions::from_mode(mode))?;
                socket.listen(BACKLOG)?;
                Ok(Self { socket, place: Place::Unix(file) })
            }
        }
    }

    /// With the port that the kernel chose, if 0 was asked for.
    pub fn address(&self) -> ListenAddress {
        match &self.place {
            Place::Tcp(address) => ListenAddress::Tcp(*address),
            Place::Unix(file) => ListenAddress::Unix(file.path.to_path_buf()),
        }
    }

    pub fn register(self) -> io::Result<Listening> {
        // SAFETY: a `Socket` owns its descriptor, and this one is never replaced.
        let socket = unsafe { AsyncFd::register_with_interest(self.socket, Interest::READABLE) }?;
        Ok(Listener { socket, place: self.place })
    }
}

pub type Listening = Listener<AsyncFd<Socket>>;

impl Listening {
    pub async fn accept(&self) -> io::Result<Accepted> {
        self.socket.async_io(Interest::READABLE, |_| self.try_accept()).await
    }

    pub fn try_accept(&self) -> io::Result<Accepted> {
        let (socket, remote) = accept_nonblocking(self.socket.get_ref())?;
        let ip = |address: SockAddr| address.as_socket().ok_or(io::ErrorKind::ConnectionAborted);
        let peer = match &self.place {
            Place::Unix(file) => Peer::Unix(file.path.clone()),
            Place::Tcp(bound) if bound.ip().is_unspecified() => {
                Peer::Tcp { remote: ip(remote)?, local: ip(socket.local_addr()?)? }
            }
            Place::Tcp(bound) => Peer::Tcp { remote: ip(remote)?, local: *bound },
        };
        Ok(Accepted { socket, peer })
    }
}

/// A connection that belongs to no runtime yet.
pub struct Accepted {
    socket: Socket,
    pub peer: Peer,
}

impl Accepted {
    /// Writes what fits without waiting, as a new socket's buffer is empty.
    pub fn send_and_close(mut self, message: &[u8]) {
        let _ = self.socket.write(message);
    }

    pub fn register(self) -> io::Result<(Stream, Peer)> {
        let stream = match self.peer {
            Peer::Tcp { .. } => Stream::Tcp(TcpStream::from_std(self.socket.into())?),
            Peer::Unix(_) => Stream::other(UnixStream::from_std(self.socket.into())?),
        };
        Ok((stream, self.peer))
    }
}

pub fn bind_tcp(address: SocketAddr) -> io::Result<net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        // As in Redis. Otherwise `[::]` and `0.0.0.0` could not be listed together.
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

#[cfg(target_os = "linux")]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
}

#[cfg(not(target_os = "linux"))]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    let (socket, address) = listener.accept()?;
    socket.set_nonblocking(true)?;
    Ok((socket, address))
}

fn unix_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Removes the socket of a process that was killed, and nothing else.
fn remove_if_stale(path: &Path) -> io::Result<()> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket is in the way"));
    }
    match unix_socket()?.connect(&SockAddr::unix(path)?) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Err(io::Error::other("another process is listening there")),
    }
}

/// A socket's file, which is removed on drop unless another has taken its place.
struct SocketFile {
    path: Arc<Path>,
    inode: u64,
}

impl SocketFile {
    fn own(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), inode: fs::metadata(path)?.ino() })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            // A file that stays is removed as stale at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}
