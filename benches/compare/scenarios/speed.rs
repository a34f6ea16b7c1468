//! CPU cost, throughput and latency under everyday loads.

use super::take_turns;
use crate::Result;
use crate::chart::{self, Group};
use crate::contender::{Contender, Running};
use crate::load::{DataSet, Load, Sample};
use crate::options::Options;
use crate::report::{grouped, median, print_table, spread};
use crate::testbed::Testbed;

pub const SMALL: DataSet = DataSet { prefix: "key", keys: 100_000, value_size: 64 };
const LARGE: DataSet = DataSet { prefix: "large", keys: 1000, value_size: 16 * 1024 };

const OWN_MISSES: u64 = 500;

pub fn loads() -> [Load; 6] {
    let get = |data: DataSet| format!("GET {}", data.random_key());
    let set = format!("SET {} {}", SMALL.random_key(), SMALL.value());
    let mget = format!("MGET {}", vec![SMALL.random_key(); 20].join(" "));
    [
        ("get", "GET, 50 clients", 50, 1, SMALL, get(SMALL)),
        ("get-p32", "GET, pipeline 32", 50, 32, SMALL, get(SMALL)),
        ("set-p32", "SET, pipeline 32", 50, 32, SMALL, set),
        ("mget", "MGET of 20 keys", 50, 1, SMALL, mget),
        ("get-16k", "GET of 16 KiB", 50, 1, LARGE, get(LARGE)),
        ("one-client", "GET, one client", 1, 1, SMALL, get(SMALL)),
    ]
    .map(|(name, title, clients, pipeline, data, command)| Load {
        name,
        title,
        clients,
        pipeline,
        data,
        command,
    })
}

pub fn run(options: &Options, testbed: &Testbed, contenders: &[Contender]) -> Result<()> {
    if !loads().iter().any(|load| options.wants(load.name)) {
        return Ok(());
    }
    let proxies = contenders.iter().map(|contender| contender.start(testbed));
    let proxies = proxies.collect::<Result<Vec<_>>>()?;
    let (mut rows, mut groups) = (Vec::new(), Vec::new());
    for load in loads() {
        if !options.wants(load.name) {
            continue;
        }
        let samples = measure(options, testbed, &proxies, &load)?;
        let reference = median(samples[0].iter().map(|sample| sample.per_cpu_second));
        let mut bars = Vec::new();
        for (proxy, samples) in proxies.iter().zip(&samples) {
            let efficiency = samples.iter().map(|sample| sample.per_cpu_second);
            bars.push((proxy.name.as_str(), median(efficiency.clone())));
            rows.push([
                load.title.to_owned(),
                proxy.name.clone(),
                grouped(median(efficiency.clone())),
                format!("{:.0}%", 100.0 * spread(efficiency.clone())),
                format!("{:.2}", reference / median(efficiency)),
                grouped(median(samples.iter().map(|sample| sample.per_second))),
                format!("{:.3}", median(samples.iter().map(|sample| sample.p50_ms))),
                format!("{:.3}", median(samples.iter().map(|sample| sample.p99_ms))),
            ]);
        }
        groups.push(Group { title: load.title, bars });
    }
    if let Some(file) = &options.chart {
        std::fs::write(file, chart::draw(&groups))?;
    }
    let header =
        ["Load", "Proxy", "Requests/CPU s", "Spread", "Ratio", "Requests/s", "p50 ms", "p99 ms"];
    print_table(header, 2, &rows);
    println!(
        "\nMedians of {} rounds of about {} s; values are {} bytes unless stated. Spread is the \
         range of requests per CPU second over the rounds. Ratio is {}'s requests per CPU second \
         divided by that row's.",
        options.rounds, options.seconds, SMALL.value_size, proxies[0].name
    );
    Ok(())
}

/// Each proxy's samples.
pub fn measure(
    options: &Options,
    testbed: &Testbed,
    proxies: &[Running],
    load: &Load,
) -> Result<Vec<Vec<Sample>>> {
    proxies.iter().try_for_each(|proxy| load.data.fill(proxy))?;
    let misses = testbed.misses()?;
    let requests = proxies.iter().map(|proxy| load.calibrate(proxy, options.seconds));
    let requests = requests.collect::<Result<Vec<_>>>()?;

    let samples = take_turns(load.title, options.rounds, proxies.len(), |index| {
        load.run(&proxies[index], requests[index], options.seconds)
    })?;
    // slotmux looks for a few keys of its own now and then.
    if testbed.misses()? - misses > OWN_MISSES {
        return Err(format!("{} read keys that do not exist", load.name).into());
    }
    Ok(samples)
}
