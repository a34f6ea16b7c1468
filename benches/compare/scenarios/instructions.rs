//! The user-space instructions that slotmux spends on one request, as callgrind counts them.
//! Other work on the machine affects the count only by changing how many requests share a turn.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use tempfile::NamedTempFile;

use super::atomic;
use crate::Result;
use crate::contender::{Contender, Running};
use crate::load::{DataSet, Load};
use crate::options::Options;
use crate::report::{grouped, print_table};
use crate::testbed::Testbed;

/// Enough keys that none is hot.
const DATA: DataSet = DataSet { prefix: "key", keys: 2000, value_size: 64 };
/// Enough to keep the proxy saturated, so that its batches are of a steady size.
const CLIENTS: u64 = 50;
const PIPELINE: u64 = 32;
/// The longer run is this many times the shorter.
const FACTOR: u64 = 10;
/// Bounds a run under valgrind, which is some fifty times slower than one without.
const SECONDS: f64 = 60.0;

type Start = fn(&Testbed, &Contender) -> Result<Running>;

pub fn run(_: &Options, _: &Testbed, contenders: &[Contender]) -> Result<()> {
    match Command::new("valgrind").arg("--version").output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            println!("\nThe instructions scenario is skipped: valgrind is not on PATH.");
            return Ok(());
        }
        other => drop(other?),
    }
    let (own, as_it_is): (_, Start) = (Contender::this_build(), |testbed, it| it.start(testbed));
    let builds = contenders.iter().filter(|contender| contender.is_slotmux());
    let mut proxies = Vec::from_iter(builds.map(|it| (&it.name[..], it, as_it_is)));
    proxies.push(("slotmux, with other keys atomic", &own, atomic::start));
    let (key, mut rows) = (DATA.random_key(), Vec::new());
    for (name, title, pipelines, command) in [
        ("get", "GET", 20, format!("GET {key}")),
        ("set", "SET", 20, format!("SET {key} {}", DATA.value())),
        ("mget", "MGET of 20 keys", 2, format!("MGET {}", [key.as_str(); 20].join(" "))),
    ] {
        let load = Load { name, title, clients: CLIENTS, pipeline: PIPELINE, data: DATA, command };
        let (requests, mut reference) = (pipelines * CLIENTS * PIPELINE, None);
        for &(proxy, contender, start) in &proxies {
            eprintln!("instructions: {proxy} under {name}");
            // Starting, filling, connecting and stopping cost the same in both runs.
            let short = count(contender, start, &load, requests)?;
            let long = count(contender, start, &load, FACTOR * requests)?;
            let each = (long - short) / ((FACTOR - 1) * requests) as f64;
            let ratio = format!("{:.2}", each / *reference.get_or_insert(each));
            rows.push([title.to_owned(), proxy.to_owned(), grouped(each), ratio]);
        }
    }
    print_table(["Request", "Proxy", "Instructions", "Against the first"], 2, &rows);
    Ok(())
}

/// The instructions of all threads, in the whole life of a proxy that serves `requests`.
fn count(contender: &Contender, start: Start, load: &Load, requests: u64) -> Result<f64> {
    // On a cluster that others have used, it would also clear up after them.
    let testbed = &Testbed::start(3)?;
    let profile = NamedTempFile::with_prefix("slotmux-callgrind-")?;
    let proxy = start(testbed, &contender.under_callgrind(profile.path()))?;
    DATA.fill(&proxy)?;
    load.run(&proxy, requests, SECONDS)?;
    proxy.stop()?;
    let profile = fs::read_to_string(profile.path())?;
    let total = profile.lines().find_map(|line| line.strip_prefix("summary: "));
    Ok(total.ok_or("callgrind wrote no summary")?.trim().parse()?)
}
