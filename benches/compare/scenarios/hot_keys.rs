//! What each hot-key mode takes off the masters, what it adds, and how soon it sees a change.

use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::Server;

use super::paced::{Client, Zipf, keep_pace};
use crate::contender::{Contender, Running};
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::{Testbed, command_calls, info_field};
use crate::{Result, machine};

/// The first is the one that ratios refer to.
const MODES: [&str; 3] = ["off", "copies", "cache"];
const WRITES_PER_SECOND: [u32; 3] = [1, 100, 1000];
const READS_PER_SECOND: u32 = 100_000;
const READERS: u32 = 4;
const PIPELINE: u32 = 50;
const VALUE_SIZE: usize = 100;
const ZIPF_KEYS: u32 = 10_000;
const ZIPF_EXPONENT: f64 = 1.2;
/// Long enough for a key to be found hot.
const WARM_UP: Duration = Duration::from_secs(1);
const MEASUREMENT: Duration = Duration::from_secs(2);
const OUTSIDE_WRITING: Duration = Duration::from_secs(3);

pub fn run(_: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let (one_key, zipf) = (Zipf::new(1, 1.0), Zipf::new(ZIPF_KEYS, ZIPF_EXPONENT));
    let (mut shares, mut delays, mut written) = (Vec::new(), Vec::new(), Vec::new());
    for mode in MODES {
        eprintln!("hot keys: {mode}");
        let mut contender = Contender::this_build();
        contender.args = vec!["--hot-keys".into(), mode.into()];
        let proxy = contender.start(testbed)?;
        proxy.set_keys(&zipf.keys, &"v".repeat(VALUE_SIZE))?;
        for (load, keys) in [("Zipf", &zipf), ("One key", &one_key)] {
            drive(&proxy, keys, 0, WARM_UP)?;
            let usage = Usage::of(testbed, &proxy, || drive(&proxy, keys, 0, MEASUREMENT))?;
            shares.push(usage.shares_row(load, mode));
        }
        delays.push(outside_writes_row(testbed, &proxy, &one_key.keys[0], mode)?);
        for writes in WRITES_PER_SECOND {
            let usage =
                Usage::of(testbed, &proxy, || drive(&proxy, &one_key, writes, MEASUREMENT))?;
            written.push((writes, mode, usage));
        }
    }
    println!(
        "\nHot keys: GETs of {VALUE_SIZE} bytes from {READERS} clients in pipelines of {PIPELINE}, \
         paced at {} a second. Zipf is {} keys with exponent {ZIPF_EXPONENT}.",
        grouped(READS_PER_SECOND.into()),
        grouped(ZIPF_KEYS.into()),
    );
    shares.sort_by(|left, right| left[0].cmp(&right[0]));
    let header = [
        "Load",
        "Mode",
        "Reads/s",
        "On the busiest master",
        "Reaching the cluster",
        "Proxy CPU/read, ns",
    ];
    print_table(header, 2, &shares);
    print_added_load(&written);
    println!(
        "\nFrom sending a write straight to the owner until a pipeline of reads has shown only the new value:"
    );
    print_table(["Mode", "Writes", "Reads on the owner", "p50, ms", "p99, ms"], 1, &delays);
    Ok(())
}

fn print_added_load(written: &[(u32, &str, Usage)]) {
    let mut rows = Vec::new();
    for (writes, _, off) in written.iter().filter(|(_, mode, _)| *mode == MODES[0]) {
        for (_, mode, usage) in written.iter().filter(|it| it.0 == *writes && it.1 != MODES[0]) {
            let ratio = |figure: fn(&Usage) -> f64| {
                format!("{:.3}", (figure(usage) / usage.reads) / (figure(off) / off.reads))
            };
            rows.push([
                grouped((*writes).into()),
                mode.to_string(),
                grouped(usage.sum(|master| master.sets) / usage.seconds),
                ratio(|usage| usage.sum(|master| master.commands)),
                ratio(|usage| usage.most(|master| master.commands)),
                ratio(|usage| usage.most(|master| master.cpu_seconds)),
            ]);
        }
    }
    println!("\nOne key that is also written, as a ratio to the same load with spreading off:");
    let header = [
        "Writes/s",
        "Mode",
        "Achieved",
        "Commands, all masters",
        "Commands, busiest",
        "CPU, busiest",
    ];
    print_table(header, 2, &rows);
}

/// Reads the keys, and writes new values to the hottest. Returns the number of reads.
fn drive(proxy: &Running, keys: &Zipf, writes_per_second: u32, length: Duration) -> Result<u32> {
    let address = proxy.address();
    let read = move |seed| {
        let (mut client, mut random) = (Client::connect(address)?, fastrand::Rng::with_seed(seed));
        keep_pace(READS_PER_SECOND / READERS / PIPELINE, length, || {
            client.pipeline((0..PIPELINE).map(|_| ["GET", keys.pick(&mut random)])).map(drop)
        })
    };
    thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|n| scope.spawn(move || read(n.into()))).collect();
        if writes_per_second > 0 {
            let mut writer = Client::connect(address)?;
            keep_pace(writes_per_second, length, || {
                writer.pipeline([["SET", &keys.keys[0], &new_value()]]).map(drop)
            })?;
        }
        let batches = readers.into_iter().map(|it| it.join().map_err(|_| "a reader panicked"));
        batches.map(|batches| Ok(batches?? * PIPELINE)).sum()
    })
}

fn new_value() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(VALUE_SIZE).collect()
}

fn outside_writes_row(
    testbed: &Testbed,
    proxy: &Running,
    key: &str,
    mode: &str,
) -> Result<[String; 5]> {
    let nodes = testbed.cluster.nodes();
    let owner = nodes.iter().position(|node| node.query(&["EXISTS", key]).is_ok());
    let owner = owner.ok_or("no master owns the hot key")?;
    let (mut writer, mut reader) =
        (Client::connect(nodes[owner].address())?, Client::connect(proxy.address())?);
    let mut delays = Vec::new();
    let usage = Usage::of(testbed, proxy, || {
        let mut reads = 0;
        let mut read = |count: u32| {
            reads += count;
            reader.pipeline((0..count).map(|_| ["GET", key]))
        };
        let start = Instant::now();
        while start.elapsed() < OUTSIDE_WRITING {
            // Enough reads between two writes for the key to be spread again.
            (0..20).try_for_each(|_| read(PIPELINE).map(drop))?;
            let (value, sent) = (new_value(), Instant::now());
            writer.pipeline([["SET", key, &value]])?;
            // One read for each master, so that every copy is asked.
            while read(nodes.len() as u32)?.iter().any(|reply| reply.text() != value) {
                if sent.elapsed() > 10 * WARM_UP {
                    return Err("an outside write was never seen".into());
                }
            }
            delays.push(sent.elapsed());
        }
        Ok(reads)
    })?;
    delays.sort();
    let millis = |percentile: usize| {
        format!("{:.2}", delays[delays.len() * percentile / 100].as_secs_f64() * 1e3)
    };
    let writes = grouped(delays.len() as f64);
    Ok([mode.into(), writes, usage.percent(usage.masters[owner].gets), millis(50), millis(99)])
}

/// What a load cost.
struct Usage {
    reads: f64,
    seconds: f64,
    proxy_cpu: Duration,
    masters: Vec<Work>,
}

struct Work {
    gets: f64,
    sets: f64,
    commands: f64,
    cpu_seconds: f64,
}

impl Usage {
    /// `load` returns the number of its reads.
    fn of(testbed: &Testbed, proxy: &Running, load: impl FnOnce() -> Result<u32>) -> Result<Self> {
        let (masters, mut cpu_before) = (testbed.cluster.nodes(), Vec::new());
        for master in masters {
            master.query(&["CONFIG", "RESETSTAT"])?;
            cpu_before.push(machine::cpu_time(master.pid())?);
        }
        let (start, proxy_cpu_before) = (Instant::now(), machine::cpu_time(proxy.pid())?);
        let reads = load()?.into();
        Ok(Self {
            reads,
            seconds: start.elapsed().as_secs_f64(),
            proxy_cpu: machine::cpu_time(proxy.pid())? - proxy_cpu_before,
            masters: masters.iter().zip(cpu_before).map(Work::since).collect::<Result<_>>()?,
        })
    }

    fn sum(&self, figure: fn(&Work) -> f64) -> f64 {
        self.masters.iter().map(figure).sum()
    }

    fn most(&self, figure: fn(&Work) -> f64) -> f64 {
        self.masters.iter().map(figure).fold(0.0, f64::max)
    }

    fn percent(&self, gets: f64) -> String {
        format!("{:.3}%", 100.0 * gets / self.reads)
    }

    fn shares_row(&self, load: &str, mode: &str) -> [String; 6] {
        [
            load.into(),
            mode.into(),
            grouped(self.reads / self.seconds),
            self.percent(self.most(|master| master.gets)),
            self.percent(self.sum(|master| master.gets)),
            grouped(self.proxy_cpu.as_nanos() as f64 / self.reads),
        ]
    }
}

impl Work {
    fn since((master, cpu_before): (&Server, Duration)) -> Result<Self> {
        let cpu_seconds = (machine::cpu_time(master.pid())? - cpu_before).as_secs_f64();
        Ok(Self {
            gets: command_calls(master, &["get"])? as f64,
            sets: command_calls(master, &["set"])? as f64,
            commands: info_field(master, "total_commands_processed")?.parse()?,
            cpu_seconds,
        })
    }
}
