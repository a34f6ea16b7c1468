//! One `redis-server` or `valkey-server` process with a port and a directory of its own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::control;
use super::port::Port;
use super::process::Process;

const BINARY_VARIABLE: &str = "SLOTMUX_TEST_SERVER";
const LOG_FILE: &str = "server.log";

/// The server that `SLOTMUX_TEST_SERVER` names, or else the first one found on `PATH`.
pub fn server_binary() -> io::Result<PathBuf> {
    let on_path = |name: &Path| {
        env::split_paths(&env::var_os("PATH")?)
            .map(|directory| directory.join(name))
            .find(|candidate| candidate.is_file())
    };
    let found = match env::var_os(BINARY_VARIABLE).filter(|value| !value.is_empty()) {
        Some(value) => Some(PathBuf::from(&value))
            .filter(|chosen| chosen.is_file())
            .or_else(|| on_path(value.as_ref()))
            .ok_or_else(|| format!("{BINARY_VARIABLE} names {value:?}, which is not a file")),
        None => on_path("redis-server".as_ref())
            .or_else(|| on_path("valkey-server".as_ref()))
            .ok_or_else(|| {
                format!(
                    "neither redis-server nor valkey-server is on PATH; \
                     install one, or give its path in {BINARY_VARIABLE}"
                )
            }),
    };
    path::absolute(found.map_err(|message| io::Error::new(io::ErrorKind::NotFound, message))?)
}

/// The `"cli"` or `"benchmark"` program beside the server, or else a name to look up on `PATH`.
pub fn companion_binary(tool: &str) -> io::Result<PathBuf> {
    let server = server_binary()?;
    let name = format!("{}-{tool}", brand(&server));
    let sibling = server.with_file_name(&name);
    Ok(if sibling.is_file() { sibling } else { name.into() })
}

/// How the names of a server's programs begin.
pub(super) fn brand(server: &Path) -> &'static str {
    if server.ends_with("valkey-server") { "valkey" } else { "redis" }
}

/// A running server. It keeps its address and its files through [`Server::restart`].
#[derive(Debug)]
pub struct Server {
    // Declared first, so that the process is dead before its directory and ports are released.
    process: Mutex<Process>,
    frozen: AtomicBool,
    pub(super) launch: Launch,
}

impl Server {
    /// Starts a standalone server with extra arguments, such as `["--requirepass", "secret"]`.
    pub fn start(args: &[&str]) -> io::Result<Self> {
        Self::start_program(server_binary()?, args)
    }

    /// The same with another program, such as an older version.
    pub fn start_program(binary: impl Into<PathBuf>, args: &[&str]) -> io::Result<Self> {
        let launch = Launch::new(args.iter().map(|&arg| arg.to_owned()).collect())?;
        let server = Launch { binary: binary.into(), ..launch }.spawn()?;
        server.wait_until_answering()?;
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.launch.port.address()
    }

    pub fn pid(&self) -> u32 {
        self.process.lock().pid()
    }

    pub fn directory(&self) -> &Path {
        self.launch.directory.path()
    }

    /// The `--requirepass` that the server was started with.
    pub fn password(&self) -> Option<&str> {
        let mut args = self.launch.args.iter().skip_while(|arg| *arg != "--requirepass");
        args.nth(1).map(String::as_str)
    }

    /// Runs one command. The reply's strings and numbers come back one per line.
    pub fn query(&self, command: &[&str]) -> io::Result<String> {
        control::query(self.address(), self.password(), command)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory().join(LOG_FILE)).unwrap_or_default()
    }

    /// Neither dead nor frozen.
    pub fn is_running(&self) -> bool {
        !self.frozen.load(Ordering::Relaxed)
            && matches!(self.process.lock().exit_status(), Ok(None))
    }

    /// Crashes the server with SIGKILL.
    pub fn kill(&self) {
        self.process.lock().kill();
    }

    /// Kills the server if it is running and starts it again. Data survives only after a `SAVE`.
    pub fn restart(&self) -> io::Result<()> {
        self.kill();
        self.frozen.store(false, Ordering::Relaxed);
        *self.process.lock() = Process::spawn(self.launch.command()?)?;
        self.wait_until_answering()
    }

    /// Stops the process: its sockets stay open, and nothing answers.
    pub fn freeze(&self) -> io::Result<()> {
        self.frozen.store(true, Ordering::Relaxed);
        self.process.lock().signal(libc::SIGSTOP)
    }

    pub fn thaw(&self) -> io::Result<()> {
        self.frozen.store(false, Ordering::Relaxed);
        self.process.lock().signal(libc::SIGCONT)
    }

    pub(super) fn wait_until_answering(&self) -> io::Result<()> {
        control::wait_until(&format!("the server on {} answers", self.address()), || {
            let Some(status) = self.process.lock().exit_status()? else {
                return Ok(self.query(&["INFO", "server"]).is_ok());
            };
            let log = self.log();
            let lines: Vec<&str> = log.lines().filter(|line| !line.is_empty()).collect();
            Err(io::Error::other(format!(
                "{} (7.0 or later is needed) ended at start with {status}: {}",
                self.launch.binary.display(),
                lines[lines.len().saturating_sub(3)..].join(" / ")
            )))
        })
    }
}

/// What a server needs in order to start, and to start again.
#[derive(Debug)]
pub(super) struct Launch {
    pub binary: PathBuf,
    args: Vec<String>,
    pub directory: TempDir,
    pub port: Port,
    /// Set for a cluster node. The default, 10000 above `port`, might be taken.
    pub bus_port: Option<Port>,
}

impl Launch {
    pub fn new(args: Vec<String>) -> io::Result<Self> {
        Ok(Self {
            binary: server_binary()?,
            args,
            directory: TempDir::with_prefix("slotmux-node-")?,
            port: Port::reserve()?,
            bus_port: None,
        })
    }

    /// Returns before the server answers, so that many can start at once.
    pub fn spawn(self) -> io::Result<Server> {
        let process = Mutex::new(Process::spawn(self.command()?)?);
        Ok(Server { process, frozen: AtomicBool::new(false), launch: self })
    }

    fn command(&self) -> io::Result<Command> {
        let log_path = self.directory.path().join(LOG_FILE);
        let log = File::options().create(true).append(true).open(log_path)?;
        let mut command = Command::new(&self.binary);
        command
            .current_dir(self.directory.path())
            .stdout(log.try_clone()?)
            .stderr(log)
            .args(["--bind", "127.0.0.1", "--port", &self.port.number().to_string()])
            .args(["--save", "", "--repl-diskless-sync-delay", "0"]);
        if let Some(bus_port) = &self.bus_port {
            command.args(["--cluster-enabled", "yes"]);
            command.args(["--cluster-port", &bus_port.number().to_string()]);
        }
        command.args(&self.args);
        Ok(command)
    }
}
