//! SCRIPT LOAD, EXISTS, FLUSH and SHOW: the nodes' caches and the store, seen as one cache.

use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::digest::{Digest, hex, parse_digest};
use super::functions::STRAGGLER_WAIT;
use super::store::LONGEST_SCRIPT;
use super::{in_cluster, reading};
use crate::cluster::{Gateway, Outcome, Query};
use crate::command::Call;
use crate::execute::Context;
use crate::resp::Reply;

/// Whether the nodes run another text than the client's, so that their copy of a script is no use.
pub fn needs_bodies(context: &Context) -> bool {
    !context.has_plain_names() || context.snapshot.has_guards
}

pub async fn load(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (text, needs_prelude) = (call.view().arg(2), !context.has_plain_names());
    if needs_prelude && text.len() > LONGEST_SCRIPT {
        return Err(Reply::refusal(format!(
            "a script of over {LONGEST_SCRIPT} bytes cannot be loaded in a numbered \
             database or one with keyspace.pins; send it with EVAL"
        )));
    }
    let query = Query::repeating(call);
    let digest = ask_masters(&context.gateway, &query).await?.swap_remove(0);
    let script = reading::read(context, call.request.raw().slice_ref(text)).await;
    context.services().scripts.add_loaded(&script);
    let analysis = script.analysis.load_full();
    if (needs_bodies(context) || analysis.needs_prelude) && !context.is_standalone() {
        let loading = async {
            if (needs_prelude || analysis.needs_prelude) && !analysis.takes_stored_names {
                load_everywhere(&context.gateway, analysis.edits.apply(text)).await;
            }
        };
        tokio::join!(loading, in_cluster::save(context, in_cluster::Origin::Loaded, &script));
    }
    Ok(digest)
}

/// A master that misses it is given the body when it turns out to lack it.
pub async fn load_everywhere(gateway: &Rc<Gateway>, text: Vec<u8>) {
    let query = Query::read(&[b"SCRIPT".into(), b"LOAD".into(), text]);
    let _ = ask_masters(gateway, &query).await;
}

pub async fn exists(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (store, digests) = (&context.services().scripts, call.view().args().skip(2));
    // The nodes are asked in any case, as they may deny the command.
    let query = Query::repeating(call);
    let (replies, ()) =
        tokio::join!(ask_masters(&context.gateway, &query), in_cluster::heed_flush(context));
    let replies = replies?;
    let digests: Vec<_> = digests.map(parse_digest).collect();
    let mut found: Vec<_> =
        digests.iter().map(|it| it.is_some_and(|digest| store.get(digest).is_some())).collect();
    if needs_bodies(context) {
        for (found, digest) in found.iter_mut().zip(digests).filter(|(found, _)| !**found) {
            let Some(digest) = digest else { continue };
            *found = in_cluster::fetch(context, digest).await.is_some();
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
    context.gateway.try_on_masters(&Query::repeating(call)).await?;
    in_cluster::flush(context).await;
    Ok(Reply::OK)
}

pub async fn show(context: &Context, call: &Call) -> Result<Reply, Reply> {
    in_cluster::heed_flush(context).await;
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
    reading::keep(context, &reading::read(context, reply.to_bytes()?).await);
    Some(())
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
        None => Ok(vec![gateway.try_run_anywhere(query).await?]),
    }
}
