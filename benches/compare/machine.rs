//! Cores, CPU time and memory, from `/proc` and `taskset`.

use std::fs;
use std::process::{self, Command};
use std::time::Duration;

use crate::Result;

#[derive(Clone, Copy)]
pub struct Cores {
    pub proxy: usize,
    pub rest: usize,
}

impl Cores {
    /// Takes the first two cores that are allowed, and moves this process to `rest`, where its
    /// children then start too.
    pub fn claim() -> Result<Self> {
        // Read from the parent, as an earlier call has narrowed our own list.
        let parent = std::os::unix::process::parent_id();
        let mut allowed = Vec::new();
        for range in field(&format!("/proc/{parent}/status"), "Cpus_allowed_list")?.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            allowed.extend(first.parse::<usize>()?..=last.parse()?);
        }
        let [rest, proxy, ..] = allowed[..] else {
            return Err("two cores are needed".into());
        };
        let pinning = Command::new("taskset")
            .args(["-acp", &rest.to_string(), &process::id().to_string()])
            .output()
            .map_err(|error| format!("cannot run taskset: {error}"))?;
        if !pinning.status.success() {
            return Err(String::from_utf8_lossy(&pinning.stderr).into());
        }
        Ok(Self { proxy, rest })
    }

    /// Takes the program to run as its further arguments.
    pub fn for_proxy(self, workers: usize) -> Command {
        let Self { proxy, rest } = self;
        let cores = if workers == 1 { proxy.to_string() } else { format!("{proxy},{rest}") };
        let mut command = Command::new("taskset");
        command.args(["-c", &cores]);
        command
    }
}

pub fn processor() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.to_owned())
}

/// User and system time of all threads. `schedstat` has nanoseconds; `stat` has only 10 ms ticks.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
        total += Duration::from_nanos(statistics.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}

pub fn resident_kib(pid: u32) -> Result<f64> {
    memory_kib(pid, "Rss")
}

/// Resident memory without the pages of files, such as the program's code.
pub fn anonymous_kib(pid: u32) -> Result<f64> {
    memory_kib(pid, "Anonymous")
}

fn memory_kib(pid: u32, kind: &str) -> Result<f64> {
    // Unlike `status`, this file is exact.
    Ok(field(&format!("/proc/{pid}/smaps_rollup"), kind)?.trim_end_matches(" kB").parse()?)
}

fn field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}"))?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) =
        fields.find(|(key, _)| key.trim() == name).ok_or(format!("no {name} in {path}"))?;
    Ok(value.trim().to_owned())
}
