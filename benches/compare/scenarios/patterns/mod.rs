//! What applications send besides GET and SET, from one client, beside a standalone server.

mod distance;
mod loads;

use std::io::Write;
use std::time::{Duration, Instant};

use slotmux::demo::Server;
use slotmux::resp::RespWrite;
use tempfile::NamedTempFile;

pub use self::distance::move_away;
pub use self::loads::ALL;
use self::loads::{Exchange, PIN, Pattern};
use super::take_turns;
use crate::contender::{Contender, Running, connect};
use crate::options::Options;
use crate::replies::Replies;
use crate::report::{grouped, median, print_table, spread};
use crate::testbed::Testbed;
use crate::{Result, machine};

/// A connection to a standalone server or to a proxy.
struct Target<'a> {
    replies: Replies,
    proxy: Option<Running>,
    servers: &'a [Server],
}

/// Microseconds for one round.
struct Sample {
    time: f64,
    node_cpu: f64,
    proxy_cpu: f64,
}

/// An exchange as it is sent, and its number of replies.
type Encoded = (Vec<u8>, usize);

pub fn run(options: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    let mut rows = Vec::new();
    for pattern in ALL.iter().filter(|it| options.wants(it.name)) {
        let is_far = !pattern.distance.is_zero();
        let needs_own = is_far || pattern.masters != testbed.cluster.nodes().len();
        let own = needs_own.then(|| Testbed::start(pattern.masters)).transpose()?;
        let testbed = own.as_ref().unwrap_or(testbed);
        if is_far {
            distance::move_away(&testbed.cluster, pattern.distance)?;
        }
        let mut targets = targets(pattern, testbed, contenders)?;
        let round = Vec::from_iter((pattern.round)().iter().map(encode));
        let length = Duration::try_from_secs_f64(options.seconds / 3.0)?;
        for target in &mut targets {
            target.exchange(&encode(&(pattern.prepare)()))?;
            target.measure(&round, length / 4)?;
        }
        let samples = take_turns(pattern.title, options.rounds, targets.len(), |index| {
            targets[index].measure(&round, length)
        })?;
        let of = |index: usize, field: fn(&Sample) -> f64| median(samples[index].iter().map(field));
        for (index, target) in targets.iter().enumerate() {
            let ratio = |field| format!("{:.2}", of(index, field) / of(0, field));
            rows.push([
                pattern.title.to_owned(),
                target.proxy.as_ref().map_or("standalone", |it| &it.name).to_owned(),
                grouped(of(index, |it| it.time)),
                format!("{:.0}%", 100.0 * spread(samples[index].iter().map(|it| it.time))),
                ratio(|it| it.time),
                grouped(of(index, |it| it.node_cpu)),
                ratio(|it| it.node_cpu),
                grouped(of(index, |it| it.proxy_cpu)),
            ]);
        }
    }
    if !rows.is_empty() {
        let header = [
            "Load",
            "Through",
            "Time, us",
            "Spread",
            "Ratio",
            "Node CPU, us",
            "Ratio",
            "Proxy CPU, us",
        ];
        print_table(header, 2, &rows);
        println!("\nFigures are for one pass of the load. Ratios are to the standalone server.");
    }
    Ok(())
}

/// The standalone server comes first.
fn targets<'a>(
    pattern: &Pattern,
    testbed: &'a Testbed,
    contenders: &[Contender],
) -> Result<Vec<Target<'a>>> {
    let servers = &testbed.standalones[..1];
    let address = match pattern.distance {
        Duration::ZERO => servers[0].address(),
        distance => distance::relay(servers[0].address(), distance)?,
    };
    let replies = Replies::new(connect(address.into())?);
    let mut targets = vec![Target { replies, proxy: None, servers }];
    let mut config = NamedTempFile::with_prefix("slotmux-bench-")?;
    config.write_all(PIN.as_bytes())?;
    let suits = |it: &&Contender| it.is_slotmux() || it.is_predixy() && pattern.suits_predixy;
    for mut contender in contenders.iter().filter(suits).cloned() {
        if pattern.is_pinned {
            contender.args.push(format!("--config={}", config.path().display()));
        }
        let proxy = contender.start(testbed)?;
        let (replies, servers) = (Replies::new(proxy.connect()?), testbed.cluster.nodes());
        targets.push(Target { replies, proxy: Some(proxy), servers });
    }
    Ok(targets)
}

fn encode(exchange: &Exchange) -> Encoded {
    let mut bytes = Vec::new();
    exchange.iter().for_each(|command| bytes.put_strings(command));
    (bytes, exchange.len())
}

impl Target<'_> {
    fn exchange(&mut self, (requests, count): &Encoded) -> Result<()> {
        self.replies.socket.write_all(requests)?;
        let mut missing = *count;
        while missing > 0 {
            missing -= self.replies.read()?;
        }
        Ok(())
    }

    fn measure(&mut self, round: &[Encoded], length: Duration) -> Result<Sample> {
        let (before, began, mut rounds) = (self.cpu_times()?, Instant::now(), 0.0);
        while rounds == 0.0 || began.elapsed() < length {
            round.iter().try_for_each(|exchange| self.exchange(exchange))?;
            rounds += 1.0;
        }
        let (time, after) = (began.elapsed(), self.cpu_times()?);
        let [time, node_cpu, proxy_cpu] =
            [time, after.0 - before.0, after.1.saturating_sub(before.1)]
                .map(|it| it.as_secs_f64() * 1e6 / rounds);
        Ok(Sample { time, node_cpu, proxy_cpu })
    }

    /// Of the servers, and of the proxy.
    fn cpu_times(&self) -> Result<(Duration, Duration)> {
        let nodes = self.servers.iter().map(|it| machine::cpu_time(it.pid()));
        let proxy = self.proxy.iter().map(|it| machine::cpu_time(it.pid()));
        Ok((nodes.sum::<Result<_>>()?, proxy.sum::<Result<_>>()?))
    }
}
