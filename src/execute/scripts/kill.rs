//! The commands that a node answers while a script keeps it busy: KILL and FUNCTION STATS.
//!
//! The script blocks the shared connection that it came on, and a busy node refuses the usual
//! handshake. So these commands travel on new connections that only say HELLO.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::cluster::DialError;
use crate::command::Call;
use crate::execute::Context;
use crate::resp::Reply;

pub async fn kill(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let replies = ask_nodes(context, call, |reply| !reply.is_error()).await;
    let rank = |reply: &Reply| (!reply.is_error(), !reply.is_error_of("NOTBUSY"));
    replies.into_iter().max_by_key(rank).ok_or_else(unreachable)
}

pub async fn stats(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let is_running = |reply: &Reply| reply.field("running_script").is_some_and(|it| !it.is_null());
    let libraries = |reply: &Reply| {
        let engines = reply.field("engines").into_iter().flat_map(|engines| engines.pairs());
        engines.filter_map(|(_, engine)| engine.field("libraries_count")?.as_integer()).sum::<i64>()
    };
    let replies = ask_nodes(context, call, is_running).await;
    let rank = |reply: &Reply| (is_running(reply), reply.is_error_of("BUSY"), libraries(reply));
    replies.into_iter().max_by_key(rank).ok_or_else(unreachable)
}

fn unreachable() -> Reply {
    Reply::refusal("no node of the cluster can be reached")
}

/// The replies up to the first that `settles` the matter. Replicas run read-only scripts, so they
/// are asked too.
async fn ask_nodes(context: &Context, call: &Call, settles: impl Fn(&Reply) -> bool) -> Vec<Reply> {
    let nodes = context.cluster().nodes().into_iter().map(|node| {
        let (dialer, gateway) = (context.cluster().discovery.dialer(), context.gateway.clone());
        let request = call.request.raw().clone();
        spawn_local(timeout(dialer.settings.timeout, async move {
            let profile = &gateway.profile;
            let (mut connection, _) = dialer.dial_node(&node.address, profile.protocol).await?;
            if let Some(user) = &profile.user {
                connection.become_user(user).await?;
            }
            connection.send(&request).await?;
            Ok::<_, DialError>(connection.receive().await?)
        }))
    });
    let (mut attempts, mut replies) = (nodes.collect::<FuturesUnordered<_>>(), Vec::new());
    while !replies.last().is_some_and(&settles)
        && let Some(attempt) = attempts.next().await
    {
        if let Ok(Ok(Ok(reply))) = attempt {
            replies.push(reply);
        }
    }
    replies
}
