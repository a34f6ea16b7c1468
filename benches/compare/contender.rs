//! The proxies under test, and how each is configured and started.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use slotmux::demo::{Port, Process};
use socket2::{SockAddr, Socket, Type};
use tempfile::TempDir;

use crate::Result;
use crate::testbed::Testbed;

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Contender {
    pub name: String,
    kind: Kind,
    program: String,
    pub args: Vec<String>,
    /// For slotmux. More than one gets both cores.
    pub workers: usize,
    pub serves_tls: bool,
    /// It listens on a Unix socket instead of its port.
    serves_unix: bool,
    /// A program and its arguments, under which the proxy runs.
    wrapper: Vec<String>,
}

#[derive(Clone, Copy)]
enum Kind {
    Slotmux,
    Twemproxy,
    Predixy,
    Template,
}

impl Contender {
    pub fn this_build() -> Self {
        Self::plain("slotmux", Kind::Slotmux, env!("CARGO_BIN_EXE_slotmux"))
    }

    pub fn installed_twemproxy() -> Option<Self> {
        // Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
        let path = env::var_os("PATH").unwrap_or_default();
        let directories = env::split_paths(&path).chain(["/usr/sbin".into()]);
        let program = directories.map(|dir| dir.join("nutcracker")).find(|file| file.is_file())?;
        Some(Self::plain("twemproxy", Kind::Twemproxy, program.to_str()?))
    }

    /// Parses `NAME=COMMAND`.
    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let (name, command) = text.split_once('=').ok_or("expected NAME=COMMAND")?;
        let kind = match name {
            _ if command.contains("{port}") => Kind::Template,
            _ if name.starts_with("slotmux") => Kind::Slotmux,
            _ if name.starts_with("twemproxy") => Kind::Twemproxy,
            _ if name.starts_with("predixy") => Kind::Predixy,
            _ => return Err("the command of an unknown proxy must contain {port}"),
        };
        let mut words = command.split_whitespace();
        let program = words.next().ok_or("the command is empty")?;
        Ok(Self { args: words.map(String::from).collect(), ..Self::plain(name, kind, program) })
    }

    pub fn is_slotmux(&self) -> bool {
        matches!(self.kind, Kind::Slotmux)
    }

    pub fn is_predixy(&self) -> bool {
        matches!(self.kind, Kind::Predixy)
    }

    /// The same proxy on a Unix socket, if it is known how to ask for that.
    pub fn on_unix_socket(&self) -> Option<Self> {
        (!matches!(self.kind, Kind::Template)).then(|| Self { serves_unix: true, ..self.clone() })
    }

    /// The same proxy, which writes its count of instructions to `profile` when it stops.
    pub fn under_callgrind(&self, profile: &Path) -> Self {
        let output = format!("--callgrind-out-file={}", profile.display());
        // Under valgrind every request would count as slow, and be logged.
        let threshold = "SLOTMUX_CLIENTS_SLOWLOG_THRESHOLD=1h";
        let wrapper = ["env", threshold, "valgrind", "--tool=callgrind", &output];
        Self { wrapper: wrapper.map(String::from).to_vec(), ..self.clone() }
    }

    /// Returns once the proxy has served a write.
    pub fn start(&self, testbed: &Testbed) -> Result<Running> {
        let directory = TempDir::with_prefix("slotmux-bench-")?;
        let (listen, admin) = (Port::reserve()?, Port::reserve()?);
        let (address, seed) = (listen.address(), testbed.cluster.addresses()[0]);
        let (config, log) = (directory.path().join("config"), directory.path().join("log"));

        let path = self.serves_unix.then(|| directory.path().join("socket"));
        let place = path.as_ref().map_or(address.to_string(), |it| it.display().to_string());

        let mut command = testbed.cores.for_proxy(self.workers);
        command.args(&self.wrapper).arg(&self.program);
        match self.kind {
            Kind::Slotmux => {
                let scheme = if self.serves_unix { "unix:" } else { "" };
                command.args([
                    "--listen",
                    &format!("{scheme}{place}"),
                    "--seed",
                    &seed.to_string(),
                ]);
                command.args(["--admin", &admin.address().to_string()]);
                command.args(["--workers", &self.workers.to_string()]);
            }
            Kind::Twemproxy => {
                fs::write(&config, twemproxy_config(&place, testbed))?;
                command.arg("--conf-file").arg(&config).arg("--stats-addr=127.0.0.1");
                command.arg(format!("--stats-port={}", admin.number()));
            }
            Kind::Predixy => {
                fs::write(&config, predixy_config(&place, testbed))?;
                command.arg(&config);
            }
            Kind::Template => {}
        }
        command.args(self.args.iter().map(|arg| {
            arg.replace("{port}", &address.port().to_string()).replace("{seed}", &seed.to_string())
        }));
        let log_file = File::create(&log)?;
        command.stdout(log_file.try_clone()?).stderr(log_file);

        let running = Running {
            name: self.name.clone(),
            process: Process::spawn(command)?,
            listen,
            path,
            _admin: admin,
            _directory: directory,
        };
        match running.wait_until_serving(self.serves_tls) {
            Ok(()) => Ok(running),
            Err(error) => {
                let log = fs::read_to_string(log)?;
                Err(format!("{} did not start: {error}\n{log}", self.name).into())
            }
        }
    }

    fn plain(name: &str, kind: Kind, program: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            program: program.to_owned(),
            args: Vec::new(),
            workers: 1,
            serves_tls: false,
            serves_unix: false,
            wrapper: Vec::new(),
        }
    }
}

pub struct Running {
    pub name: String,
    process: Process,
    listen: Port,
    /// Of its Unix socket.
    path: Option<PathBuf>,
    _admin: Port,
    _directory: TempDir,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn address(&self) -> SocketAddr {
        self.listen.address()
    }

    /// Asks the proxy to stop, and waits until it has.
    pub fn stop(self) -> Result<()> {
        self.process.signal(libc::SIGTERM)?;
        let deadline = Instant::now() + PATIENCE;
        while self.process.exit_status()?.is_none() {
            if Instant::now() > deadline {
                return Err(format!("{} did not stop", self.name).into());
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    pub fn connect(&self) -> Result<Socket> {
        match &self.path {
            Some(path) => connect(SockAddr::unix(path)?),
            None => connect(self.address().into()),
        }
    }

    /// Sets the keys on a new connection, which is returned.
    pub fn set_keys(&self, keys: &[String], value: &str) -> Result<Socket> {
        let stream = self.connect()?;
        let mut replies = BufReader::new(&stream).lines();
        let size = value.len();
        for batch in keys.chunks(200) {
            let set = |key: &String| {
                format!("*3\r\n$3\r\nSET\r\n${}\r\n{key}\r\n${size}\r\n{value}\r\n", key.len())
            };
            (&stream).write_all(batch.iter().map(set).collect::<String>().as_bytes())?;
            for _ in batch {
                let reply = replies.next().ok_or("the connection was closed")??;
                if reply != "+OK" {
                    return Err(format!("{} answered SET with {reply}", self.name).into());
                }
            }
        }
        Ok(stream)
    }

    fn wait_until_serving(&self, serves_tls: bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        // Enough keys to open a connection to each server.
        let keys: Vec<String> = (0..100).map(|n| format!("{n}:probe")).collect();
        // Without a TLS client at hand, a connection has to do; the load's warm-up does the rest.
        let probe = || match serves_tls {
            true => self.connect(),
            false => self.set_keys(&keys, "x"),
        };
        while let Err(error) = probe() {
            if let Some(status) = self.process.exit_status()? {
                return Err(status.to_string().into());
            }
            if Instant::now() > deadline {
                return Err(error);
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}

pub fn connect(address: SockAddr) -> Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect(&address)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn twemproxy_config(listen: &str, testbed: &Testbed) -> String {
    let mut config = format!(
        "bench:\n  listen: {listen}\n  redis: true\n  preconnect: true\n  \
         hash: murmur\n  distribution: modula\n  servers:\n"
    );
    for (index, server) in testbed.standalones.iter().enumerate() {
        config += &format!("    - {}:1 server{index}\n", server.address());
    }
    config
}

fn predixy_config(listen: &str, testbed: &Testbed) -> String {
    let seeds = testbed.cluster.addresses();
    let seeds: String = seeds.iter().map(|seed| format!("    + {seed}\n")).collect();
    format!(
        "Bind {listen}\nWorkerThreads 1\n\
         LogVerbSample 0\nLogDebugSample 0\nLogInfoSample 0\nLogNoticeSample 0\n\
         ClusterServerPool {{\n  MasterReadPriority 60\n  RefreshInterval 1\n  \
         Servers {{\n{seeds}  }}\n}}\n"
    )
}
