//! SCRIPT LOAD, EXISTS, FLUSH and SHOW: the nodes' caches and the store, seen as one cache.

use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::store::{Digest, LONGEST_SCRIPT, hex, parse_digest};
use super::{STRAGGLER_WAIT, shared};
use crate::cluster::{Effect, Gateway, Outcome, Query};
use crate::command::Call;
use crate::execute::Context;
use crate::resp::Reply;

pub async fn load(context: &Context, text: &[u8]) -> Result<Reply, Reply> {
    let needs_prelude = needs_prelude(context);
    if needs_prelude && text.len() > LONGEST_SCRIPT {
        return Err(Reply::error(format!(
            "ERR slotmux: a script of over {LONGEST_SCRIPT} bytes cannot be loaded in a numbered \
             database or one with keyspace.pins; send it with EVAL"
        )));
    }
    let digest = load_everywhere(&context.gateway, text).await.into_result()?;
    let store = &context.services().scripts;
    let script = store.add_loaded(text);
    super::read_ahead(context, script.clone()).await;
    let commands = context.commands();
    if needs_prelude || script.profile(commands).needs_prelude {
        let wrapped = store.wrapped(&script, commands);
        let loading = load_everywhere(&context.gateway, &wrapped.text);
        tokio::join!(loading, shared::save(context, shared::Origin::Loaded, &script));
    }
    Ok(digest)
}

/// One master's word is enough, as the others are given the body when they turn out to lack it.
pub async fn load_everywhere(gateway: &Rc<Gateway>, text: &[u8]) -> Reply {
    let replies = ask_masters(gateway, &Query::read(&[b"SCRIPT", &b"LOAD"[..], text])).await;
    replies.map_or_else(|error| error, |mut replies| replies.swap_remove(0))
}

pub async fn exists(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (store, digests) = (&context.services().scripts, call.view().args().skip(2));
    // The nodes are asked in any case, as they may deny the command.
    let query = Query { effect: Effect::Read, ..Query::from(call) };
    let (replies, ()) =
        tokio::join!(ask_masters(&context.gateway, &query), shared::heed_flush(context));
    let replies = replies?;
    let digests: Vec<_> = digests.map(parse_digest).collect();
    let mut found: Vec<_> =
        digests.iter().map(|it| it.is_some_and(|digest| store.get(digest).is_some())).collect();
    if needs_prelude(context) {
        for (found, digest) in found.iter_mut().zip(digests).filter(|(found, _)| !**found) {
            *found = match digest {
                Some(digest) => shared::fetch(context, digest).await.is_some(),
                None => false,
            };
        }
    } else {
        // Without its body, a script is sure to run only if every master has it.
        let mut answers: Vec<_> = replies.iter().map(Reply::elements).collect();
        for found in &mut found {
            let answers = answers.iter_mut().map(|it| it.next().and_then(|it| it.as_integer()));
            *found |= answers.filter(|answer| *answer != Some(1)).count() == 0;
        }
    }
    Ok(Reply::array(&found.into_iter().map(|it| Reply::integer(it.into())).collect::<Vec<_>>()))
}

pub async fn flush(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let query = Query { effect: Effect::Read, ..Query::from(call) };
    for (_, reply) in context.gateway.on_masters(&query).await? {
        reply.into_result()?;
    }
    shared::flush(context).await;
    Ok(Reply::OK)
}

pub async fn show(context: &Context, call: &Call) -> Result<Reply, Reply> {
    shared::heed_flush(context).await;
    let script = parse_digest(call.view().arg(2)).and_then(|it| context.services().scripts.get(it));
    match (ask_masters(&context.gateway, &Query::from(call)).await, script) {
        (Err(error), Some(script)) if error.is_error_of("NOSCRIPT") => {
            Ok(Reply::bulk(&script.text))
        }
        (replies, _) => Ok(replies?.swap_remove(0)),
    }
}

/// Adds a script to the store if the nodes can show it, as Valkey's can.
pub async fn fetch_from_nodes(context: &Context, wanted: Digest) -> Option<()> {
    context.commands().named("script|show")?;
    let query = Query::read(&[b"SCRIPT", &b"SHOW"[..], &hex(&wanted)]);
    let reply = ask_masters(&context.own_gateway(), &query).await.ok()?.swap_remove(0);
    context.services().scripts.add_evaluated(reply.as_bytes()?);
    Some(())
}

fn needs_prelude(context: &Context) -> bool {
    !context.has_plain_names()
}

/// The successful replies of the masters that answer promptly, which are at least one.
async fn ask_masters(gateway: &Rc<Gateway>, query: &Query) -> Result<Vec<Reply>, Reply> {
    let masters = gateway.cluster.masters();
    let mut outcomes: FuturesUnordered<_> =
        masters.iter().map(|master| gateway.ask(master, query, false)).collect();
    let mut replies = Vec::new();
    loop {
        let outcome = match replies.is_empty() {
            true => outcomes.next().await,
            false => timeout(STRAGGLER_WAIT, outcomes.next()).await.unwrap_or_default(),
        };
        match outcome {
            Some(Outcome::Replied(reply)) => replies.push(reply),
            Some(_) => {}
            None => break,
        }
    }
    let error = replies.first().cloned();
    replies.retain(|reply| !reply.is_error());
    match error {
        _ if !replies.is_empty() => Ok(replies),
        Some(error) => Err(error),
        None => Ok(vec![gateway.try_run(gateway.cluster.any_slot(), query).await?]),
    }
}
