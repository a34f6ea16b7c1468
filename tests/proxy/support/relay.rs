//! A TCP relay that plays a bad network.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use super::Port;

pub struct Relay {
    port: Port,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Default)]
struct State {
    stall: Option<Box<Rule>>,
    /// The pause before each read of requests is passed on.
    delay: Duration,
    stopped: bool,
    /// Replaces the original target.
    detour: Option<SocketAddr>,
    /// The request after which a connection breaks.
    fatal_request: Option<Vec<u8>>,
    links: Vec<Arc<Link>>,
}

type Rule = dyn Fn(&Traffic) -> bool + Send;

/// One read, in either direction.
pub struct Traffic<'a> {
    pub bytes: &'a [u8],
    /// The first read of its connection.
    pub opening: &'a [u8],
}

impl Traffic<'_> {
    pub fn contains(&self, text: impl AsRef<[u8]>) -> bool {
        memchr::memmem::find(self.bytes, text.as_ref()).is_some()
    }
}

struct Link {
    opening: OnceLock<Vec<u8>>,
    client: TcpStream,
    server: TcpStream,
    /// The next bytes from the server close the link instead of being passed on.
    doomed: AtomicBool,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let port = Port::reserve().unwrap();
        let listener = TcpListener::bind(port.address()).unwrap();
        let shared = Arc::<Shared>::default();
        let relay = Self { port, shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared.state().stopped {
                    break;
                }
                let target = shared.state().detour.unwrap_or(target);
                if let Ok(server) = TcpStream::connect(target) {
                    shared.open_link(client, server);
                }
            }
        });
        relay
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Delivers the next request that contains `text`, and closes its connection when the server
    /// answers. The text must arrive in one read, as a short request does.
    pub fn drop_reply_to(&self, text: &str) {
        self.shared.state().fatal_request = Some(text.into());
    }

    /// Holds back all bytes in both directions. Connections are still accepted.
    pub fn stall(&self) {
        self.stall_if(|_| true);
    }

    /// Holds back the reads that `rule` picks, and whatever follows them in the same direction.
    pub fn stall_if(&self, rule: impl Fn(&Traffic) -> bool + Send + 'static) {
        self.shared.state().stall = Some(Box::new(rule));
    }

    /// Lets each connection pass at most 64 KiB of requests per `delay`.
    pub fn slow_down(&self, delay: Duration) {
        self.shared.state().delay = delay;
    }

    pub fn resume(&self) {
        self.shared.state().stall = None;
        self.shared.resumed.notify_all();
    }

    /// Lets another server take over the relay's address.
    pub fn switch_to(&self, target: SocketAddr) {
        self.shared.state().detour = Some(target);
        self.cut_connections();
    }

    /// Closes the current connections. New ones work.
    pub fn cut_connections(&self) {
        self.shared.state().links.drain(..).for_each(|link| link.close());
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.state().stopped = true;
        self.cut_connections();
        self.resume();
        // Wakes the accepting thread, so that it sees `stopped`.
        let _ = TcpStream::connect(self.address());
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn open_link(self: &Arc<Self>, client: TcpStream, server: TcpStream) {
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let (opening, doomed) = (OnceLock::new(), AtomicBool::new(false));
        let link = Arc::new(Link { opening, client, server, doomed });
        self.state().links.push(link.clone());
        for carries_requests in [true, false] {
            let (shared, link) = (self.clone(), link.clone());
            thread::spawn(move || {
                shared.pump(&link, carries_requests);
                link.close();
                shared.state().links.retain(|other| !Arc::ptr_eq(other, &link));
            });
        }
    }

    fn pump(&self, link: &Link, carries_requests: bool) {
        let (mut from, mut to) = if carries_requests {
            (&link.client, &link.server)
        } else {
            (&link.server, &link.client)
        };
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..length];
            let traffic = Traffic { bytes, opening: link.opening.get_or_init(|| bytes.to_vec()) };
            let is_stalled =
                |state: &mut State| state.stall.as_ref().is_some_and(|it| it(&traffic));
            let mut state = self.resumed.wait_while(self.state(), is_stalled).unwrap();
            if carries_requests {
                if state.fatal_request.take_if(|text| traffic.contains(text)).is_some() {
                    link.doomed.store(true, Ordering::SeqCst);
                }
            } else if link.doomed.load(Ordering::SeqCst) {
                return;
            }
            let delay = if carries_requests { state.delay } else { Duration::ZERO };
            drop(state);
            thread::sleep(delay);
            if to.write_all(bytes).is_err() {
                return;
            }
        }
    }
}

impl Link {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
