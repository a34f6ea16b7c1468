//! INFO: the oldest master's text, with figures summed over the masters and the cluster left out.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::census::{self, Census};
use super::{Context, inspector};
use crate::cluster::{Node, Unit, info_field};
use crate::resp::{Reply, Request, RespWrite};

/// Libraries ask for INFO when they connect, so a master that is silent is left out, not awaited.
const PATIENCE: Duration = Duration::from_secs(2);

/// Fields that say what kind of server this is.
const STANDALONE: [(&str, &str); 7] = [
    ("redis_mode", "standalone"),
    ("server_mode", "standalone"),
    ("cluster_enabled", "0"),
    ("role", "master"),
    ("connected_slaves", "0"),
    ("loading", "0"),
    ("async_loading", "0"),
];

struct Report {
    text: String,
    census: Census,
}

/// `own_fields` replace the masters' fields of the same names.
pub async fn info(
    context: &Context,
    request: Request<'_>,
    own_fields: &[(&str, String)],
) -> Result<Reply, Reply> {
    let args: Vec<_> = request.args().collect();
    // The second section gives the version, by which the text to start from is chosen.
    let unit = Unit::transaction([Unit::read(&args), Unit::read(&["INFO", "server"])]);
    let mut masters = context.cluster().masters();
    masters.retain(|master| !master.is_written_off());
    let answers =
        join_all(masters.iter().map(|master| timeout(PATIENCE, report(context, master, &unit))))
            .await;
    let mut reports: Vec<_> = answers.into_iter().flatten().flatten().collect();
    if reports.is_empty() {
        let reply =
            inspector(context).try_run(context.cluster().any_slot(), &Unit::read(&args)).await?;
        reports.push((Vec::new(), Report { text: reply.text(), census: Census::default() }));
    }
    reports.sort_by(|(left, _), (right, _)| left.cmp(right));
    let reports: Vec<_> = reports.into_iter().map(|(_, report)| report).collect();
    let text = merge(context, &reports, own_fields);
    Ok(Reply::build(|out| out.put_text(context.protocol(), text.as_bytes())))
}

async fn report(
    context: &Context,
    master: &Rc<Node>,
    unit: &Unit,
) -> Result<(Vec<u32>, Report), Reply> {
    let mut texts =
        inspector(context).try_ask(master, unit).await?.elements().map(|text| text.text());
    let (text, server) = (texts.next().unwrap_or_default(), texts.next().unwrap_or_default());
    let versions = ["redis_version", "valkey_version"].map(|name| info_field(&server, name));
    let version =
        versions.iter().flatten().flat_map(|it| it.split('.')).flat_map(str::parse).collect();
    let census = match keyspace_figures(&text).next() {
        Some((_, total)) => census::take(context, master, total as u64).await?,
        None => Census::default(),
    };
    Ok((version, Report { text, census }))
}

fn merge(context: &Context, reports: &[Report], own_fields: &[(&str, String)]) -> String {
    let mut sums = HashMap::<&str, f64>::new();
    for (name, value) in
        reports.iter().flat_map(|it| it.text.lines()).filter_map(|it| it.split_once(':'))
    {
        if let Ok(value) = value.parse::<f64>() {
            *sums.entry(name).or_default() += value;
        }
    }
    let (mut merged, mut section) = (String::new(), "");
    for line in reports[0].text.lines() {
        let Some((name, value)) = line.split_once(':') else {
            section = line.strip_prefix("# ").unwrap_or(section);
            merged += &format!("{line}\r\n");
            match line {
                "# Server" => {
                    merged += concat!("slotmux_version:", env!("CARGO_PKG_VERSION"), "\r\n")
                }
                "# Keyspace" => write_keyspace(reports, &mut merged),
                "# Commandstats" => write_commands(context, &mut merged),
                _ => {}
            }
            continue;
        };
        let own = own_fields.iter().map(|(name, value)| (*name, value.as_str())).chain(STANDALONE);
        let value = match (own.into_iter().find(|(own, _)| *own == name), section) {
            (Some((_, own)), _) => own.to_owned(),
            (_, "Keyspace" | "Commandstats" | "Errorstats" | "Latencystats" | "Keysizes") => {
                continue;
            }
            (_, "Replication") if value.starts_with("ip=") => continue,
            _ if name.starts_with("cluster_") || section.starts_with("Cluster") => continue,
            (_, "Memory" | "Stats" | "CPU") => {
                summed(name, value, &sums).unwrap_or_else(|| value.into())
            }
            _ => value.into(),
        };
        merged += &format!("{name}:{value}\r\n");
    }
    merged
}

/// `None` for a ratio or a word, of which the first master's stands for all.
fn summed(name: &str, first: &str, sums: &HashMap<&str, f64>) -> Option<String> {
    if let Some(name) = name.strip_suffix("_human") {
        let bytes = *sums.get(name)?;
        let power = (bytes.max(1.0).log2() as usize / 10).min(5);
        let (scaled, unit) = (bytes / 1024f64.powi(power as i32), &"BKMGTP"[power..=power]);
        return Some(format!("{scaled:.0$}{unit}", if power == 0 { 0 } else { 2 }));
    }
    let decimals = first.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let adds_up = !["ratio", "perc", "latest_", "_time_us"].iter().any(|word| name.contains(word));
    sums.get(name).filter(|_| adds_up).map(|sum| format!("{sum:.decimals$}"))
}

/// The figures of a node's only database, `keys` first.
fn keyspace_figures(text: &str) -> impl Iterator<Item = (&str, f64)> {
    let figures = info_field(text, "db0").unwrap_or_default().split(',');
    figures
        .filter_map(|figure| figure.split_once('='))
        .filter_map(|(name, value)| Some((name, value.parse().ok()?)))
}

/// A master's other figures are shared out among the databases by their keys.
fn write_keyspace(reports: &[Report], out: &mut String) {
    let mut databases = BTreeMap::<u32, Vec<(&str, f64)>>::new();
    for Report { text, census } in reports {
        let visible: f64 = census.databases.values().sum();
        for (db, keys) in &census.databases {
            let sums = databases.entry(*db).or_default();
            for (name, value) in keyspace_figures(text) {
                let share = match name {
                    "keys" => *keys,
                    "avg_ttl" => value * keys,
                    "expires" => (value - census.own as f64).max(0.0) * keys / visible,
                    _ => value * keys / visible,
                };
                match sums.iter_mut().find(|(summed, _)| *summed == name) {
                    Some((_, sum)) => *sum += share,
                    None => sums.push((name, share)),
                }
            }
        }
    }
    for (db, sums) in databases {
        let keys = sums.first().map_or(1.0, |(_, keys)| *keys);
        let figures = sums.iter().map(|&(name, sum)| {
            format!("{name}={:.0}", if name == "avg_ttl" { sum / keys } else { sum })
        });
        *out += &format!("db{db}:{}\r\n", figures.collect::<Vec<_>>().join(","));
    }
}

fn write_commands(context: &Context, out: &mut String) {
    for (name, timing) in context.services().discovery.metrics.commands.totals() {
        let (calls, micros, failed) = (timing.requests(), timing.micros(), timing.errors());
        let mean = micros as f64 / calls.max(1) as f64;
        // Writing to a string cannot fail.
        let _ = write!(
            out,
            "cmdstat_{name}:calls={calls},usec={micros},usec_per_call={mean:.2},rejected_calls=0,failed_calls={failed}\r\n"
        );
    }
}
