//! Driving a proxy with `redis-benchmark`, and measuring it meanwhile.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::{Process, companion_binary};

use crate::contender::Running;
use crate::{Result, machine};

/// A run that takes this much longer than planned has met a proxy that stopped answering.
const GRACE: Duration = Duration::from_secs(60);

/// Keys that exist before a load starts, so that its reads hit.
#[derive(Clone, Copy)]
pub struct DataSet {
    pub prefix: &'static str,
    pub keys: usize,
    pub value_size: usize,
}

impl DataSet {
    /// What `redis-benchmark` replaces with one of the keys.
    pub fn random_key(self) -> String {
        format!("{}:__rand_int__", self.prefix)
    }

    pub fn value(self) -> String {
        "v".repeat(self.value_size)
    }

    /// Writes through the proxy, as only it knows where it looks for a key.
    pub fn fill(self, proxy: &Running) -> Result<()> {
        let keys: Vec<_> = (0..self.keys).map(|n| format!("{}:{n:012}", self.prefix)).collect();
        proxy.set_keys(&keys, &self.value()).map(drop)
    }
}

pub struct Load {
    pub name: &'static str,
    pub title: &'static str,
    pub clients: u64,
    pub pipeline: u64,
    pub data: DataSet,
    pub command: String,
}

pub struct Sample {
    pub per_cpu_second: f64,
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

impl Load {
    /// Warms the proxy up, and returns how many requests it serves in about `seconds`.
    pub fn calibrate(&self, proxy: &Running, seconds: f64) -> Result<u64> {
        let mut requests = 4 * self.clients * self.pipeline;
        loop {
            let started = Instant::now();
            self.run(proxy, requests, 0.0)?;
            let elapsed = started.elapsed().as_secs_f64();
            let estimate = (requests as f64 * seconds / elapsed) as u64;
            // In a shorter run, connecting and TLS handshakes would weigh too much.
            if elapsed > 0.6 * seconds {
                return Ok(estimate);
            }
            requests = estimate;
        }
    }

    /// Sends `requests`, which should take about `seconds`. An error reply fails the run.
    pub fn run(&self, proxy: &Running, requests: u64, seconds: f64) -> Result<Sample> {
        // Whole pipelines only: more than was asked for would be sent otherwise.
        let requests = requests.max(1).next_multiple_of(self.clients * self.pipeline);
        let mut command = Command::new(companion_binary("benchmark")?);
        command
            .args(["--csv", "-h", "127.0.0.1", "-p", &proxy.address().port().to_string()])
            .args(["-c", &self.clients.to_string(), "-P", &self.pipeline.to_string()])
            .args(["-n", &requests.to_string(), "-r", &self.data.keys.to_string()])
            .args(self.command.split(' '));

        let cpu_before = machine::cpu_time(proxy.pid())?;
        let output = run_to_end(command, Duration::try_from_secs_f64(seconds)? + GRACE)
            .map_err(|error| format!("{} under {}: {error}", proxy.name, self.name))?;
        let cpu = machine::cpu_time(proxy.pid())? - cpu_before;

        let row = output.lines().rfind(|line| line.starts_with('"')).unwrap_or_default();
        let numbers = row.split(',').skip(1).map(|cell| cell.trim_matches('"').parse().ok());
        let Some(&[per_second, _mean, _min, p50_ms, _p95, p99_ms, _max]) =
            numbers.collect::<Option<Vec<f64>>>().as_deref()
        else {
            return Err(format!("unexpected output from the load generator: {output}").into());
        };
        let per_cpu_second = requests as f64 / cpu.as_secs_f64();
        Ok(Sample { per_cpu_second, per_second, p50_ms, p99_ms })
    }
}

/// Returns what the program printed.
pub fn run_to_end(mut command: Command, limit: Duration) -> Result<String> {
    let mut capture: File = tempfile::tempfile()?;
    command.stdout(capture.try_clone()?).stderr(capture.try_clone()?);
    let program = command.get_program().to_owned();
    let process =
        Process::spawn(command).map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let deadline = Instant::now() + limit;
    let status = loop {
        match process.exit_status()? {
            Some(status) => break status,
            None if Instant::now() > deadline => return Err("the load did not finish".into()),
            None => thread::sleep(Duration::from_millis(20)),
        }
    };
    let mut output = String::new();
    capture.rewind()?;
    capture.read_to_string(&mut output)?;
    if !status.success() || output.contains("Error from server") {
        return Err(output.trim().into());
    }
    Ok(output)
}
