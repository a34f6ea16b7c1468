//! The counts that PUBLISH and PUBSUB return: this proxy's clients, and whoever else the nodes know.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::events::names::is_node_local;
use super::registry::HEAVY_BYTES;
use super::topic::{Family, Topic};
use crate::cluster::{Hold, Node, Outcome, Profile, Query};
use crate::command::{Call, Command, Listing};
use crate::execute::names::split_bulk;
use crate::execute::{Caller, Context};
use crate::keyspace::glob_matches;
use crate::resp::{Reply, RespWrite, parse_integer, split_aggregate};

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
    let reply = match listing {
        Listing::Channels => list(context, call, family).await,
        Listing::Subscribers => count(context, call, family).await,
        Listing::Patterns => count_patterns(context, call).await,
    };
    reply.unwrap_or_else(|error| error)
}

async fn list(context: &Context, call: &Call, family: Family) -> Result<Reply, Reply> {
    let (answers, own) = ask_nodes(context, call, family).await?;
    let registry = &context.services().pubsub;
    let mut names = BTreeSet::from_iter(registry.names(family));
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
    let mut counted = vec![0; upstreams_before.len()];
    for (_, answer) in ask_every_node(context, call).await? {
        for (sum, (_, count)) in counted.iter_mut().zip(answer.pairs()) {
            *sum += count.as_integer().unwrap_or(0) as usize;
        }
    }
    Ok(Reply::build(|out| {
        out.put_array(counted.len() * 2);
        for ((name, counted), upstreams_before) in names().zip(counted).zip(upstreams_before) {
            let mut own = registry.count(family, name);
            own.upstreams = own.upstreams.max(upstreams_before);
            // Other proxies subscribe to such a channel on every node, and for any database.
            let is_telling = family == Family::Shard || !is_node_local(name);
            out.put_bulk(name);
            out.put_integer(own.total(if is_telling { counted } else { 0 }) as i64);
        }
    }))
}

async fn count_patterns(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (answers, own) = ask_nodes(context, call, Family::Pattern).await?;
    let others = answers.iter().map(|(node, answer)| {
        let own = own.iter().filter(|(_, node_id)| **node_id == *node.id).count();
        (answer.as_integer().unwrap_or(0) as usize).saturating_sub(own)
    });
    let own = context.services().pubsub.names(Family::Pattern).len();
    Ok(Reply::integer((own + others.sum::<usize>()) as i64))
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
    let answers = ask_every_node(context, call).await?;
    own.extend(registry.upstreams(family));
    Ok((answers, own))
}

/// A node that the cluster has failed is left out: its subscribers have moved on. Any other that
/// cannot be reached may have some, so it is waited for.
async fn ask_every_node(context: &Context, call: &Call) -> Result<Answers, Reply> {
    let (gateway, question) = (context.cluster().gateway(&Profile::default()), Query::from(call));
    let ask = async |node: Rc<Node>| {
        let mut hold = Hold::new(context.cluster());
        while !node.is_written_off() {
            if let Outcome::Replied(reply) = gateway.ask(&node, &question, false).await {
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
