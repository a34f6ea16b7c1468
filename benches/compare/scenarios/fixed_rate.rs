//! CPU cost and latency together, below saturation.
//!
//! GETs arrive at random moments that are planned ahead, whether or not earlier ones have been
//! answered. Each is timed from its planned moment, so a stall counts for all that it delays.

use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use slotmux::resp::RespWrite;

use super::take_turns;
use crate::contender::{Contender, Running};
use crate::load::DataSet;
use crate::options::Options;
use crate::replies::Replies;
use crate::report::{grouped, median, print_table};
use crate::testbed::Testbed;
use crate::{Result, machine};

const DATA: DataSet = DataSet { prefix: "key", keys: 10_000, value_size: 64 };
const CONNECTIONS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Rate {
    pub name: &'static str,
    is_unix: bool,
    per_second: f64,
}

pub const ALL: [Rate; 8] = [
    Rate { name: "tcp-2k", is_unix: false, per_second: 2000.0 },
    Rate { name: "tcp-5k", is_unix: false, per_second: 5000.0 },
    Rate { name: "tcp-10k", is_unix: false, per_second: 10_000.0 },
    Rate { name: "tcp-20k", is_unix: false, per_second: 20_000.0 },
    Rate { name: "unix-2k", is_unix: true, per_second: 2000.0 },
    Rate { name: "unix-5k", is_unix: true, per_second: 5000.0 },
    Rate { name: "unix-10k", is_unix: true, per_second: 10_000.0 },
    Rate { name: "unix-20k", is_unix: true, per_second: 20_000.0 },
];

pub fn run(options: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    let mut rows = Vec::new();
    for rate in ALL.iter().filter(|it| options.wants(it.name)) {
        let choose =
            |it: &Contender| if rate.is_unix { it.on_unix_socket() } else { Some(it.clone()) };
        let proxies = contenders.iter().filter_map(choose).map(|it| it.start(testbed));
        let proxies = proxies.collect::<Result<Vec<_>>>()?;
        proxies.iter().try_for_each(|proxy| DATA.fill(proxy))?;
        let requests = (rate.per_second * options.seconds / 3.0).ceil() as usize;
        let samples = take_turns(rate.name, options.rounds, proxies.len(), |index| {
            measure(&proxies[index], rate.per_second, requests)
        })?;
        for (proxy, samples) in proxies.iter().zip(samples) {
            let [cpu, p50, p99] = [0, 1, 2].map(|field| median(samples.iter().map(|it| it[field])));
            rows.push([
                if rate.is_unix { "Unix" } else { "TCP" }.to_owned(),
                grouped(rate.per_second),
                proxy.name.clone(),
                format!("{cpu:.1}"),
                grouped(p50),
                grouped(p99),
            ]);
        }
    }
    if !rows.is_empty() {
        let header = ["Socket", "Requests/s", "Proxy", "CPU per request, us", "p50 us", "p99 us"];
        print_table(header, 3, &rows);
        println!("\nGETs on {CONNECTIONS} connections, each timed from its planned arrival.");
    }
    Ok(())
}

/// The proxy's CPU time for one request, p50 and p99, in microseconds.
fn measure(proxy: &Running, per_second: f64, requests: usize) -> Result<[f64; 3]> {
    let mut generator = Generator::connect(proxy)?;
    generator.run(per_second, 2 * CONNECTIONS)?;
    let before = machine::cpu_time(proxy.pid())?;
    let mut latencies = generator.run(per_second, requests)?;
    let cpu = machine::cpu_time(proxy.pid())?.saturating_sub(before);
    latencies.sort();
    let percentile = |percent: usize| latencies[(requests * percent).div_ceil(100) - 1];
    Ok([cpu / requests as u32, percentile(50), percentile(99)].map(|it| it.as_secs_f64() * 1e6))
}

struct Generator {
    /// Each with the planned moments of its unanswered requests.
    connections: Vec<(Replies, VecDeque<Instant>)>,
    polled: Vec<libc::pollfd>,
}

impl Generator {
    fn connect(proxy: &Running) -> Result<Self> {
        let connect = |_| Ok((Replies::new(proxy.connect()?), VecDeque::new()));
        let connections = (0..CONNECTIONS).map(connect).collect::<Result<Vec<_>>>()?;
        let polled = connections.iter().map(|(replies, _)| replies.socket.as_raw_fd());
        let polled = polled.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        Ok(Self { polled: polled.collect(), connections })
    }

    fn run(&mut self, per_second: f64, requests: usize) -> Result<Vec<Duration>> {
        let _precise = PreciseTimers::begin();
        // Every proxy gets the same arrivals.
        let mut random = fastrand::Rng::with_seed(1);
        let (mut due, mut sent) = (Instant::now(), 0);
        let (mut request, mut latencies) = (Vec::new(), Vec::with_capacity(requests));
        while latencies.len() < requests {
            if sent < requests && due <= Instant::now() {
                let key = format!("{}:{:012}", DATA.prefix, random.usize(..DATA.keys));
                let (replies, planned) = &mut self.connections[sent % CONNECTIONS];
                request.clear();
                request.put_strings(&["GET", &key]);
                replies.socket.write_all(&request)?;
                planned.push_back(due);
                due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / per_second);
                sent += 1;
            }
            let until = if sent < requests { due } else { due + PATIENCE };
            if !self.receive(until, &mut latencies)? && Instant::now() > due + PATIENCE {
                return Err("the proxy stopped answering".into());
            }
        }
        Ok(latencies)
    }

    /// Waits for replies, at most `until` then. Returns whether any came.
    fn receive(&mut self, until: Instant, latencies: &mut Vec<Duration>) -> Result<bool> {
        let wait = until.saturating_duration_since(Instant::now());
        let wait =
            libc::timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos() as _ };
        let (polled, count) = (self.polled.as_mut_ptr(), self.polled.len() as libc::nfds_t);
        // SAFETY: the array has so many entries, and it and the timeout outlive the call.
        if unsafe { libc::ppoll(polled, count, &wait, std::ptr::null()) } <= 0 {
            return Ok(false);
        }
        for ((replies, planned), polled) in self.connections.iter_mut().zip(&self.polled) {
            if polled.revents != 0 {
                latencies.extend(planned.drain(..replies.read()?).map(|due| due.elapsed()));
            }
        }
        Ok(true)
    }
}

/// By default a wait may overrun by 50 µs, which would count as latency. Programs that are started
/// later would inherit the change, so it is undone.
struct PreciseTimers;

impl PreciseTimers {
    fn begin() -> Self {
        set_timer_slack(1);
        Self
    }
}

impl Drop for PreciseTimers {
    fn drop(&mut self) {
        set_timer_slack(0);
    }
}

/// Zero is the default.
fn set_timer_slack(nanoseconds: libc::c_ulong) {
    // SAFETY: this option takes one number, and changes only the calling thread.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, nanoseconds) };
}
