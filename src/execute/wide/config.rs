//! CONFIG GET and CONFIG SET.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::nodes::Progress;
use crate::cluster::{Node, Query};
use crate::command::{Admin, Call};
use crate::execute::Context;
use crate::execute::checks::{EVENTS, only_sets_events};
use crate::resp::{Reply, RespWrite};

const SECRETS: [&str; 5] =
    ["requirepass", "masterauth", "primaryauth", "tls-key-file-pass", "tls-client-key-file-pass"];

const RETRY_AFTER: Duration = Duration::from_millis(250);

/// What one node refuses is undone on the others.
pub async fn set(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let masters = context.cluster().survey().await?.masters;
    let names = call.view().args().skip(2).step_by(2);
    let question = Query::read(&Vec::from_iter([&b"CONFIG"[..], b"GET"].into_iter().chain(names)));
    let (own, mut nodes) = (context.plain_gateway(), context.cluster().nodes());
    nodes.retain(|node| !node.is_master() || masters.iter().any(|it| Rc::ptr_eq(it, node)));
    let earlier = join_all(nodes.iter().map(|node| own.try_ask(node, &question))).await;

    let mut progress = Progress::of(context, &Query::repeating(call)).await.map_err(|_| {
        Reply::unfinished(
            "CONFIG SET may have run on only some nodes, because a master became \
             unavailable; send it again",
        )
    })?;
    if progress.refusal.is_some() {
        for (node, earlier) in nodes.iter().zip(earlier) {
            if progress.done.iter().any(|(done, _)| Rc::ptr_eq(done, node))
                && let Ok(earlier) = earlier
                && restore(context, node, &earlier).await
            {
                progress.done.retain(|(done, _)| !Rc::ptr_eq(done, node));
            }
        }
    } else if only_sets_events(call) {
        // Applications send this as they start, which a replica's outage must not prevent.
        for replica in progress.unreached.drain(..) {
            spawn_local(catch_up(context.clone(), replica));
        }
    }
    context.cluster().discovery.relearn_commands();
    progress.conclude(call, Admin::Settings)
}

/// Gives a replica the masters' setting for events when it returns. That is read only then, as
/// another proxy may have changed it since.
async fn catch_up(context: Context, replica: Rc<Node>) {
    let behind = &context.services().replicas_without_events;
    let (id, address) = (&replica.id, &replica.address);
    if !behind.insert(id.clone()) {
        return;
    }
    tracing::warn!("the replica {address} cannot be reached, and gets {EVENTS} when it returns");
    let (own, question) = (context.plain_gateway(), Query::read(&["CONFIG", "GET", EVENTS]));
    while let Some(node) = context.cluster().nodes().into_iter().find(|it| it.id == *id) {
        let source =
            context.cluster().masters().into_iter().find(|it| it.id != *id && !it.is_down());
        if let Some(source) = source
            && own.try_ask(&node, &question).await.is_ok()
            && let Ok(setting) = own.try_ask(&source, &question).await
            && restore(&context, &node, &setting).await
        {
            tracing::info!("the replica {address} has been given {EVENTS}");
            break;
        }
        sleep(RETRY_AFTER).await;
    }
    behind.remove(id);
}

async fn restore(context: &Context, node: &Rc<Node>, settings: &Reply) -> bool {
    let mut args = vec![Bytes::from_static(b"CONFIG"), Bytes::from_static(b"SET")];
    args.extend(settings.elements().filter_map(|it| it.to_bytes()));
    context.gateway.try_ask(node, &Query::write(&args)).await.is_ok()
}

/// A node's settings, with those that describe the proxy replaced and its secrets left out.
pub fn as_standalone(context: &Context, settings: &Reply) -> Reply {
    let own = context.settings();
    Reply::build(|out| {
        out.put_map(context.protocol(), settings.pairs().count());
        for (name, value) in settings.pairs() {
            out.put_raw(name.raw());
            match name.text().to_lowercase().as_str() {
                "cluster-enabled" => out.put_bulk("no"),
                "databases" => out.put_bulk(context.databases().to_string()),
                "maxclients" => out.put_bulk(own.clients.max.to_string()),
                name if SECRETS.contains(&name) && !own.clients.allow_admin => out.put_bulk(""),
                _ => out.put_raw(value.raw()),
            }
        }
    })
}
