//! What `slotmux plan` takes to follow a busy server.

use std::fs::{self, File};
use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::Process;

use super::paced::{Client, keep_pace};
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::Testbed;
use crate::{Result, machine};

const LENGTH: Duration = Duration::from_secs(10);
const BATCHES_PER_SECOND: u32 = 200;
/// With the scripts' own commands, MONITOR shows 500 for each batch.
const READS: usize = 350;
const SCRIPTS: usize = 50;
const SCRIPT: &str =
    "redis.call('get', KEYS[1] .. ':a') redis.call('get', KEYS[1] .. ':b') return 1";

pub fn run(_: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let (server, directory) = (testbed.standalones[0].address(), tempfile::tempdir()?);
    let [json, log] = ["json", "log"].map(|name| directory.path().join(name));
    let mut command = testbed.cores.for_proxy(1);
    command.args([env!("CARGO_BIN_EXE_slotmux"), "plan", "--json", &server.to_string()]);
    command.stdout(File::create(&json)?).stderr(File::create(&log)?);
    let plan = Process::spawn(command)?;
    while !fs::read_to_string(&log)?.contains("Listening") && plan.exit_status()?.is_none() {
        thread::sleep(Duration::from_millis(10));
    }

    let (mut client, mut random, start) =
        (Client::connect(server)?, fastrand::Rng::with_seed(1), Instant::now());
    let mut keys = |kind, count| {
        let name = |_| format!("{kind}:{}", String::from_iter((0..8).map(|_| random.lowercase())));
        Vec::from_iter((0..count).map(name))
    };
    keep_pace(BATCHES_PER_SECOND, LENGTH, || {
        client.pipeline(keys("cache", READS).iter().map(|key| ["STRLEN", key]))?;
        client
            .pipeline(keys("user", SCRIPTS).iter().map(|key| ["EVAL", SCRIPT, "1", key]))
            .map(drop)
    })?;
    let (seconds, cpu) =
        (start.elapsed().as_secs_f64(), machine::cpu_time(plan.pid())?.as_secs_f64());
    let resident = machine::resident_kib(plan.pid())? / 1024.0;
    plan.signal(libc::SIGINT)?;
    while plan.exit_status()?.is_none() {
        thread::sleep(Duration::from_millis(10));
    }
    let plan: serde_json::Value = serde_json::from_slice(&fs::read(json)?)?;
    let commands = plan["commands"]
        .as_f64()
        .filter(|_| plan["cut_short"].is_null())
        .ok_or("plan fell behind")?;
    let row = [
        grouped(commands / seconds),
        format!("{:.0}%", cpu / seconds * 100.0),
        format!("{resident:.0}"),
    ];
    print_table(["Commands a second", "Of one core", "Resident MiB"], 0, &[row]);
    Ok(())
}
