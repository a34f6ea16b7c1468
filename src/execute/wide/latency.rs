//! LATENCY. Its events are the masters' own; its histograms are of this proxy's requests.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::Query;
use crate::command::{Call, Latency};
use crate::execute::Context;
use crate::resp::{Reply, Request, RespWrite};

/// How many samples of an event a server keeps.
const SAMPLES: usize = 160;

pub async fn answer(context: &Context, report: Latency, call: &Call) -> Result<Reply, Reply> {
    let request = call.view();
    if report == Latency::Histogram {
        // A node says whether the user may ask.
        let question = Query::read(&["LATENCY", "HISTOGRAM", ""]);
        context.gateway.try_run_anywhere(&question).await?;
        return Ok(histograms(context, request));
    }
    let query = Query::repeating(call);
    if report == Latency::Text {
        let replies = context.gateway.on_masters(&query).await?;
        return reports(context, replies.into_iter().map(|(_, reply)| reply).collect());
    }
    let replies = context.gateway.try_on_masters(&query).await?;
    let rows = replies.iter().flat_map(Reply::elements);
    Ok(if report == Latency::Latest { latest(rows) } else { history(rows) })
}

/// The names of the events that any master has samples of.
pub async fn events(context: &Context) -> Result<BTreeSet<String>, Reply> {
    let query = Query::read(&["LATENCY", "LATEST"]);
    let replies = context.plain_gateway().try_on_masters(&query).await?;
    let rows = replies.iter().flat_map(Reply::elements);
    Ok(rows.filter_map(|row| Some(row.elements().next()?.text())).collect())
}

fn integers(values: impl Iterator<Item = Reply>) -> Vec<i64> {
    values.filter_map(|value| value.as_integer()).collect()
}

/// A row is the event, the time and length of its last spike, and its longest. Valkey adds the sum
/// and the number of its spikes.
fn latest(rows: impl Iterator<Item = Reply>) -> Reply {
    let mut events = BTreeMap::<String, Vec<i64>>::new();
    for mut row in rows.map(|row| row.elements()) {
        let name = row.next().map(|name| name.text()).unwrap_or_default();
        let (figures, merged) = (integers(row), events.entry(name).or_default());
        let is_later = figures.iter().take(2).gt(merged.iter().take(2));
        merged.resize(merged.len().max(figures.len()), 0);
        for (index, (merged, figure)) in merged.iter_mut().zip(figures).enumerate() {
            *merged = match index {
                0 | 1 if is_later => figure,
                0 | 1 => *merged,
                2 => figure.max(*merged),
                _ => figure.saturating_add(*merged),
            };
        }
    }
    Reply::build(|out| {
        out.put_array(events.len());
        for (name, figures) in events {
            out.put_array(1 + figures.len());
            out.put_bulk(name);
            figures.into_iter().for_each(|figure| out.put_integer(figure));
        }
    })
}

/// As on one server, each second has its longest spike.
fn history(rows: impl Iterator<Item = Reply>) -> Reply {
    let mut samples = BTreeMap::<i64, i64>::new();
    for row in rows {
        if let [time, length] = integers(row.elements())[..] {
            let longest = samples.entry(time).or_default();
            *longest = length.max(*longest);
        }
    }
    Reply::build(|out| {
        out.put_array(samples.len().min(SAMPLES));
        for (time, length) in samples.iter().skip(samples.len().saturating_sub(SAMPLES)) {
            out.put_array(2);
            out.put_integer(*time);
            out.put_integer(*length);
        }
    })
}

/// Texts for people, one after the other. A master without samples of an event has no graph of it.
fn reports(context: &Context, replies: Vec<Reply>) -> Result<Reply, Reply> {
    let (mut texts, mut no_samples) = (Vec::new(), Reply::null(context.protocol()));
    for reply in replies {
        if reply.is_error_of("ERR No samples") {
            no_samples = reply;
            continue;
        }
        let text = reply.into_result()?.text();
        texts.extend((!texts.contains(&text)).then_some(text));
    }
    if texts.is_empty() {
        return Err(no_samples);
    }
    Ok(Reply::build(|out| out.put_text(context.protocol(), texts.join("\n").as_bytes())))
}

fn histograms(context: &Context, request: Request<'_>) -> Reply {
    let mut timings = context.services().discovery.metrics.commands.since_reset();
    timings.remove("unknown");
    if request.arg_count() > 2 {
        timings.retain(|name, _| {
            let family = name.split('|').next().unwrap_or_default();
            (2..request.arg_count()).any(|it| request.is(it, name) || request.is(it, family))
        });
    }
    let protocol = context.protocol();
    Reply::build(|out| {
        out.put_map(protocol, timings.len());
        for (name, timing) in timings {
            out.put_bulk(name);
            out.put_map(protocol, 2);
            out.put_bulk("calls");
            out.put_integer(timing.requests() as i64);
            out.put_bulk("histogram_usec");
            out.put_map(protocol, timing.spread().count());
            let mut below = 0;
            for (span, count) in timing.spread() {
                below += count;
                out.put_integer(span.end as i64);
                out.put_integer(below as i64);
            }
        }
    })
}

/// The lines of INFO's Latencystats section.
pub fn percentiles(context: &Context) -> String {
    let mut timings = context.services().discovery.metrics.commands.since_reset();
    timings.remove("unknown");
    let lines = timings.iter().map(|(name, timing)| {
        let figures = [50.0, 99.0, 99.9].map(|it| format!("p{it}={:.3}", timing.percentile(it)));
        format!("latency_percentiles_usec_{name}:{}\r\n", figures.join(","))
    });
    lines.collect()
}
