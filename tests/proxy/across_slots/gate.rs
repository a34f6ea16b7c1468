//! A proxy behind relays that can stop its moves at any step, and damage what it sends.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use memchr::memmem;

use crate::support::*;

/// The requests of a move that name one of the proxy's own keys, in order.
pub const STEPS: usize = 8;
pub const TAKE: usize = 3;
pub const DELIVER: usize = 4;

pub struct Gated {
    pub proxy: Proxy,
    gate: Arc<Gate>,
    ports: Vec<Port>,
}

#[derive(Default)]
struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    steps_seen: usize,
    /// Those that their node has answered.
    steps_done: usize,
    first_held_step: Option<usize>,
    unanswered_step: Option<usize>,
    is_dropped: bool,
}

impl Gated {
    /// Its own rescuer sees nothing, and a value that contains `fragile` fails to be restored.
    pub fn start(cluster: &Cluster) -> Self {
        Self::launch(cluster, Proxy::launcher(cluster), "")
    }

    /// With more `settings` for its `cluster` section.
    pub fn launch(cluster: &Cluster, launcher: Launcher, settings: &str) -> Self {
        let (gate, mut ports, mut map) = (Arc::<Gate>::default(), Vec::new(), Vec::new());
        for node in cluster.running_nodes() {
            let (port, target, gate) =
                (Port::reserve().unwrap(), cluster.address(node), gate.clone());
            let listener = TcpListener::bind(port.address()).unwrap();
            map.push(format!("'{target}': '{}'", port.address()));
            ports.push(port);
            thread::spawn(move || {
                let is_wanted = |_: &TcpStream| !gate.state.lock().unwrap().is_dropped;
                for client in listener.incoming().flatten().take_while(is_wanted) {
                    let gate = gate.clone();
                    thread::spawn(move || gate.relay(client, target));
                }
            });
        }
        let map = map.join(", ");
        let yaml = format!("cluster: {{timeout: 2m, address_map: {{{map}}}, {settings}}}");
        Self { proxy: launcher.config(yaml).start(), gate, ports }
    }

    /// Starts a move, and returns once exactly `steps` of its steps have run.
    pub fn run_up_to(&self, steps: usize, command: &str) -> Client {
        self.gate.edit(|state| state.first_held_step = Some(state.steps_seen + steps));
        let mut client = self.proxy.client();
        client.send(command);
        self.advance(0);
        client
    }

    /// Lets so many more steps of the held move run.
    pub fn advance(&self, steps: usize) {
        let next = self
            .gate
            .edit(|state| *state.first_held_step.insert(state.first_held_step.unwrap() + steps));
        self.wait_until(|state| state.steps_seen > next && state.steps_done == next);
    }

    /// Lets the held steps run, even if their proxy is dead, and all that follow.
    pub fn open(&self) {
        self.gate.edit(|state| state.first_held_step = None);
        self.wait_until(|state| state.steps_done == state.steps_seen);
    }

    /// The next move's connection breaks after this step has run.
    pub fn lose_reply_to(&self, step: usize) {
        self.gate.edit(|state| state.unanswered_step = Some(state.steps_seen + step));
    }

    pub fn steps_seen(&self) -> usize {
        self.gate.edit(|state| state.steps_seen)
    }

    fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        eventually("the gate is in the wanted state", || self.gate.edit(|state| condition(state)));
    }
}

impl Drop for Gated {
    fn drop(&mut self) {
        self.gate.edit(|state| state.is_dropped = true);
        // Wakes the accepting threads.
        self.ports.iter().for_each(|port| drop(TcpStream::connect(port.address())));
    }
}

impl Gate {
    fn edit<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn relay(&self, mut client: TcpStream, target: SocketAddr) -> io::Result<()> {
        let mut server = TcpStream::connect(target)?;
        client.set_nodelay(true)?;
        let (mut requests, mut replies) = (Frames::new(&client)?, Frames::new(&server)?);
        loop {
            let mut request = requests.next()?;
            let has = |text: &str| memmem::find(&request, text.as_bytes()).is_some();
            let (is_look, is_restore) = (has("HKEYS"), has("RESTORE"));
            let is_step = !is_look && (has("__slotmux:across:") || has("__slotmux:moves:"));
            if is_look {
                replace(&mut request, "moves", "nones");
            } else if is_restore {
                replace(&mut request, "fragile", "FRAGILE");
            }
            let is_answered = !is_step || self.admit()?;
            let reply = server.write_all(&request).and_then(|()| replies.next());
            self.edit(|state| state.steps_done += usize::from(is_step));
            if !is_answered {
                return Ok(());
            }
            // What a dead proxy had sent behind this request still arrives.
            let _ = client.write_all(&reply?);
        }
    }

    /// Waits for a step's turn, and returns whether its reply gets through.
    fn admit(&self) -> io::Result<bool> {
        let mut state = self.state.lock().unwrap();
        let step = state.steps_seen;
        state.steps_seen += 1;
        let is_held = |state: &mut State| {
            !state.is_dropped && state.first_held_step.is_some_and(|it| it <= step)
        };
        state = self.changed.wait_while(state, is_held).unwrap();
        if state.is_dropped {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(state.unanswered_step != Some(step))
    }
}

fn replace(bytes: &mut [u8], old: &str, new: &str) {
    if let Some(start) = memmem::find(bytes, old.as_bytes()) {
        bytes[start..start + new.len()].copy_from_slice(new.as_bytes());
    }
}

/// Cuts a stream into the bytes of its frames.
struct Frames {
    input: BufReader<TcpStream>,
    frame: Vec<u8>,
}

impl Frames {
    fn new(stream: &TcpStream) -> io::Result<Self> {
        Ok(Self { input: BufReader::new(stream.try_clone()?), frame: Vec::new() })
    }

    fn next(&mut self) -> io::Result<Vec<u8>> {
        // A buffer of one byte never reads past the frame.
        Value::read(&mut BufReader::with_capacity(1, &mut *self))?;
        Ok(std::mem::take(&mut self.frame))
    }
}

impl Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.frame.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}
