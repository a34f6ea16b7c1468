//! What one client's flood does to a bystander, through slotmux and on a standalone server.

mod bystander;
pub mod floods;
mod generator;

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use slotmux::demo::Server;
use tempfile::NamedTempFile;
use tokio::sync::oneshot;

use crate::Result;
use crate::contender::Contender;
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::{Testbed, info_field};
use bystander::{Bystander, Latencies};
use floods::Flood;
use generator::{Generator, Tally};

/// How long after the end a reply may still come. A request that has none by then has failed.
const GRACE: Duration = Duration::from_secs(5);

/// The pipeline that tests a new proxy opens its links' windows. After this long they have closed.
const SETTLING: Duration = Duration::from_millis(400);

pub fn run(options: &Options, _: &Testbed, contenders: &[Contender]) -> Result<()> {
    let length = Duration::try_from_secs_f64(options.seconds)?;
    allow_many_sockets()?;
    // Servers of its own, because their data and limits are replaced for each flood.
    let testbed = Testbed::start(3)?;
    let is_chosen = |flood: &&Flood| {
        options.floods.is_empty() || options.floods.iter().any(|it| it == flood.name)
    };
    let mut rows = Vec::new();
    for flood in floods::ALL.iter().filter(is_chosen) {
        eprintln!("neighbours: standalone under {}", flood.name);
        let server = &testbed.standalones[..1];
        reset(server, flood)?;
        let standalone = measure(flood, server[0].address(), server, length)?;
        rows.push(standalone.row(flood.title, "standalone", None));

        let config = NamedTempFile::with_prefix("slotmux-bench-")?;
        fs::write(&config, flood.proxy_config)?;
        for contender in contenders.iter().filter(|contender| contender.is_slotmux()) {
            eprintln!("neighbours: {} under {}", contender.name, flood.name);
            let mut contender = contender.clone();
            contender.args.extend(["--config".into(), config.path().display().to_string()]);
            reset(testbed.cluster.nodes(), flood)?;
            let proxy = contender.start(&testbed)?;
            thread::sleep(SETTLING);
            let mut outcome = measure(flood, proxy.address(), testbed.cluster.nodes(), length)?;
            outcome.proxy_mib = Some(peak_mib(proxy.pid())?);
            rows.push(outcome.row("", &proxy.name, Some(&standalone)));
        }
    }
    println!(
        "\nNoisy neighbours: latency and errors are those of a bystander that sends {} requests a \
         second beside the flood. Memory is peak resident memory, of the largest node.",
        grouped(bystander::PER_SECOND.into()),
    );
    let header = [
        "Flood",
        "Server",
        "p50 ms",
        "p99 ms",
        "p99 over standalone",
        "Worst ms",
        "Errors",
        "Flood replies/s",
        "Flood errors",
        "Evicted keys",
        "Proxy MiB",
        "Node MiB",
    ];
    print_table(header, 2, &rows);
    Ok(())
}

struct Outcome {
    bystander: Latencies,
    flood: Tally,
    evicted: f64,
    proxy_mib: Option<f64>,
    node_mib: f64,
}

impl Outcome {
    fn row(&self, title: &str, server: &str, standalone: Option<&Self>) -> [String; 12] {
        let millis = |percentile| self.bystander.millis(percentile);
        let excess = standalone.map(|it| format!("{:+.2}", millis(99) - it.bystander.millis(99)));
        [
            title.to_owned(),
            server.to_owned(),
            format!("{:.2}", millis(50)),
            format!("{:.2}", millis(99)),
            excess.unwrap_or_default(),
            format!("{:.2}", millis(100)),
            grouped(self.bystander.errors as f64),
            match self.flood.per_second() {
                rate if rate > 0.0 && rate < 10.0 => format!("{rate:.1}"),
                rate => grouped(rate),
            },
            grouped(self.flood.errors as f64),
            grouped(self.evicted),
            self.proxy_mib.map(grouped).unwrap_or_default(),
            grouped(self.node_mib),
        ]
    }
}

/// Comes before the proxy starts, so that it finds the limits in place.
fn reset(servers: &[Server], flood: &Flood) -> Result<()> {
    for server in servers {
        server.query(&["FLUSHALL", "SYNC"])?;
        for (name, value) in floods::NO_LIMITS.iter().chain(flood.limits) {
            server.query(&["CONFIG", "SET", name, value])?;
        }
        server.query(&["CONFIG", "RESETSTAT"])?;
    }
    Ok(())
}

fn measure(
    flood: &Flood,
    address: SocketAddr,
    servers: &[Server],
    length: Duration,
) -> Result<Outcome> {
    (flood.fill)(address)?;
    let bystander = Bystander::connect(address, flood.bystander_watches)?;
    let generator = Generator::connect(address, (flood.traffic)())?;
    for server in servers {
        // The allocator still holds what the last flood took. The 5 restarts the kernel's peak.
        server.query(&["MEMORY", "PURGE"])?;
        fs::write(format!("/proc/{}/clear_refs", server.pid()), "5")?;
    }
    let (bystander, tally) = thread::scope(|scope| -> Result<_> {
        let ((done, bystander_done), is_idle) = (oneshot::channel(), generator.is_idle());
        let flooding = scope.spawn(|| generator.run(flood.head_start + length, bystander_done));
        thread::sleep(flood.head_start);
        let start = Instant::now();
        let is_over = || flooding.is_finished() || (is_idle && start.elapsed() >= length);
        let latencies = bystander.run_until(is_over)?;
        let _ = done.send(());
        Ok((latencies, flooding.join().map_err(|_| "the flood panicked")??))
    })?;
    if let Some(reply) = &tally.first_bad_reply {
        eprintln!("neighbours: the flood's first bad reply was {reply}");
    }
    let (mut evicted, mut node_mib) = (0.0, 0.0);
    for server in servers {
        evicted += info_field(server, "evicted_keys")?.parse::<f64>()?;
        node_mib = peak_mib(server.pid())?.max(node_mib);
    }
    Ok(Outcome { bystander, flood: tally, evicted, proxy_mib: None, node_mib })
}

/// The kernel keeps this peak, so no short spike is missed as it would be by sampling.
fn peak_mib(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(peak.ok_or(format!("process {pid} has died"))?.trim().parse::<f64>()? / 1024.0)
}

/// The waiters do not fit under the common soft limit of 1024 open files.
fn allow_many_sockets() -> io::Result<()> {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    let is_raised = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) == 0
            && libc::setrlimit(
                libc::RLIMIT_NOFILE,
                &libc::rlimit { rlim_cur: limits.rlim_max, ..limits },
            ) == 0
    };
    if is_raised { Ok(()) } else { Err(io::Error::last_os_error()) }
}
