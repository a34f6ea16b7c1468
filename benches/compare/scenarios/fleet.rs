//! What many proxies cost the cluster, and what they save it on a hot key.

use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::{ClusterPlan, LocalCluster, Server};

use super::paced::{Client, keep_pace};
use crate::Result;
use crate::contender::{Contender, Running};
use crate::load::{DataSet, Load};
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::{Testbed, command_calls};

const SIZES: [usize; 2] = [10, 100];
const SETTLING: Duration = Duration::from_secs(20);
const IDLE: Duration = Duration::from_secs(30);
const FAILOVER: Duration = Duration::from_secs(6);
const SIDECARS: usize = 20;
const READS_PER_SECOND: u32 = 400;

pub fn run(_: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let rows =
        SIZES.map(|size| measure_cost(testbed, size)).into_iter().collect::<Result<Vec<_>>>()?;
    let header = [
        "Proxies",
        "Idle: commands a minute, each",
        "connections",
        "Failover: commands, each",
        "connections",
        "slowest write, ms",
    ];
    print_table(header, 1, &rows);
    let rows = [measure_hot_reads(testbed)?, measure_combining(testbed)?];
    print_table(["Hot key", "Reaching the cluster"], 1, &rows);
    Ok(())
}

/// Counts over connections of its own, so that it adds one command to each node and no more.
struct Meter(Vec<Client>);

impl Meter {
    fn new(nodes: &[Server]) -> Result<Self> {
        Ok(Self(
            nodes.iter().map(|it| Client::connect(it.address())).collect::<std::io::Result<_>>()?,
        ))
    }

    /// The commands and the new connections during `work`.
    fn during<T>(&mut self, work: impl FnOnce() -> T) -> Result<([f64; 2], T)> {
        let (before, outcome, after) = (self.read()?, work(), self.read()?);
        Ok(([after[0] - before[0], after[1] - before[1]], outcome))
    }

    fn read(&mut self) -> Result<[f64; 2]> {
        let mut sums = [0.0; 2];
        for node in &mut self.0 {
            let info = node.pipeline([["INFO", "stats"]])?.remove(0).text();
            for (sum, name) in
                sums.iter_mut().zip(["total_commands_processed:", "total_connections_received:"])
            {
                *sum += info
                    .lines()
                    .find_map(|line| line.strip_prefix(name))
                    .ok_or(name)?
                    .parse::<f64>()?;
            }
        }
        Ok(sums)
    }
}

fn start_fleet(testbed: &Testbed, size: usize, args: &[&str]) -> Result<Vec<Running>> {
    let mut contender = Contender::this_build();
    contender.args = args.iter().map(ToString::to_string).collect();
    (0..size).map(|_| contender.start(testbed)).collect()
}

fn measure_cost(testbed: &Testbed, size: usize) -> Result<[String; 6]> {
    eprintln!("{size} proxies");
    let plan = ClusterPlan {
        replicas_per_master: 1,
        node_timeout: Duration::from_secs(1),
        ..ClusterPlan::default()
    };
    let testbed = Testbed {
        cores: testbed.cores,
        cluster: LocalCluster::start(plan)?,
        standalones: Vec::new(),
    };
    let nodes = testbed.cluster.nodes();
    let mut meter = Meter::new(nodes)?;
    let ([own, _], ()) = meter.during(|| thread::sleep(FAILOVER))?;
    let own_per_second = (own - nodes.len() as f64) / FAILOVER.as_secs_f64();
    let fleet = start_fleet(&testbed, size, &[])?;
    thread::sleep(SETTLING);
    let (idle, ()) = meter.during(|| thread::sleep(IDLE))?;

    // The master of slot 0 also has the fleet's records.
    let write = |proxy: &Running| {
        let start = Instant::now();
        Client::connect(proxy.address())?.pipeline([["INCR", "b"]]).map(|_| start.elapsed())
    };
    nodes[0].kill();
    let (failover, waits) = Meter::new(&nodes[1..])?.during(|| {
        thread::scope(|scope| {
            let writers =
                Vec::from_iter(fleet.iter().map(|proxy| scope.spawn(move || write(proxy))));
            thread::sleep(FAILOVER);
            writers
                .into_iter()
                .map(|it| Ok(it.join().map_err(|_| "a panic")??))
                .collect::<Result<Vec<_>>>()
        })
    })?;
    let each = |count: f64| format!("{:.1}", count / size as f64);
    Ok([
        size.to_string(),
        each((idle[0] / IDLE.as_secs_f64() - own_per_second) * 60.0),
        each(idle[1] / IDLE.as_secs_f64() * 60.0),
        each(failover[0]),
        each(failover[1]),
        grouped(waits?.into_iter().max().unwrap_or_default().as_secs_f64() * 1e3),
    ])
}

fn calls(testbed: &Testbed, commands: &[&str]) -> Result<f64> {
    testbed.cluster.nodes().iter().map(|node| Ok(command_calls(node, commands)? as f64)).sum()
}

fn measure_hot_reads(testbed: &Testbed) -> Result<[String; 2]> {
    let fleet = start_fleet(testbed, SIDECARS, &["--hot-keys", "cache"])?;
    let read = |seconds| {
        let each = |proxy: &Running| {
            let mut client = Client::connect(proxy.address())?;
            keep_pace(READS_PER_SECOND, Duration::from_secs(seconds), || {
                client.pipeline([["GET", "1:probe"]]).map(drop)
            })
        };
        thread::scope(|scope| {
            let readers =
                Vec::from_iter(fleet.iter().map(|proxy| scope.spawn(move || each(proxy))));
            readers
                .into_iter()
                .map(|it| Ok(it.join().map_err(|_| "a panic")??))
                .sum::<Result<u32>>()
        })
    };
    read(3)?;
    let (before, reads, after) = (calls(testbed, &["get"])?, read(10)?, calls(testbed, &["get"])?);
    let title = format!(
        "{SIDECARS} proxies read it {READS_PER_SECOND} times a second each, in `cache` mode, from the 4th second on"
    );
    Ok([title, format!("{:.1}%", (after - before) / f64::from(reads) * 100.0)])
}

fn measure_combining(testbed: &Testbed) -> Result<[String; 2]> {
    const REQUESTS: u64 = 300_000;
    let settings = tempfile::NamedTempFile::new()?;
    std::fs::write(&settings, "hot_keys: {combine: true}")?;
    let fleet = start_fleet(testbed, 1, &["--config", &settings.path().to_string_lossy()])?;
    let data = DataSet { prefix: "counter", keys: 1, value_size: 1 };
    let load = Load {
        name: "incr",
        title: "",
        clients: 50,
        pipeline: 1,
        data,
        command: "INCR counter".into(),
    };
    load.run(&fleet[0], REQUESTS / 3, 10.0)?;
    let sent = || calls(testbed, &["incr", "incrby", "eval", "evalsha"]);
    let (before, _, after) = (sent()?, load.run(&fleet[0], REQUESTS, 30.0)?, sent()?);
    let title = "50 clients increment it, with `hot_keys.combine`".into();
    Ok([title, format!("{:.1}%", (after - before) / REQUESTS as f64 * 100.0)])
}
