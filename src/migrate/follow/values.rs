//! A value as the commands that build it.
//!
//! A server cannot read the dumps of a later one, which the way back often needs. And equal values
//! can have different dumps, while these commands are the same.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::super::batch::{Batch, Pipeline};
use super::super::error::Error;
use super::end::{End, Name};
use crate::resp::Reply;

/// Elements in one command. An even number, as they may come in pairs.
const CHUNK: usize = 512;

/// A command without its key, which follows the first `words`.
#[derive(PartialEq)]
pub struct Step {
    words: &'static str,
    arguments: Vec<Bytes>,
}

/// `None` for a type that only its module can take apart. Empty for a missing key.
pub type Value = Option<Vec<Step>>;

fn step(words: &'static str, arguments: impl IntoIterator<Item = Bytes>) -> Step {
    Step { words, arguments: arguments.into_iter().collect() }
}

fn word(text: impl ToString) -> Bytes {
    text.to_string().into()
}

fn bytes(reply: Reply) -> Bytes {
    reply
        .as_integer()
        .filter(|_| reply.raw().starts_with(b":"))
        .map(word)
        .or(reply.to_bytes())
        .unwrap_or_default()
}

fn chunks(words: &'static str, elements: Vec<Bytes>) -> Vec<Step> {
    elements.chunks(CHUNK).map(|chunk| step(words, chunk.to_vec())).collect()
}

/// `has_counters` if both ends count a stream's entries, as Redis 7 does.
pub async fn read(
    end: &End,
    batch: &mut Batch,
    names: &[&Name],
    has_counters: bool,
) -> Result<Vec<Value>, Error> {
    names.iter().for_each(|name| end.add(batch, name, &[b"TYPE"], &[]));
    let types = batch.run().await?.into_iter().map(|it| it.into_result().map(|it| it.text()));
    let types = types.collect::<Result<Vec<_>, _>>()?;
    for (name, kind) in names.iter().zip(&types) {
        let (command, arguments): (&[&[u8]], &[&[u8]]) = match kind.as_str() {
            "string" => (&[b"GET"], &[]),
            "list" => (&[b"LRANGE"], &[b"0", b"-1"]),
            "set" => (&[b"SMEMBERS"], &[]),
            "zset" => (&[b"ZRANGE"], &[b"0", b"-1", b"WITHSCORES"]),
            "hash" => (&[b"HGETALL"], &[]),
            "stream" => (&[b"XINFO", b"STREAM"], &[b"FULL", b"COUNT", b"0"]),
            _ => (&[b"EXISTS"], &[]),
        };
        end.add(batch, name, command, arguments);
    }
    let (mut values, mut hashes) = (Vec::new(), Vec::new());
    for (index, (reply, kind)) in batch.run().await?.into_iter().zip(&types).enumerate() {
        // A key that has changed meanwhile is reported, and read again.
        let has_changed = reply.is_null()
            || reply.is_error_of("WRONGTYPE")
            || reply.is_error_of("ERR no such key");
        let elements = || Vec::from_iter(reply.elements().map(bytes));
        values.push(match kind.as_str() {
            _ if has_changed || kind == "none" => Some(Vec::new()),
            _ if reply.is_error() => return Err(reply.into()),
            "string" => Some(vec![step("SET", [bytes(reply)])]),
            "list" => Some(chunks("RPUSH", elements())),
            "set" => Some(chunks(
                "SADD",
                Vec::from_iter(std::collections::BTreeSet::from_iter(elements())),
            )),
            "zset" => Some(chunks("ZADD", reply.pairs().flat_map(scored).collect())),
            "hash" => {
                let pairs = BTreeMap::from_iter(
                    reply.pairs().map(|(field, value)| (bytes(field), bytes(value))),
                );
                hashes.push((index, Vec::from_iter(pairs.keys().cloned())));
                Some(chunks("HSET", pairs.into_iter().flat_map(<[Bytes; 2]>::from).collect()))
            }
            "stream" => stream(&reply, has_counters),
            _ => None,
        });
    }
    if end.gateway.cluster.view().commands.named("hpexpiretime").is_some()
        && end.major_version() >= 7
    {
        add_field_expiries(end, batch, names, &hashes, &mut values).await?;
    }
    Ok(values)
}

/// Servers of different versions write the same score differently.
fn scored((member, score): (Reply, Reply)) -> [Bytes; 2] {
    [
        score
            .text()
            .parse::<f64>()
            .map_or_else(|_| bytes(score), |it| word(format_args!("{it:e}"))),
        bytes(member),
    ]
}

async fn add_field_expiries(
    end: &End,
    batch: &mut Batch,
    names: &[&Name],
    hashes: &[(usize, Vec<Bytes>)],
    values: &mut [Value],
) -> Result<(), Error> {
    let parts = || {
        hashes.iter().flat_map(|(index, fields)| fields.chunks(CHUNK).map(move |it| (*index, it)))
    };
    for (index, fields) in parts() {
        let count = word(fields.len());
        let arguments = [&b"FIELDS"[..], &count].into_iter().chain(fields.iter().map(|it| &it[..]));
        end.add(batch, names[index], &[b"HPEXPIRETIME"], &Vec::from_iter(arguments));
    }
    for ((index, fields), times) in parts().zip(batch.run().await?) {
        if crate::cluster::is_denial(&times) {
            return Err(times.into());
        }
        let expiring =
            fields.iter().zip(times.elements()).filter(|(_, time)| time.as_integer() > Some(0));
        let steps = expiring.map(|(field, time)| {
            step("HPEXPIREAT", [bytes(time), word("FIELDS"), word(1), field.clone()])
        });
        values[index].get_or_insert_default().extend(steps);
    }
    Ok(())
}

fn stream(info: &Reply, has_counters: bool) -> Value {
    let order = |id: &Reply| {
        let id = id.text();
        id.split_once('-').and_then(|(time, number)| {
            Some((time.parse::<u64>().ok()?, number.parse::<u64>().ok()?))
        })
    };
    let (mut entries, mut groups, mut placeholders) = (BTreeMap::new(), Vec::new(), Vec::new());
    for entry in info.field("entries")?.elements() {
        let (id, fields) = (entry.elements().next()?, entry.elements().nth(1)?);
        entries.insert(
            order(&id)?,
            step("XADD", [bytes(id)].into_iter().chain(fields.elements().map(bytes))),
        );
    }
    for group in info.field("groups")?.elements() {
        let name = bytes(group.field("name")?);
        let mut create = vec![name.clone(), bytes(group.field("last-delivered-id")?)];
        let read = group.field("entries-read").filter(|it| has_counters && !it.is_null());
        create.extend(read.into_iter().flat_map(|read| [word("ENTRIESREAD"), bytes(read)]));
        groups.push(step("XGROUP CREATE", create));
        for consumer in group.field("consumers")?.elements() {
            let consumer_name = bytes(consumer.field("name")?);
            // Redis 6.0 cannot create a consumer that has nothing pending, and need not.
            if has_counters {
                groups.push(step("XGROUP CREATECONSUMER", [name.clone(), consumer_name.clone()]));
            }
            for pending in consumer.field("pending")?.elements() {
                let [id, time, count] =
                    <[Reply; 3]>::try_from(Vec::from_iter(pending.elements().take(3))).ok()?;
                // Only an entry that exists can be claimed, though a deleted one can be pending.
                entries.entry(order(&id)?).or_insert_with(|| {
                    placeholders.push(bytes(id.clone()));
                    step("XADD", [bytes(id.clone()), word("-"), word("-")])
                });
                let options = [
                    word("TIME"),
                    bytes(time),
                    word("RETRYCOUNT"),
                    bytes(count),
                    word("FORCE"),
                    word("JUSTID"),
                ];
                groups.push(step(
                    "XCLAIM",
                    [name.clone(), consumer_name.clone(), word(0), bytes(id)]
                        .into_iter()
                        .chain(options),
                ));
            }
        }
    }
    // This makes a stream that has no entry.
    let mut steps = vec![
        step("XGROUP CREATE", ["-", "0", "MKSTREAM"].map(word)),
        step("XGROUP DESTROY", [word("-")]),
    ];
    steps.extend(entries.into_values().chain(groups).chain(chunks("XDEL", placeholders)));
    let mut last = vec![bytes(info.field("last-generated-id")?)];
    if has_counters {
        last.extend([word("ENTRIESADDED"), bytes(info.field("entries-added")?)]);
        last.extend([word("MAXDELETEDID"), bytes(info.field("max-deleted-entry-id")?)]);
    }
    steps.push(step("XSETID", last));
    Some(steps)
}

/// Adds the commands that replace the key by the value. Returns their number.
pub fn write(end: &End, batch: &mut Batch, name: &Name, steps: &[Step], expiry: i64) -> usize {
    let expiry = (expiry > 0).then(|| step("PEXPIREAT", [word(expiry)]));
    let clear = step("UNLINK", []);
    let all = Vec::from_iter([&clear].into_iter().chain(steps).chain(&expiry));
    for Step { words, arguments } in &all {
        let words = Vec::from_iter(words.split(' ').map(str::as_bytes));
        end.add(batch, name, &words, &Vec::from_iter(arguments.iter().map(|it| &it[..])));
    }
    all.len()
}
