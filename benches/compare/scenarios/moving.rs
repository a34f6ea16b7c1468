//! How fast `import` copies, and how long a switch pauses the clients.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::{Process, Server};

use super::paced::{Client, keep_pace};
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::Testbed;
use crate::{Result, machine};

pub const SIZES: [(&str, u32); 2] = [("1m-keys", 1_000_000), ("10m-keys", 10_000_000)];
const BATCHES_PER_SECOND: u32 = 500;
const WRITES_IN_BATCH: usize = 20;
const POLL: Duration = Duration::from_millis(20);

pub fn run(options: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let mut rows = Vec::new();
    for (_, keys) in SIZES.into_iter().filter(|it| options.wants(it.0)) {
        let source = Server::start(&["--enable-debug-command", "yes"])?;
        // It shares the follower's core, and the cluster has the other.
        let (core, pid) = (testbed.cores.proxy.to_string(), source.pid().to_string());
        std::process::Command::new("taskset").args(["-acp", &core, &pid]).output()?;
        // In parts, as the server answers nothing meanwhile.
        for part in 1..=10 {
            source.query(&[
                "DEBUG",
                "POPULATE",
                &(keys / 10).to_string(),
                &format!("key{part}"),
            ])?;
        }
        if keys == SIZES[0].1 {
            let (rate, resident, _) = copy(testbed, &source, keys, &[])?;
            rows.push([
                grouped(keys.into()),
                "no".into(),
                grouped(rate),
                format!("{resident:.0}"),
                String::new(),
            ]);
            empty(testbed)?;
        }
        let mut proxy = Contender::this_build();
        proxy.args = vec!["--source".into(), source.address().to_string()];
        let proxy = proxy.start(testbed)?;
        let (rate, resident, follower) = copy(testbed, &source, keys, &["--follow"])?;
        let pause = pause_of_switch(testbed, &mut Client::connect(proxy.address())?, keys)?;
        while follower.exit_status()?.is_none() {
            thread::sleep(POLL);
        }
        let pause = pause.as_millis().to_string();
        rows.push([
            grouped(keys.into()),
            "yes".into(),
            grouped(rate),
            format!("{resident:.0}"),
            pause,
        ]);
        proxy.stop()?;
        empty(testbed)?;
    }
    print_table(
        ["Keys", "--follow", "Keys a second", "Most resident MiB", "Longest wait, ms"],
        2,
        &rows,
    );
    Ok(())
}

fn empty(testbed: &Testbed) -> Result<()> {
    testbed
        .cluster
        .nodes()
        .iter()
        .try_for_each(|node| Ok(node.query(&["FLUSHALL", "ASYNC"]).map(drop)?))
}

fn slotmux(testbed: &Testbed, args: &[&str], log: &Path) -> Result<Process> {
    let mut command = testbed.cores.for_proxy(1);
    command.arg(env!("CARGO_BIN_EXE_slotmux")).args(args);
    command.args(["--seed", &testbed.cluster.addresses()[0].to_string()]);
    let log = File::create(log)?;
    command.stdout(log.try_clone()?).stderr(log);
    Ok(Process::spawn(command)?)
}

/// Keys a second, and the most memory in MiB.
fn copy(
    testbed: &Testbed,
    source: &Server,
    keys: u32,
    flags: &[&str],
) -> Result<(f64, f64, Process)> {
    let (log, address) = (source.directory().join("import"), source.address().to_string());
    let (began, mut resident) = (Instant::now(), 0.0f64);
    let import = slotmux(testbed, &[&["import", &address, "--apply"], flags].concat(), &log)?;
    while !fs::read_to_string(&log)?.contains("In step") && import.exit_status()?.is_none() {
        resident = resident.max(machine::resident_kib(import.pid()).unwrap_or(0.0) / 1024.0);
        thread::sleep(POLL);
    }
    if import.exit_status()?.is_some_and(|status| !status.success()) {
        return Err(fs::read_to_string(log)?.into());
    }
    Ok((f64::from(keys) / began.elapsed().as_secs_f64(), resident, import))
}

/// The longest wait of a client that writes all through `slotmux switch`.
fn pause_of_switch(testbed: &Testbed, client: &mut Client, keys: u32) -> Result<Duration> {
    let (log, mut is_over) = (tempfile::NamedTempFile::new()?, false);
    let switch = slotmux(testbed, &["switch"], log.path())?;
    let (mut random, mut longest) = (fastrand::Rng::with_seed(1), Duration::ZERO);
    while !is_over {
        is_over = switch.exit_status()?.is_some();
        keep_pace(BATCHES_PER_SECOND, Duration::from_secs(1), || {
            let name = |_| format!("key{}:{}", random.u32(1..=10), random.u32(..keys / 10));
            let (names, began) = (Vec::from_iter((0..WRITES_IN_BATCH).map(name)), Instant::now());
            client.pipeline(names.iter().map(|key| ["SET", key, "changed"]))?;
            longest = longest.max(began.elapsed());
            Ok(())
        })?;
    }
    match switch.exit_status()?.is_some_and(|status| status.success()) {
        true => Ok(longest),
        false => Err(fs::read_to_string(log)?.into()),
    }
}
