//! Requests that name no command in the table.

use futures_util::future::join4;

use crate::cluster::{Hold, Query, Retry};
use crate::command::CommandTable;
use crate::execute::Caller;
use crate::resp::{Reply, Request, RequestBuf};

/// The server's error quotes this many bytes, so no more of a request is needed to get it.
const QUOTED_BYTES: usize = 128;

/// Waits until the table has the command, or fails with the server's own error. The cluster may
/// not have been reached yet, or may have loaded a module since.
pub async fn learn_command(proxy: &Caller, request: &RequestBuf) -> Result<(), Reply> {
    let (gateway, cluster) = (&proxy.gateway, proxy.cluster());
    let is_known = || cluster.view().commands.find(request.view()).is_some();
    let mut excerpt = excerpt_of(request.view());
    // A node compares names up to a zero byte. It could take this one for RESET, QUIT or POST,
    // which act on the shared connection even inside MULTI.
    let name: Vec<_> = excerpt[0].iter().map(|&it| if it == 0 { b' ' } else { it }).collect();
    excerpt[0] = &name;
    let words = words_in_name(&cluster.view().commands, &name);
    let full_name = excerpt[..words.min(excerpt.len())].join(&b'|');
    let mut retry = Retry::new(gateway, cluster.any_slot());
    loop {
        let node = retry.target().await?.node;
        if is_known() {
            return Ok(());
        }
        let ask = |args: &[&[u8]]| gateway.ask(&node, &Query::read(args), false);
        let listing = match ask(&[b"COMMAND", b"INFO", &full_name]).await.or_refusal(&node) {
            Ok(listing) => listing,
            Err(refusal) => {
                retry.absorb(refusal).await?;
                continue;
            }
        };
        match listing.elements().next().and_then(|entry| entry.elements().next()) {
            Some(listed) if !name.contains(&b'|') => {
                if listed.as_bytes().is_some_and(|it| it.eq_ignore_ascii_case(&full_name)) {
                    break;
                }
                // A node lists a renamed command under its old name, so this is never learned.
                return Err(unknown_error(&excerpt, words));
            }
            _ if listing.is_error() => return Err(unknown_error(&excerpt, words)),
            _ => {}
        }
        // The node words the error. Should it have loaded the command just now, MULTI only
        // queues it and the bad ECHO has EXEC discard it; unlike DISCARD, EXEC ends the
        // transaction even if it is denied.
        let probe = join4(ask(&[b"MULTI"]), ask(&excerpt), ask(&[b"ECHO"]), ask(&[b"EXEC"]));
        match probe.await.1.or_refusal(&node) {
            Ok(reply) if reply.is_error_of("ERR unknown") => return Err(reply),
            Ok(_) => return Err(unknown_error(&excerpt, words)),
            Err(refusal) => retry.absorb(refusal).await?,
        }
    }
    let mut hold = Hold::new(cluster);
    while !is_known() {
        cluster.discovery.relearn_commands();
        hold.pause("the nodes do not all list the command").await?;
    }
    Ok(())
}

/// The error as far as the table tells, for a client on whose behalf no node is asked.
pub fn unknown_here(commands: &CommandTable, request: Request<'_>) -> Reply {
    let excerpt = excerpt_of(request);
    unknown_error(&excerpt, words_in_name(commands, excerpt[0]))
}

fn excerpt_of(request: Request<'_>) -> Vec<&[u8]> {
    request.args().take(QUOTED_BYTES / 2).map(|arg| &arg[..arg.len().min(QUOTED_BYTES)]).collect()
}

fn words_in_name(commands: &CommandTable, first: &[u8]) -> usize {
    let family = commands.named(&String::from_utf8_lossy(first));
    if family.is_some_and(|it| it.flags.container) { 2 } else { 1 }
}

/// A server's error for a name of this many words that it does not know.
fn unknown_error(args: &[&[u8]], words: usize) -> Reply {
    let text = |arg: &[u8]| String::from_utf8_lossy(arg).into_owned();
    if let (2, [family, subcommand, ..]) = (words, args) {
        let (family, subcommand) = (text(family).to_uppercase(), text(subcommand));
        return Reply::error(format!("ERR unknown subcommand '{subcommand}'. Try {family} HELP."));
    }
    let mut quoted = Vec::new();
    for arg in &args[1..] {
        let room = QUOTED_BYTES.saturating_sub(quoted.len());
        if room > 0 {
            quoted.extend([b"'", &arg[..arg.len().min(room)], b"' "].concat());
        }
    }
    let (name, quoted) = (text(args[0]), text(&quoted));
    Reply::error(format!("ERR unknown command '{name}', with args beginning with: {quoted}"))
}

/// Whether an inline request is the first line of an HTTP request, which `GET / HTTP/1.1` makes
/// look like a command.
pub fn is_http_request_line(request: Request<'_>) -> bool {
    request.arg_count() == 3
        && (request.arg(1).starts_with(b"/")
            || request.arg(1) == b"*"
            || request.arg(1).starts_with(b"http"))
        && matches!(request.arg(2), b"HTTP/1.0" | b"HTTP/1.1" | b"HTTP/2.0")
}
