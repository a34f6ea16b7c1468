//! What events in the cluster cost slotmux's clients, and what unread replies cost slotmux.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use slotmux::demo::{ClusterPlan, LocalCluster, Server};

use crate::contender::{Contender, Running};
use crate::options::Options;
use crate::report::{grouped, median, print_table};
use crate::testbed::{Testbed, info_field};
use crate::{Result, machine};

const CLIENTS: usize = 20;
/// A hash tag for each shard. Every event strikes each shard once.
const TAGS: [&str; 3] = ["b", "c", "a"];
const PATIENCE: Duration = Duration::from_secs(30);
const UNREAD_GETS: u64 = 1500;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Kill,
    Freeze,
    Failover,
    Migration,
}

/// What one client saw.
#[derive(Default)]
struct Log {
    successes: Vec<Instant>,
    errors: usize,
}

pub fn run(_: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    measure_events(testbed)?;
    measure_unread_replies(testbed)
}

fn measure_events(testbed: &Testbed) -> Result<()> {
    let cluster = LocalCluster::start(ClusterPlan {
        replicas_per_master: 1,
        node_timeout: Duration::from_secs(1),
        ..ClusterPlan::default()
    })?;
    let testbed = Testbed { cores: testbed.cores, cluster, standalones: Vec::new() };
    let (proxy, mut rows) = (Contender::this_build().start(&testbed)?, Vec::new());
    for (title, event) in [
        ("Master killed", Event::Kill),
        ("Master frozen", Event::Freeze),
        ("CLUSTER FAILOVER", Event::Failover),
        ("Slot migrated", Event::Migration),
    ] {
        eprintln!("{title}");
        let (mut delays, mut logs) = (Vec::new(), Vec::new());
        for (shard, tag) in TAGS.into_iter().enumerate() {
            let (changed, clients) =
                under_load(&proxy, tag, || strike(event, testbed.cluster.nodes(), shard))?;
            let resumptions =
                clients.iter().map(|log| log.successes.iter().find(|it| **it > changed));
            let resumed =
                resumptions.collect::<Option<Vec<_>>>().and_then(|it| it.into_iter().max());
            delays.push((*resumed.ok_or("service did not resume")? - changed).as_secs_f64() * 1e3);
            logs.extend(clients);
        }
        let errors: usize = logs.iter().map(|log| log.errors).sum();
        let successes: usize = logs.iter().map(|log| log.successes.len()).sum();
        rows.push([
            title.to_owned(),
            grouped((successes + errors) as f64),
            format!("{:.1}", errors as f64 / logs.len() as f64),
            format!("{:.0}", median(delays.iter().copied())),
            format!("{:.0}", delays.into_iter().fold(0.0, f64::max)),
        ]);
    }
    let header = ["Event", "Writes", "Errors per client", "Resumed, ms: median", "worst"];
    print_table(header, 1, &rows);
    Ok(())
}

/// Returns when the slot got its new master, once the shard is whole again.
fn strike(event: Event, nodes: &[Server], shard: usize) -> Result<Instant> {
    let is_master = |node: &Server| Ok(node.query(&["ROLE"])?.starts_with("master"));
    let pair = |shard: usize| -> Result<_> {
        let (first, second) = (&nodes[shard], &nodes[shard + TAGS.len()]);
        Ok(if is_master(first)? { (first, second) } else { (second, first) })
    };
    let (master, replica) = pair(shard)?;
    match event {
        Event::Kill => master.kill(),
        Event::Freeze => master.freeze()?,
        Event::Failover => drop(replica.query(&["CLUSTER", "FAILOVER"])?),
        Event::Migration => return migrate(TAGS[shard], master, pair((shard + 1) % TAGS.len())?.0),
    }
    let promoted = wait_until(|| is_master(replica))?;
    // The old master stays away until the clients have had ample time to move on.
    thread::sleep(Duration::from_millis(300));
    match event {
        Event::Kill => master.restart()?,
        Event::Freeze => master.thaw()?,
        _ => {}
    }
    wait_until(|| Ok(info_field(master, "master_link_status").is_ok_and(|link| link == "up")))?;
    Ok(promoted)
}

fn migrate(tag: &str, source: &Server, target: &Server) -> Result<Instant> {
    let slot = source.query(&["CLUSTER", "KEYSLOT", tag])?;
    let (from, to) = (source.query(&["CLUSTER", "MYID"])?, target.query(&["CLUSTER", "MYID"])?);
    let port = target.address().port().to_string();
    target.query(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from])?;
    source.query(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to])?;
    for key in source.query(&["CLUSTER", "GETKEYSINSLOT", &slot, "1000"])?.lines() {
        source.query(&["MIGRATE", "127.0.0.1", &port, key, "0", "5000"])?;
    }
    target.query(&["CLUSTER", "SETSLOT", &slot, "NODE", &to])?;
    source.query(&["CLUSTER", "SETSLOT", &slot, "NODE", &to])?;
    let moved = Instant::now();
    thread::sleep(Duration::from_millis(300));
    Ok(moved)
}

fn under_load<T>(
    proxy: &Running,
    tag: &str,
    deed: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<Log>)> {
    let (is_over, address) = (&AtomicBool::new(false), proxy.address());
    thread::scope(|scope| {
        let start = |n| scope.spawn(move || increment(address, &format!("{{{tag}}}{n}"), is_over));
        let clients: Vec<_> = (0..CLIENTS).map(start).collect();
        thread::sleep(Duration::from_millis(100));
        let outcome = deed();
        is_over.store(true, Relaxed);
        let logs = clients.into_iter().map(|client| Ok(client.join().map_err(|_| "a panic")??));
        Ok((outcome?, logs.collect::<Result<_>>()?))
    })
}

/// Sends one INCR after another.
fn increment(proxy: SocketAddr, key: &str, is_over: &AtomicBool) -> io::Result<Log> {
    let mut socket = &TcpStream::connect(proxy)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let (mut replies, mut log) = (BufReader::new(socket).lines(), Log::default());
    let request = format!("INCR {key}\r\n");
    while !is_over.load(Relaxed) {
        socket.write_all(request.as_bytes())?;
        if replies.next().ok_or(io::ErrorKind::UnexpectedEof)??.starts_with(':') {
            log.successes.push(Instant::now());
        } else {
            log.errors += 1;
        }
    }
    Ok(log)
}

/// Returns the start of the first check that passed.
fn wait_until(mut holds: impl FnMut() -> Result<bool>) -> Result<Instant> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let asked = Instant::now();
        if holds()? {
            return Ok(asked);
        }
        thread::sleep(Duration::from_millis(2));
    }
    Err("the cluster did not recover".into())
}

fn measure_unread_replies(testbed: &Testbed) -> Result<()> {
    let proxy = Contender::this_build().start(testbed)?;
    let resident = || machine::resident_kib(proxy.pid()).map(|kib| kib / 1024.0);
    let idle = resident()?;
    let mut socket = proxy.set_keys(&["large".into()], &"x".repeat(MIB))?;
    socket.write_all("GET large\r\n".repeat(UNREAD_GETS as usize).as_bytes())?;
    thread::sleep(Duration::from_secs(1));
    let mut peak = resident()?;
    let reply_length = (format!("${MIB}\r\n").len() + MIB + 2) as u64;
    for _ in 0..UNREAD_GETS / 10 {
        if io::copy(&mut (&socket).take(10 * reply_length), &mut io::sink())? < 10 * reply_length {
            return Err("the proxy closed the connection".into());
        }
        peak = peak.max(resident()?);
    }
    thread::sleep(Duration::from_secs(3));
    let [idle, peak, later] = [idle, peak, resident()?].map(|mib| format!("{mib:.0}"));
    let row = ["1,500 unread GETs of 1 MiB".to_owned(), idle, peak, later];
    print_table(["Resident MiB", "Before", "Peak", "3 s after reading them"], 1, &[row]);
    Ok(())
}
