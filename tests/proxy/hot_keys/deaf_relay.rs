//! Relays that drop or hold back the nodes' pushes, so that invalidations are missing or late.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use slotmux::resp::split_frame;

use crate::support::*;

pub struct DeafRelays {
    /// Each node's address and its relay's.
    routes: Vec<(SocketAddr, Port)>,
    stopped: Arc<AtomicBool>,
}

impl DeafRelays {
    pub fn before(cluster: &Cluster) -> Self {
        Self::start(cluster, false)
    }

    /// Each push waits for the next reply on its connection, which is as late as it can be.
    pub fn passing_pushes_late(cluster: &Cluster) -> Self {
        Self::start(cluster, true)
    }

    fn start(cluster: &Cluster, keeps_pushes: bool) -> Self {
        let stopped = Arc::new(AtomicBool::new(false));
        let routes = cluster.running_nodes().into_iter().map(|node| {
            let (node, port, stopped) =
                (cluster.address(node), Port::reserve().unwrap(), stopped.clone());
            let listener = TcpListener::bind(port.address()).unwrap();
            thread::spawn(move || {
                for proxy in listener.incoming().flatten().take_while(|_| !stopped.load(SeqCst)) {
                    thread::spawn(move || relay(&proxy, &TcpStream::connect(node)?, keeps_pushes));
                }
            });
            (node, port)
        });
        Self { routes: routes.collect(), stopped }
    }

    /// The YAML that makes a proxy reach the nodes through the relays.
    pub fn settings(&self) -> String {
        let routes =
            self.routes.iter().map(|(node, port)| format!("'{node}': '{}'", port.address()));
        format!("cluster: {{address_map: {{{}}}}}\n", routes.collect::<Vec<_>>().join(", "))
    }
}

impl Drop for DeafRelays {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        // Wakes the accepting threads, so that they see `stopped`.
        self.routes.iter().for_each(|(_, port)| drop(TcpStream::connect(port.address())));
    }
}

fn relay(proxy: &TcpStream, node: &TcpStream, keeps_pushes: bool) -> io::Result<()> {
    proxy.set_nodelay(true)?;
    node.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &*proxy, &mut &*node), node.shutdown(Shutdown::Both)));
        pass_replies(node, proxy, keeps_pushes).and(proxy.shutdown(Shutdown::Both))
    })
}

fn pass_replies(mut node: &TcpStream, mut proxy: &TcpStream, keeps_pushes: bool) -> io::Result<()> {
    let (mut chunk, mut unread, mut pushes) = (vec![0; 64 * 1024], Vec::new(), Vec::new());
    while let length @ 1.. = node.read(&mut chunk)? {
        unread.extend_from_slice(&chunk[..length]);
        let (mut rest, mut replies) = (&unread[..], Vec::new());
        while let Some((frame, after)) = split_frame(rest) {
            if !frame.starts_with(b">") {
                replies.append(&mut pushes);
                replies.extend_from_slice(frame);
            } else if keeps_pushes {
                pushes.extend_from_slice(frame);
            }
            rest = after;
        }
        proxy.write_all(&replies)?;
        unread = rest.to_vec();
    }
    Ok(())
}
