//! What `keyspace.atomic` costs: the nodes' CPU, round trips, and the rate under contention.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use super::paced::Client;
use super::patterns::move_away;
use super::take_turns;
use crate::contender::{Contender, Running};
use crate::options::Options;
use crate::report::{grouped, median, print_table};
use crate::testbed::Testbed;
use crate::{Result, machine};

const SETTINGS: &str = "keyspace: {atomic: [{prefixes: ['account:']}]}\ncluster: {refresh: 500ms}";
const TRANSFER: &str = "if redis.call('decrby', KEYS[1], ARGV[1]) < -1e15 then return 0 end \
    redis.call('incrby', KEYS[2], ARGV[1]) return 1";
/// Long enough for all else to vanish beside it.
const DISTANCE: Duration = Duration::from_millis(20);
const PIPELINE: usize = 50;
const CLIENTS: usize = 16;

type Transfer = fn(&mut Client, &str, &str) -> io::Result<()>;
const TRANSFERS: [(&str, Transfer); 2] = [
    ("MULTI", |client, from, to| {
        let commands: [&[&str]; 4] =
            [&["MULTI"], &["DECRBY", from, "1"], &["INCRBY", to, "1"], &["EXEC"]];
        client.pipeline(commands).map(drop)
    }),
    ("Script", |client, from, to| {
        client.pipeline([["EVAL", TRANSFER, "2", from, to, "1"]]).map(drop)
    }),
];

pub fn run(options: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let length = Duration::try_from_secs_f64(options.seconds)?;
    let own = Contender::this_build();
    let proxies = [start(testbed, &own)?, start(testbed, &own)?];
    plain_commands(testbed, &proxies[0], options.rounds, length)?;
    let far = Testbed::start(3)?;
    move_away(&far.cluster, DISTANCE)?;
    let far_proxy = start(&far, &own)?;
    let mut client = Client::connect(far_proxy.address())?;
    let get = time(|| client.pipeline([["INCR", "cache:1"]]).map(drop))?;
    let plain = time(|| client.pipeline([["INCR", "account:1"]]).map(drop))?;
    let mut rows =
        vec![["INCR".into(), format!("{:.1}", plain / get), String::new(), String::new()]];
    for (name, transfer) in TRANSFERS {
        let trips = time(|| transfer(&mut client, "account:1", "account:2"))? / get;
        let [apart, contended] = [CLIENTS, 1].map(|pairs| rate(&proxies, transfer, pairs, length));
        rows.push([name.into(), format!("{trips:.1}"), grouped(apart?), grouped(contended?)]);
    }
    print_table(
        ["Command", "Round trips", "A second, a pair each", "A second, one pair"],
        1,
        &rows,
    );
    println!("\nThe rates are those of {CLIENTS} clients through two proxies.");
    Ok(())
}

/// With the keys under `account:` atomic. Returns when that is in force.
pub fn start(testbed: &Testbed, contender: &Contender) -> Result<Running> {
    let (mut config, mut contender) = (tempfile::NamedTempFile::new()?, contender.clone());
    config.write_all(SETTINGS.as_bytes())?;
    contender.args.push(format!("--config={}", config.path().display()));
    let (proxy, began) = (contender.start(testbed)?, Instant::now());
    let mut client = Client::connect(proxy.address())?;
    // The entries of earlier scenarios' proxies must lapse first.
    while let Err(error) = TRANSFERS[1].1(&mut client, "account:1", "account:2") {
        if began.elapsed() > Duration::from_secs(60) {
            return Err(error.into());
        }
        thread::sleep(Duration::from_millis(100));
    }
    Ok(proxy)
}

/// The median, in seconds.
fn time(mut step: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let once = |_| {
        thread::sleep(2 * DISTANCE);
        let began = Instant::now();
        step().map(|()| began.elapsed().as_secs_f64())
    };
    Ok(median((0..9).map(once).collect::<io::Result<Vec<_>>>()?))
}

fn plain_commands(testbed: &Testbed, proxy: &Running, rounds: u16, length: Duration) -> Result<()> {
    let (mut client, mut rows) = (Client::connect(proxy.address())?, Vec::new());
    let cpu = || {
        testbed
            .cluster
            .nodes()
            .iter()
            .map(|it| machine::cpu_time(it.pid()))
            .sum::<Result<Duration>>()
    };
    for (name, count) in [("SET", PIPELINE), ("GET", PIPELINE), ("SET", 1), ("GET", 1)] {
        let mut micros = |prefix: &str| {
            let keys = Vec::from_iter((0..count).map(|number| format!("{prefix}:plain:{number}")));
            let words = if name == "SET" { 3 } else { 2 };
            let commands =
                Vec::from_iter(keys.iter().map(|key| [name, key, "value"][..words].to_vec()));
            let (before, began, mut sent) = (cpu()?, Instant::now(), 0);
            while began.elapsed() < length / 4 {
                sent += client.pipeline(&commands)?.len();
            }
            Result::Ok((cpu()? - before).as_secs_f64() * 1e6 / sent as f64)
        };
        let samples = take_turns(name, rounds, 2, |index| micros(["visitor", "account"][index]))?;
        let [other, covered] = [0, 1].map(|index| median(samples[index].iter().copied()));
        let figures = [other, covered, covered / other].map(|it| format!("{it:.1}"));
        let [other, covered, ratio] = figures;
        rows.push([format!("{name}, pipeline {count}"), other, covered, ratio]);
    }
    print_table(["Command", "Node CPU, us", "If covered", "Ratio"], 1, &rows);
    Ok(())
}

fn rate(proxies: &[Running], transfer: Transfer, pairs: usize, length: Duration) -> Result<f64> {
    let (addresses, began) = (Vec::from_iter(proxies.iter().map(Running::address)), Instant::now());
    let work = |number: usize| {
        let (mut client, mut count) = (Client::connect(addresses[number % addresses.len()])?, 0);
        let [from, to] = ["from", "to"].map(|end| format!("account:{end}:{}", number % pairs));
        while began.elapsed() < length {
            transfer(&mut client, &from, &to)?;
            count += 1;
        }
        io::Result::Ok(count)
    };
    let total = thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|number| scope.spawn(move || work(number))));
        clients
            .into_iter()
            .map(|it| it.join().expect("a client does not panic"))
            .sum::<io::Result<u32>>()
    });
    Ok(f64::from(total?) / began.elapsed().as_secs_f64())
}
