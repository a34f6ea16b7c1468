//! INFO: the oldest master's text, with figures summed over the masters and the cluster left out.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::timeout;

use super::count::KeyStats;
use super::walk::read_from;
use super::{keyspace, latency};
use crate::cluster::{Node, Query, info_field};
use crate::execute::Context;
use crate::resp::{Reply, Request, RespWrite};

/// Libraries ask for INFO when they connect, so a master that is silent is not awaited for long.
const PATIENCE: Duration = Duration::from_secs(2);

/// The sections that are summed over the masters, or counted on them.
const SUMMED: [&str; 4] = ["memory", "stats", "cpu", "keyspace"];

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

/// `own_fields` replace the masters' fields of the same names.
pub async fn info(
    context: &Context,
    request: Request<'_>,
    own_fields: &[(&str, String)],
) -> Result<Reply, Reply> {
    let query = Query::read(&Vec::from_iter(request.args()));
    let is_named = |section| (1..request.arg_count()).any(|index| request.is(index, section));
    // A client that asks for nothing but sums is better served by a wait or an error than by none.
    let insists = request.arg_count() > 1
        && (1..request.arg_count()).all(|index| SUMMED.iter().any(|it| request.is(index, it)));
    let masters = match insists {
        true => context.cluster().survey().await?.masters,
        false => context.cluster().masters(),
    };
    let answers = join_all(masters.iter().map(|it| report(context, it, &query, insists))).await;
    let (mut reports, mut silent) = (Vec::new(), Vec::new());
    for (master, answer) in masters.into_iter().zip(answers) {
        match answer {
            Some((text, stats)) => reports.push((text, (master, stats))),
            None => silent.push(master),
        }
    }
    reports.sort_by_cached_key(|(_, (_, stats))| version_of(&stats.info));
    let (mut texts, masters): (Vec<_>, Vec<_>) = reports.into_iter().unzip();
    if texts.is_empty() {
        texts.push(context.plain_gateway().try_run_anywhere(&query).await?.text());
    }
    if let Some(master) = silent.first().filter(|_| insists || is_named("keyspace")) {
        return Err(Reply::refusal(format!("node {} is unavailable", master.address)));
    }

    let is_whole = silent.is_empty() && !masters.is_empty();
    let mut notes = format!("slotmux_version:{}\r\n", env!("CARGO_PKG_VERSION"));
    if !is_whole {
        notes += &format!("slotmux_silent_masters:{}\r\n", silent.len());
    }
    let mut databases = String::new();
    if texts[0].contains("# Keyspace") {
        let section = match is_whole {
            true => keyspace::section(context, &masters, is_named("keyspace")).await?,
            false => keyspace::last_section(context),
        };
        match section {
            Some((lines, age)) => {
                databases = lines;
                notes.extend(age.map(|age| format!("slotmux_keyspace_age_seconds:{age}\r\n")));
            }
            None => notes += "slotmux_keyspace_unknown:1\r\n",
        }
    }
    let own_lines = |section: &str| match section {
        "Server" => Some(notes.clone()),
        "Keyspace" => Some(databases.clone()),
        "Commandstats" => Some(commands(context)),
        "Errorstats" => Some(errors(context)),
        "Latencystats" => Some(latency::percentiles(context)),
        _ => None,
    };
    let text = merge(&texts, is_whole, own_fields, own_lines);
    Ok(Reply::build(|out| out.put_text(context.protocol(), text.as_bytes())))
}

async fn report(
    context: &Context,
    master: &Rc<Node>,
    query: &Query,
    insists: bool,
) -> Option<(String, KeyStats)> {
    if master.is_written_off() && !insists {
        return None;
    }
    let gateway = context.plain_gateway();
    let answers = join(read_from(&gateway, master, query), KeyStats::of(&gateway, master));
    let (text, stats) =
        if insists { answers.await } else { timeout(PATIENCE, answers).await.ok()? };
    Some((text.ok()?.into_result().ok()?.text(), stats?))
}

fn version_of(info: &str) -> Vec<u32> {
    let versions = ["redis_version", "valkey_version"].map(|name| info_field(info, name));
    versions.iter().flatten().flat_map(|it| it.split('.')).flat_map(str::parse).collect()
}

/// Unless the texts are those of all masters, sums are left out: they would be too low.
fn merge(
    texts: &[String],
    is_whole: bool,
    own_fields: &[(&str, String)],
    own_lines: impl Fn(&str) -> Option<String>,
) -> String {
    let mut values = HashMap::<&str, Vec<&str>>::new();
    for (name, value) in texts.iter().flat_map(|it| it.lines()).filter_map(|it| it.split_once(':'))
    {
        values.entry(name).or_default().push(value);
    }
    let (mut merged, mut section) = (String::new(), "");
    for line in texts[0].lines() {
        let Some((name, value)) = line.split_once(':') else {
            merged += &format!("{line}\r\n");
            if let Some(heading) = line.strip_prefix("# ") {
                section = heading;
                merged.extend(own_lines(heading));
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
            (_, "Memory" | "Stats" | "CPU") => match summed(name, value, &values) {
                Some(_) if !is_whole => continue,
                sum => sum.unwrap_or_else(|| value.into()),
            },
            (_, "Persistence") => worst(name, &values).unwrap_or_else(|| value.into()),
            _ => value.into(),
        };
        merged += &format!("{name}:{value}\r\n");
    }
    merged
}

/// The fields by which one tells whether the data is safe on disk.
fn worst(name: &str, values: &HashMap<&str, Vec<&str>>) -> Option<String> {
    let values = values.get(name)?.iter();
    let numbers = values.clone().filter_map(|value| value.parse::<i64>().ok());
    let number = match name {
        "rdb_changes_since_last_save" => numbers.reduce(i64::saturating_add),
        "rdb_last_save_time" | "aof_enabled" => numbers.min(),
        _ if name.ends_with("_in_progress") || name.ends_with("_failures") => numbers.max(),
        _ if name.ends_with("_status") => {
            return values.copied().find(|value| *value != "ok").map(Into::into);
        }
        _ => None,
    };
    number.map(|number| number.to_string())
}

/// `None` for a ratio or a word, of which the first master's stands for all.
fn summed(name: &str, first: &str, values: &HashMap<&str, Vec<&str>>) -> Option<String> {
    let sum = |name| values.get(name)?.iter().map(|it| it.parse::<f64>().ok()).sum::<Option<f64>>();
    if let Some(name) = name.strip_suffix("_human") {
        let bytes = sum(name)?;
        let power = (bytes.max(1.0).log2() as usize / 10).min(5);
        let (scaled, unit) = (bytes / 1024f64.powi(power as i32), &"BKMGTP"[power..=power]);
        return Some(format!("{scaled:.0$}{unit}", if power == 0 { 0 } else { 2 }));
    }
    let decimals = first.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let adds_up =
        !["_ratio", "perc", "latest_", "_time_us", "_ms_max"].iter().any(|it| name.contains(it))
            && name != "avg_pipeline_length";
    sum(name).filter(|_| adds_up).map(|sum| format!("{sum:.decimals$}"))
}

fn commands(context: &Context) -> String {
    let timings = context.services().discovery.metrics.commands.since_reset();
    let lines = timings.iter().map(|(name, timing)| {
        let (calls, micros, failed) = (timing.requests(), timing.micros(), timing.errors());
        let mean = micros as f64 / calls as f64;
        format!(
            "cmdstat_{name}:calls={calls},usec={micros},usec_per_call={mean:.2},rejected_calls=0,failed_calls={failed}\r\n"
        )
    });
    lines.collect()
}

fn errors(context: &Context) -> String {
    let counts = context.services().discovery.metrics.errors.counts();
    counts.iter().map(|(code, count)| format!("errorstat_{code}:count={count}\r\n")).collect()
}
