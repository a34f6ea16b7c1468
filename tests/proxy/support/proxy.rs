//! The `slotmux` binary as a child process.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{self, ExitStatus};
use std::{env, thread};

use slotmux::demo::Process;
use tempfile::TempDir;

use super::{Client, Cluster, PATIENCE, Port, eventually, wait_for};

/// How to run the binary. It starts with no flags and no `SLOTMUX_*` settings.
pub struct Launcher {
    command: process::Command,
    directory: TempDir,
    workers: usize,
}

impl Launcher {
    /// `SLOTMUX_TEST_BINARY` names another build, to see whether a test fails there.
    pub fn new() -> Self {
        Self::of(env::var_os("SLOTMUX_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_slotmux").into()))
    }

    /// The previous release, which `make test-all` builds.
    pub fn released() -> Self {
        Self::of(env::var_os("SLOTMUX_TEST_RELEASED").expect("run this with `make test-all`"))
    }

    fn of(binary: std::ffi::OsString) -> Self {
        let mut command = process::Command::new(binary);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"SLOTMUX_") {
                command.env_remove(name);
            }
        }
        let directory = TempDir::with_prefix("slotmux-proxy-").unwrap();
        Self { command, directory, workers: 1 }
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn seed(self, seed: impl ToString) -> Self {
        self.args(["--seed", &seed.to_string()])
    }

    /// Writes the YAML to a file and passes it with `--config`.
    pub fn config(mut self, yaml: impl AsRef<[u8]>) -> Self {
        let path = self.directory.path().join(CONFIG_FILE);
        fs::write(&path, yaml).unwrap();
        self.command.arg("--config").arg(path);
        self
    }

    /// One by default, which makes all clients share their node connections.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Starts a proxy on free ports and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Proxy {
        let proxy = self.spawn();
        proxy.wait_until_ready();
        proxy
    }

    /// Starts a proxy on free ports and waits only until its admin port answers.
    #[track_caller]
    pub fn spawn(self) -> Proxy {
        let (listen, admin) = (Port::reserve().unwrap(), Port::reserve().unwrap());
        let workers = self.workers.to_string();
        let process = self
            .args(["--listen", &listen.address().to_string()])
            .args(["--admin", &admin.address().to_string(), "--workers", &workers])
            .run();
        let proxy = Proxy { process, listen, admin };
        proxy.wait_for_status("/healthz");
        proxy
    }

    /// Runs the binary with the given arguments only, as for `slotmux check`.
    pub fn run(mut self) -> Slotmux {
        let file = |name| File::create(self.directory.path().join(name)).unwrap();
        self.command.stdout(file("stdout")).stderr(file("stderr"));
        Slotmux { process: Process::spawn(self.command).unwrap(), directory: self.directory }
    }
}

const CONFIG_FILE: &str = "slotmux.yaml";

/// A run of the binary. It is killed on drop, and its log is shown if the test failed.
pub struct Slotmux {
    process: Process,
    directory: TempDir,
}

impl Slotmux {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.read("stderr")
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// Standard output, then standard error.
    pub fn output(&self) -> String {
        self.stdout() + &self.log()
    }

    /// A size in bytes from `/proc/PID/status`, such as `"VmRSS"`.
    #[cfg(target_os = "linux")]
    pub fn memory(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    }

    pub fn config_path(&self) -> PathBuf {
        self.directory.path().join(CONFIG_FILE)
    }

    #[track_caller]
    pub fn signal(&self, signal: libc::c_int) {
        self.process.signal(signal).unwrap();
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    pub fn is_running(&self) -> bool {
        self.process.exit_status().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        wait_for("slotmux exits", || self.process.exit_status().unwrap())
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.directory.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Slotmux {
    fn drop(&mut self) {
        self.kill();
        let output = self.output();
        if thread::panicking() {
            eprintln!("--- output of slotmux ---\n{output}");
        } else {
            // A panic in one task can leave every reply that the test looked at correct.
            assert!(!output.contains("panicked at"), "slotmux panicked:\n{output}");
        }
    }
}

/// A serving proxy. It also has the methods of [`Slotmux`].
pub struct Proxy {
    process: Slotmux,
    listen: Port,
    admin: Port,
}

impl Proxy {
    /// A ready proxy with the default settings.
    #[track_caller]
    pub fn start(cluster: &Cluster) -> Self {
        Self::launcher(cluster).start()
    }

    /// A ready proxy with these settings.
    #[track_caller]
    pub fn with_config(cluster: &Cluster, yaml: &str) -> Self {
        Self::launcher(cluster).config(yaml).start()
    }

    /// A launcher whose only seed is node 0.
    pub fn launcher(cluster: &Cluster) -> Launcher {
        Launcher::new().seed(cluster.address(0))
    }

    pub fn address(&self) -> SocketAddr {
        self.listen.address()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address()
    }

    /// A new RESP2 connection.
    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        self.wait_for_status("/readyz");
    }

    #[track_caller]
    pub fn http_get(&self, path: &str) -> HttpResponse {
        http_get(self.admin_address(), path).expect("an HTTP response")
    }

    /// The sum of the series that have all these labels; 0 if there is none. Counters reach
    /// `/metrics` with a delay, so poll, or use [`Proxy::wait_for_metric`].
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
        let page = self.http_get("/metrics").body;
        let samples = page.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let mut parts = series.split(['{', ',', '}']);
            let matches = parts.next() == Some(name)
                && labels.iter().all(|label| parts.clone().any(|part| part == label));
            matches.then(|| value.parse::<f64>().unwrap())
        });
        samples.sum()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], expected: u64) {
        let goal = format!("{name}{labels:?} is {expected}");
        eventually(&goal, || self.metric(name, labels) == expected as f64);
    }

    #[track_caller]
    fn wait_for_status(&self, path: &str) {
        eventually(&format!("{path} answers 200"), || {
            assert!(self.is_running(), "slotmux has exited");
            http_get(self.admin_address(), path).is_ok_and(|response| response.status == 200)
        });
    }
}

impl std::ops::Deref for Proxy {
    type Target = Slotmux;

    fn deref(&self) -> &Slotmux {
        &self.process
    }
}

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: String,
}

pub fn http_get(address: SocketAddr, path: &str) -> io::Result<HttpResponse> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // HTTP/1.0 rules out chunks, and ends the body by closing the connection.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let response = text.split_once("\r\n\r\n").and_then(|(head, body)| {
        let status = head.split(' ').nth(1)?.parse().ok()?;
        Some(HttpResponse { status, head: head.to_lowercase(), body: body.to_owned() })
    });
    response.ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
}
