//! The user-space instructions that slotmux spends on one request, as callgrind counts them.
//! Other work on the machine affects the count only by changing how many requests share a turn.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::Result;
use crate::contender::Contender;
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

pub fn run(_: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    match Command::new("valgrind").arg("--version").output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            println!("\nThe instructions scenario is skipped: valgrind is not on PATH.");
            return Ok(());
        }
        other => drop(other?),
    }
    let (key, mut rows) = (DATA.random_key(), Vec::new());
    for (name, title, pipelines, command) in [
        ("get", "GET", 20, format!("GET {key}")),
        ("set", "SET", 20, format!("SET {key} {}", DATA.value())),
        ("mget", "MGET of 20 keys", 2, format!("MGET {}", [key.as_str(); 20].join(" "))),
    ] {
        let load = Load { name, title, clients: CLIENTS, pipeline: PIPELINE, data: DATA, command };
        let (requests, mut reference) = (pipelines * CLIENTS * PIPELINE, None);
        for contender in contenders.iter().filter(|contender| contender.is_slotmux()) {
            eprintln!("instructions: {} under {name}", contender.name);
            // Starting, filling, connecting and stopping cost the same in both runs.
            let short = count(testbed, contender, &load, requests)?;
            let long = count(testbed, contender, &load, FACTOR * requests)?;
            let each = (long - short) / ((FACTOR - 1) * requests) as f64;
            let ratio = format!("{:.2}", each / *reference.get_or_insert(each));
            rows.push([title.to_owned(), contender.name.clone(), grouped(each), ratio]);
        }
    }
    print_table(["Request", "Proxy", "Instructions", "Against the first"], 2, &rows);
    Ok(())
}

/// The instructions of all threads, in the whole life of a proxy that serves `requests`.
fn count(testbed: &Testbed, contender: &Contender, load: &Load, requests: u64) -> Result<f64> {
    let profile = NamedTempFile::with_prefix("slotmux-callgrind-")?;
    let proxy = contender.under_callgrind(profile.path()).start(testbed)?;
    DATA.fill(&proxy)?;
    load.run(&proxy, requests, SECONDS)?;
    proxy.stop()?;
    let profile = fs::read_to_string(profile.path())?;
    let total = profile.lines().find_map(|line| line.strip_prefix("summary: "));
    Ok(total.ok_or("callgrind wrote no summary")?.trim().parse()?)
}
