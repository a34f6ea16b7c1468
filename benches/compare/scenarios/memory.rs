//! Resident memory of an idle proxy, and what each idle client adds.

use std::thread;
use std::time::Duration;

use crate::contender::{Contender, Running};
use crate::options::Options;
use crate::report::print_table;
use crate::testbed::Testbed;
use crate::{Result, machine};

/// Fits under the common limit of 1024 open files.
const CLIENTS: u32 = 900;
/// Lets a proxy that frees buffers on a timer do so.
const SETTLING_TIME: Duration = Duration::from_millis(1500);

pub fn run(_: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    let mut rows = Vec::new();
    for contender in contenders {
        let proxy = contender.start(testbed)?;
        let (resident, own) = settled_kib(&proxy)?;
        // What the first requests set up, such as links and read buffers, is no cost of each client.
        drop(proxy.set_keys(&Vec::from_iter((0..CLIENTS).map(|n| format!("client:{n}"))), "x")?);
        let before = settled_kib(&proxy)?.1;
        // One request each, as a proxy may allocate a client's buffers at first use.
        let clients = (0..CLIENTS).map(|n| proxy.set_keys(&[format!("client:{n}")], "x"));
        let _clients = clients.collect::<Result<Vec<_>>>()?;
        let per_client = (settled_kib(&proxy)?.1 - before) / f64::from(CLIENTS);
        let figures = [resident / 1024.0, own / 1024.0, per_client].map(|it| format!("{it:.1}"));
        let [resident, own, per_client] = figures;
        rows.push([proxy.name, resident, own, per_client]);
    }
    print_table(["Proxy", "Idle RSS, MiB", "Anonymous, MiB", "Per idle client, KiB"], 1, &rows);
    Ok(())
}

/// Resident, and anonymous. Code that the first client has paged in is no cost of each client.
fn settled_kib(proxy: &Running) -> Result<(f64, f64)> {
    thread::sleep(SETTLING_TIME);
    Ok((machine::resident_kib(proxy.pid())?, machine::anonymous_kib(proxy.pid())?))
}
