//! The counts that PUBLISH and PUBSUB return: this proxy's clients, whoever else the nodes know,
//! and what the other proxies' [markers](super::markers) add to that.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join, try_join3};
use tokio::time::timeout;

use super::events::names::is_node_local;
use super::markers;
use super::registry::HEAVY_BYTES;
use super::topic::{Family, Topic};
use crate::cluster::{Hold, Node, Outcome, Query};
use crate::command::{Call, Command, Listing};
use crate::execute::names::split_bulk;
use crate::execute::{Caller, Context};
use crate::keyspace::glob_matches;
use crate::resp::{Reply, RespWrite, parse_integer, split_aggregate};

/// The markers of so many channels are asked for in one command.
const CHANNELS_AT_ONCE: usize = 64;
const ATTEMPTS: usize = 4;
/// A node reads and runs so many bytes of a client's requests at once.
const ONE_READ: usize = 12 << 10;
const RECOUNT_DEADLINE: Duration = Duration::from_secs(2);

/// Corrects the count in the reply to an encoded PUBLISH or SPUBLISH.
pub fn amend_publish(
    caller: &Caller,
    command: &Command,
    request: &[u8],
    reply: &[u8],
) -> Option<Reply> {
    let counted = parse_integer(reply.strip_prefix(b":")?.strip_suffix(b"\r\n")?)?;
    let (_, rest) = split_bulk(split_aggregate(request)?)?;
    let family = if command.flags.sharded { Family::Shard } else { Family::Channel };
    let (registry, (channel, payload)) = (&caller.services().pubsub, split_bulk(rest)?);
    // A node that drops a feed for one large message does not say whose it was.
    if payload.len() >= HEAVY_BYTES && channel.len() < HEAVY_BYTES {
        registry.note_heavy(Topic::new(family, channel));
    }
    let receivers = registry.receivers(family, channel);
    let total = receivers.total(counted.try_into().ok()?) as i64;
    (total != counted).then(|| Reply::integer(total))
}

/// The subcommands of PUBSUB.
pub async fn query(context: &Context, listing: Listing, call: &Call) -> Reply {
    let family = if call.command.flags.sharded { Family::Shard } else { Family::Channel };
    context.services().fleet.watch();
    let reply = match listing {
        Listing::Channels => list(context, call, family).await,
        Listing::Subscribers => count(context, call, family).await,
        Listing::Patterns => count_patterns(context, call).await,
    };
    reply.unwrap_or_else(|error| error)
}

async fn list(context: &Context, call: &Call, family: Family) -> Result<Reply, Reply> {
    let registry = &context.services().pubsub;
    // The nodes know the channels of keyspace events under other names.
    let marked = async {
        if family == Family::Shard {
            return Ok(Vec::new());
        }
        registry.markers.settle().await;
        list_markers(context, &format!("{}__key*", markers::prefix(family.label()))).await
    };
    let ((answers, own), marked) = try_join(ask_nodes(context, call, family), marked).await?;
    let marked = marked.iter().filter_map(|marker| markers::name_in(family.label(), marker));
    let mut names = BTreeSet::from_iter(marked.chain(registry.names(family)));
    names.retain(|name| call.view().get(2).is_none_or(|pattern| glob_matches(pattern, name)));
    for (node, answer) in answers {
        let listed = answer.elements().filter_map(|name| name.to_bytes());
        let listed = listed.filter(|name| family == Family::Shard || !is_node_local(name));
        names.extend(listed.filter(|name| !own.contains(&(name.clone(), node.id.as_str().into()))));
    }
    Ok(Reply::build(|out| out.put_strings(&Vec::from_iter(names))))
}

async fn count(context: &Context, call: &Call, family: Family) -> Result<Reply, Reply> {
    let registry = &context.services().pubsub;
    let names = || call.view().args().skip(2);
    let upstreams_before: Vec<_> =
        names().map(|name| registry.count(family, name).upstreams).collect();
    let topics = Vec::from_iter(names().map(|name| Topic::new(family, name)));
    let question = Query::from(call);
    let (counted, others) =
        try_join(sum_counts(context, &question), others_differences(context, &topics)).await?;
    Ok(Reply::build(|out| {
        out.put_array(counted.len() * 2);
        let figures = counted.into_iter().zip(upstreams_before).zip(others);
        for (name, ((counted, upstreams_before), others)) in names().zip(figures) {
            let mut own = registry.count(family, name);
            own.upstreams = own.upstreams.max(upstreams_before);
            // Other proxies subscribe to such a channel on every node, and for any database.
            let is_telling = family == Family::Shard || !is_node_local(name);
            out.put_bulk(name);
            let total = own.total(if is_telling { counted as usize } else { 0 }) as i64 + others;
            out.put_integer(total.max(own.subscribers as i64));
        }
    }))
}

/// For each channel of a PUBSUB NUMSUB or SHARDNUMSUB, the sum over all nodes.
async fn sum_counts(context: &Context, question: &Query) -> Result<Vec<i64>, Reply> {
    let mut sums = Vec::new();
    for (node, answer) in ask_every_node(context, question).await? {
        for (index, (name, count)) in answer.pairs().enumerate() {
            sums.resize(sums.len().max(index + 1), 0);
            sums[index] += match as_count(&count) {
                Some(count) => count,
                None => Box::pin(recount(context, &node, &name)).await?,
            };
        }
    }
    Ok(sums)
}

fn as_count(reply: &Reply) -> Option<i64> {
    u32::try_from(reply.as_integer()?).ok().map(i64::from)
}

/// Valkey 9.1 answers with an address while it resizes a channel's table of subscribers, as at 8, 15
/// or 29 of them. Each change to the table takes that a step further. Those of one write are made
/// together, so that nobody else counts the extra subscriber.
async fn recount(context: &Context, node: &Rc<Node>, name: &Reply) -> Result<i64, Reply> {
    let (name, mut requests) = (name.as_bytes().unwrap_or_default(), Vec::new());
    let changes = (ONE_READ / (2 * name.len() + 64)).max(1) * 2;
    for verb in [&b"SUBSCRIBE"[..], b"UNSUBSCRIBE"].into_iter().cycle().take(changes) {
        requests.put_strings(&[verb, name]);
    }
    requests.put_strings(&[&b"PUBSUB"[..], b"NUMSUB", name]);
    let attempts = async {
        let mut connection = context.plain_gateway().connect(node).await.ok()?;
        loop {
            connection.send(&requests).await.ok()?;
            let answer = loop {
                let reply = connection.receive().await.ok()?.into_result().ok()?;
                if reply.elements().count() == 2 {
                    break reply;
                }
            };
            if let Some(count) = as_count(&answer.elements().last()?) {
                return Some(count);
            }
        }
    };
    let count = timeout(RECOUNT_DEADLINE, attempts).await.ok().flatten();
    count.ok_or_else(|| {
        Reply::refusal(format!(
            "node {} gave an impossible number of subscribers; try again",
            node.address
        ))
    })
}

async fn count_markers(
    context: &Context,
    names: impl Iterator<Item = Vec<u8>>,
) -> Result<Vec<i64>, Reply> {
    let question = Vec::from_iter([b"PUBSUB".into(), b"NUMSUB".into()].into_iter().chain(names));
    let mut counts = sum_counts(context, &Query::read(&question)).await?;
    counts.resize(question.len() - 2, 0);
    Ok(counts)
}

/// For each topic, what the other proxies add to the nodes' count.
async fn others_differences(context: &Context, topics: &[Topic]) -> Result<Vec<i64>, Reply> {
    let mut differences = Vec::new();
    for topics in topics.chunks(CHANNELS_AT_ONCE * markers::weights().count()) {
        let present = count_markers(context, topics.iter().map(markers::presence)).await?;
        let marked = Vec::from_iter(
            topics.iter().zip(&present).filter(|(_, count)| **count > 0).map(|it| it.0),
        );
        let mut found = Vec::new();
        for topics in marked.chunks(CHANNELS_AT_ONCE) {
            found.extend(read_digits(context, topics).await?);
        }
        let mut found = found.into_iter();
        differences.extend(
            present.iter().map(|count| (*count > 0).then(|| found.next()).flatten().unwrap_or(0)),
        );
    }
    Ok(differences)
}

/// This proxy's own markers are among them. If those change meanwhile, it asks again.
async fn read_digits(context: &Context, topics: &[&Topic]) -> Result<Vec<i64>, Reply> {
    let (announced, weights) = (&context.services().pubsub.markers, markers::weights());
    let own = || Vec::from_iter(topics.iter().map(|topic| announced.difference(topic)));
    let mut attempts = 1..ATTEMPTS;
    loop {
        announced.settle().await;
        let names =
            topics.iter().flat_map(|topic| weights.clone().map(|it| markers::digit(topic, it)));
        let (before, counts) = (own(), count_markers(context, names).await?);
        let after = own();
        if (before != after || before.contains(&None)) && attempts.next().is_some() {
            continue;
        }
        let sums = counts.chunks(weights.clone().count()).map(|counts| {
            counts.iter().zip(weights.clone()).map(|(count, weight)| count * weight).sum::<i64>()
        });
        let live = |topic| context.services().pubsub.markers_for(topic).difference;
        let own = topics.iter().zip(after).map(|(topic, own)| own.unwrap_or_else(|| live(topic)));
        return Ok(sums.zip(own).map(|(sum, own)| sum - own).collect());
    }
}

async fn list_markers(context: &Context, pattern: &str) -> Result<Vec<Bytes>, Reply> {
    let answers = ask_every_node(context, &Query::read(&["PUBSUB", "CHANNELS", pattern])).await?;
    Ok(answers
        .iter()
        .flat_map(|(_, answer)| answer.elements().filter_map(|it| it.to_bytes()))
        .collect())
}

async fn count_patterns(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (registry, label) = (&context.services().pubsub, Family::Pattern.label());
    registry.markers.settle().await;
    let [of_clients, on_nodes] = [label, "node:*"].map(|kind| markers::prefix(kind) + "*");
    let asking = ask_nodes(context, call, Family::Pattern);
    let ((answers, own), mut patterns, mut upstreams) =
        try_join3(asking, list_markers(context, &of_clients), list_markers(context, &on_nodes))
            .await?;
    patterns.extend(
        registry.names(Family::Pattern).iter().map(|name| markers::marker(label, name).into()),
    );
    upstreams.extend(
        own.iter().map(|(name, node)| markers::marker(&format!("node:{node}"), name).into()),
    );
    let upstreams = HashSet::<Bytes>::from_iter(upstreams);
    // What a node counts beyond the proxies' upstreams is of older proxies or of direct clients.
    let others = answers.iter().map(|(node, answer)| {
        let prefix = markers::prefix(&format!("node:{}", node.id));
        let of_proxies =
            upstreams.iter().filter(|marker| marker.starts_with(prefix.as_bytes())).count();
        (answer.as_integer().unwrap_or(0) as usize).saturating_sub(of_proxies)
    });
    Ok(Reply::integer((HashSet::<Bytes>::from_iter(patterns).len() + others.sum::<usize>()) as i64))
}

type Answers = Vec<(Rc<Node>, Reply)>;

/// Also returns this proxy's upstreams that the answers may include, each with its node's id.
async fn ask_nodes(
    context: &Context,
    call: &Call,
    family: Family,
) -> Result<(Answers, HashSet<(Bytes, Arc<str>)>), Reply> {
    let registry = &context.services().pubsub;
    let mut own = HashSet::from_iter(registry.upstreams(family));
    let answers = ask_every_node(context, &Query::from(call)).await?;
    own.extend(registry.upstreams(family));
    Ok((answers, own))
}

/// A node that the cluster has failed is left out: its subscribers have moved on. Any other that
/// cannot be reached may have some, so it is waited for.
async fn ask_every_node(context: &Context, question: &Query) -> Result<Answers, Reply> {
    let gateway = context.plain_gateway();
    let ask = async |node: Rc<Node>| {
        let mut hold = Hold::new(context.cluster());
        while !node.is_written_off() {
            if let Outcome::Replied(reply) = gateway.ask(&node, question, false).await {
                return reply.into_result().map(|reply| Some((node, reply)));
            }
            context.cluster().discovery.refresh_soon();
            hold.pause(&format!("node {} cannot be asked for its subscribers", node.address))
                .await?;
        }
        Ok(None)
    };
    let answers = join_all(context.cluster().nodes().into_iter().map(ask)).await;
    answers.into_iter().filter_map(Result::transpose).collect()
}
