//! Puts servers a network hop away, with a relay that delays what is sent to them.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::LocalCluster;

use crate::Result;

const PATIENCE: Duration = Duration::from_secs(30);

/// Has each node announce a relay as its address.
pub fn move_away(cluster: &LocalCluster, round_trip: Duration) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    for (index, node) in cluster.nodes().iter().enumerate() {
        let port = relay(node.address(), round_trip)?.port();
        node.query(&["CONFIG", "SET", "cluster-announce-port", &port.to_string()])?;
        cluster.announce(index)?;
        for observer in cluster.nodes() {
            while !observer.query(&["CLUSTER", "NODES"])?.contains(&format!(":{port}@")) {
                if Instant::now() > deadline {
                    return Err("the nodes did not learn their new addresses".into());
                }
                thread::sleep(Duration::from_millis(20));
            }
        }
    }
    Ok(())
}

/// Returns the relay's address. It serves until the process ends, and limits no rate.
pub fn relay(server: SocketAddr, round_trip: Duration) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || carry(&client, &TcpStream::connect(server)?, round_trip));
        }
    });
    Ok(address)
}

fn carry(mut client: &TcpStream, mut server: &TcpStream, delay: Duration) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (sender, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(move || {
            read_all(server, |bytes| client.write_all(bytes).is_ok());
            client.shutdown(Shutdown::Both)
        });
        scope.spawn(move || {
            for (due, bytes) in on_the_way {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                server.write_all(&bytes)?;
            }
            server.shutdown(Shutdown::Both)
        });
        read_all(client, move |bytes| sender.send((Instant::now() + delay, bytes.into())).is_ok());
    });
    Ok(())
}

fn read_all(mut from: &TcpStream, mut pass_on: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 256 << 10];
    while from.read(&mut buffer).is_ok_and(|length| length > 0 && pass_on(&buffer[..length])) {}
}
