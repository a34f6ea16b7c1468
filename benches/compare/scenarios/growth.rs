//! How the proxy's CPU time per request grows with the load, the cluster and the features in use.

use std::io::Write;

use tempfile::NamedTempFile;

use super::speed::SMALL;
use crate::Result;
use crate::contender::{Contender, Running};
use crate::load::{DataSet, Load};
use crate::options::Options;
use crate::report::{median, print_table};
use crate::testbed::Testbed;

const CERTIFICATES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/config/test_certificates");

/// A proxy under a load. The first case of a comparison is the one that the others are held against.
struct Case<'a> {
    title: &'a str,
    proxy: &'a Running,
    load: Load,
}

fn case<'a>(title: &'a str, proxy: &'a Running, load: Load) -> Case<'a> {
    Case { title, proxy, load }
}

fn load(clients: u64, pipeline: u64, data: DataSet, start: &str, keys: usize) -> Load {
    let command = format!("{start} {}", vec![data.random_key(); keys].join(" "));
    Load { name: "growth", title: "growth", clients, pipeline, data, command }
}

fn start(testbed: &Testbed, yaml: &str, adjust: impl FnOnce(&mut Contender)) -> Result<Running> {
    let (mut file, mut contender) = (NamedTempFile::new()?, Contender::this_build());
    file.write_all(yaml.as_bytes())?;
    contender.args = vec!["--config".into(), file.path().display().to_string()];
    adjust(&mut contender);
    contender.start(testbed)
}

pub fn run(options: &Options, testbed: &Testbed, _: &[Contender]) -> Result<()> {
    let with = |yaml: &str| start(testbed, yaml, |_| {});
    let (plain, mut rows) = (with("")?, Vec::new());
    let mut compare = |cases: &[Case<'_>]| compare(options, cases).map(|more| rows.extend(more));
    let single = |flags: &str| load(50, 1, SMALL, &format!("{flags}GET"), 1);
    let pipelined = |flags: &str| load(50, 32, SMALL, &format!("{flags}GET"), 1);
    SMALL.fill(&plain)?;

    let tls =
        format!("{{cert_file: {CERTIFICATES}/proxy.crt, key_file: {CERTIFICATES}/proxy.key}}");
    let encrypted = start(testbed, &format!("clients: {{tls: {tls}}}"), |it| it.serves_tls = true)?;
    let two_workers = start(testbed, "", |it| it.workers = 2)?;
    let unbatched = with("batch_interval: 0s")?;
    let large_testbed = Testbed::start(30)?;
    let wide = start(&large_testbed, "", |_| {})?;
    SMALL.fill(&wide)?;
    compare(&[
        case("GET, 50 clients", &plain, single("")),
        case("… 500 clients", &plain, load(500, 1, SMALL, "GET", 1)),
        case("… `batch_interval: 0s`", &unbatched, single("")),
        case("… 30 masters", &wide, single("")),
        case("… two workers", &two_workers, single("")),
        case("… TLS", &encrypted, single("--tls --insecure ")),
        case("… a connection for each request", &plain, single("-k 0 ")),
    ])?;

    let pinned = with("keyspace: {pins: [{name: bench, prefixes: ['key:']}]}")?;
    SMALL.fill(&pinned)?;
    let modes = ["off", "copies", "cache"].map(|mode| with(&format!("hot_keys: {{mode: {mode}}}")));
    let [off, copies, cache] = modes;
    let (off, copies, cache) = (off?, copies?, cache?);
    compare(&[
        case("GET, pipeline 32", &plain, pipelined("")),
        case("… 30 masters", &wide, pipelined("")),
        case("… two workers", &two_workers, pipelined("")),
        case("… TLS", &encrypted, pipelined("--tls --insecure ")),
        case("… keys in a pin", &pinned, pipelined("")),
        case("… hot keys `off`", &off, pipelined("")),
        case("… hot keys `copies`, none hot", &copies, pipelined("")),
        case("… hot keys `cache`, none hot", &cache, pipelined("")),
    ])?;

    // The gossip of thirty nodes would slow the other cases down.
    drop((wide, large_testbed));

    let mget = |keys| load(50, 1, SMALL, "MGET", keys);
    compare(&[
        case("MGET of 20 keys", &plain, mget(20)),
        case("… 200 keys", &plain, mget(200)),
        case("… 2,000 keys", &plain, mget(2000)),
    ])?;

    // One pair on each side of the size of a worker's read buffer.
    let sizes = [("a", 10), ("b", 100), ("c", 200), ("d", 2000)];
    let sets = sizes.map(|(prefix, size)| DataSet { prefix, keys: 50, value_size: size * 1000 });
    sets.iter().try_for_each(|data| data.fill(&plain))?;
    let [small, medium, large, huge] = sets.map(|data| load(50, 1, data, "GET", 1));
    compare(&[case("GET of 10 kB", &plain, small), case("… 100 kB", &plain, medium)])?;
    compare(&[case("GET of 200 kB", &plain, large), case("… 2 MB", &plain, huge)])?;

    print_table(["Load", "Proxy CPU per request, µs", "Ratio"], 1, &rows);
    println!(
        "\nMedians of {} interleaved rounds. Ratio is to the nearest row without `…`.",
        options.rounds
    );
    Ok(())
}

fn compare(options: &Options, cases: &[Case<'_>]) -> Result<Vec<[String; 3]>> {
    let seconds = options.seconds;
    let requests = cases.iter().map(|case| case.load.calibrate(case.proxy, seconds));
    let requests = requests.collect::<Result<Vec<_>>>()?;
    let mut costs = vec![Vec::new(); cases.len()];
    for round in 1..=options.rounds {
        eprintln!("{}: round {round} of {}", cases[0].title, options.rounds);
        for ((case, requests), costs) in cases.iter().zip(&requests).zip(&mut costs) {
            costs.push(1e6 / case.load.run(case.proxy, *requests, seconds)?.per_cpu_second);
        }
    }
    let costs: Vec<_> = costs.into_iter().map(median).collect();
    let row = |(case, cost): (&Case<'_>, &f64)| {
        [case.title.to_owned(), format!("{cost:.2}"), format!("{:.2}", cost / costs[0])]
    };
    Ok(cases.iter().zip(&costs).map(row).collect())
}
