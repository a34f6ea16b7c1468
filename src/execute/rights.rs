//! Asks the cluster what a client's user may do, for commands that no node sees as they were sent.

use std::ops::Range;

use super::checks::check_length;
use super::{Caller, Context, names};
use crate::cluster::Query;
use crate::command::{AcrossSlots, Call, Command, Kind, Local, Wide};
use crate::keyspace::{own_key, slot_of};
use crate::net::LARGE;
use crate::resp::Reply;

/// Whether the nodes may see only other commands in its place, and so not apply their ACL to it.
pub fn runs_as_another(command: &Command) -> bool {
    matches!(command.across_slots, AcrossSlots::Move | AcrossSlots::FirstOf)
        || command.kind == Kind::Wide(Wide::FlushDb)
        || command.kind == Kind::BetweenDatabases && command.has_sole_key()
}

/// Fails as a server would if the user may not run `call`, which has the client's own key names.
pub async fn approve(context: &Context, call: &Call) -> Result<(), Reply> {
    // A standalone server sees the command itself, unless it concerns the proxy.
    let is_forwarded = !matches!(call.command.kind, Kind::Local(_));
    if context.is_standalone() && (is_forwarded || context.facts().rank().0 < vec![7]) {
        return Ok(());
    }
    let Some(user) = &context.gateway.profile.user else {
        return approve_for_proxy(context, call).await;
    };
    check_databases(context, &user.username, databases_named(context, call)).await?;
    let mut forms = vec![names::stored_args(context.names(), context.db, call)];
    // Only the prepared call names the key in the other database.
    let between = (call.command.kind == Kind::BetweenDatabases)
        .then(|| names::to_stored(context, call.clone()).ok())
        .flatten();
    if let Some(prepared) = &between {
        forms.retain(|_| prepared.command.index != call.command.index);
        forms.push(prepared.view().args().map(Into::into).collect());
    }
    for args in forms {
        let answer = ask(context, &user.username, &args).await?;
        // Only the proxy has this command, so no rule can name it.
        if call.command.kind != Kind::Local(Local::ClientSetInfo)
            || !answer.is_error_of("ERR Command '")
        {
            denial_in(&answer).map_err(|error| with_own_names(call, error))?;
        }
    }
    Ok(())
}

fn with_own_names(call: &Call, error: Reply) -> Reply {
    names::to_original(call.command, error.raw()).unwrap_or(error)
}

/// For a client that acts as the proxy's own user, which need not have the right to ACL DRYRUN.
async fn approve_for_proxy(context: &Context, call: &Call) -> Result<(), Reply> {
    let args = names::stored_args(context.names(), context.db, call);
    let mut slots = call.key_positions.iter().map(|key| slot_of(&args[key.index]));
    let slot = slots.next().unwrap_or_else(|| context.cluster().any_slot());
    if call.key_positions.len() > 1 && slots.all(|other| other == slot)
        || call.key_positions.len() == 1 && !call.command.has_sole_key()
    {
        return Ok(());
    }
    let (gateway, lacks_dry_run) = (context.own_gateway(), &context.executor.lacks_dry_run);
    if !lacks_dry_run.get() && args.iter().all(|arg| arg.len() < LARGE) {
        let username = context.settings().cluster.username.clone().unwrap_or("default".into());
        let answer = gateway.run(slot, &dry_run(username.as_bytes(), &args)).await?;
        if !answer.is_error() {
            return denial_in(&answer).map_err(|error| with_own_names(call, error));
        }
        lacks_dry_run.set(!answer.is_error_of("BUSY"));
    }
    // A node looks at the rights before the arguments, and with these it can do nothing.
    let nothing = own_key(slot, "across", b"nothing");
    let mut harmless = vec![&nothing[..]; call.command.least_arg_count().max(2)];
    harmless[0] = call.command.name.as_bytes();
    let reply = gateway.run(slot, &Query::repeatable(&harmless)).await?;
    let is_denied = reply.is_error_of("NOPERM") && reply.text().ends_with("' command");
    if is_denied { Err(reply) } else { Ok(()) }
}

/// The databases that a command opens, beside the selected one.
fn databases_named(context: &Context, call: &Call) -> Range<u32> {
    let request = call.view();
    let index = match call.command.kind {
        Kind::Wide(Wide::FlushAll) => return 0..context.databases(),
        Kind::Local(Local::Select) => Some(1),
        Kind::BetweenDatabases if call.command.has_sole_key() => Some(2),
        Kind::BetweenDatabases => {
            (4..request.arg_count()).rfind(|index| request.is(index - 1, "db"))
        }
        _ => None,
    };
    let db =
        index.and_then(|index| names::database_numbered(context, request.integer(index)?).ok());
    db.map_or(0..0, |db| db..db + 1)
}

/// Applies the `db=` rules of Valkey 9.1. A node passes over the databases that it does not have.
pub async fn check_databases(
    context: &Caller,
    username: &[u8],
    mut wanted: Range<u32>,
) -> Result<(), Reply> {
    // A login may have waited for the cluster, so no earlier snapshot will do.
    let facts = context.context().facts().clone();
    let version = facts.greeting.field("version").map(|value| value.text()).unwrap_or_default();
    let version: Vec<u32> = version.split('.').flat_map(str::parse).collect();
    if wanted.end <= 1 || !facts.is_valkey() || version[..] < [9, 1][..] {
        return Ok(());
    }
    let question = Query::read(&[&b"ACL"[..], b"GETUSER", username]);
    let user = context.own_gateway().run(context.cluster().any_slot(), &question).await?;
    if user.is_error() {
        context.services().warn_once("the users' db= rules are not applied: the nodes refuse ACL GETUSER to the proxy's user".into());
        return Ok(());
    }
    let selectors = user.field("selectors").into_iter().flat_map(|selectors| selectors.elements());
    let grants_some =
        |rules: &Reply| rules.field("commands").is_some_and(|it| it.text() != "-@all");
    let lists = selectors.chain([user]).filter(grants_some).map(|rules| rules.field("databases"));
    let mut lists: Vec<_> =
        lists.map(|list| list.map_or("alldbs".into(), |it| it.text())).collect();
    let covers = |list: &String, db: u32| {
        list == "alldbs" || list.trim_start_matches("db=").split(',').any(|it| it.parse() == Ok(db))
    };
    let is_covered = lists.iter().any(|list| covers(list, wanted.end - 1));
    // The nodes apply every rule set that covers their database 0, whichever the client selects.
    lists.retain(|list| covers(list, 0));
    let is_allowed = lists.iter().all(|list| list == "alldbs")
        || wanted.all(|db| lists.iter().all(|list| covers(list, db)));
    match (is_allowed, is_covered) {
        (true, _) if !lists.is_empty() => Ok(()),
        (_, true) => Err(Reply::error(
            "NOPERM No permissions to access database. slotmux keeps all databases in the nodes' \
database 0: list that one too in each db= rule, and keep the user to its own with a \
key pattern such as ~__slotmux:1:*",
        )),
        _ => Err(Reply::error("NOPERM No permissions to access database")),
    }
}

/// Like [`approve`], for a command on stored names, which are what the cluster's patterns see.
pub async fn check(context: &Context, command: &[impl AsRef<[u8]>]) -> Result<(), Reply> {
    let Some(user) = &context.gateway.profile.user else { return Ok(()) };
    denial_in(&ask(context, &user.username, command).await?)
}

async fn ask(context: &Context, user: &[u8], command: &[impl AsRef<[u8]>]) -> Result<Reply, Reply> {
    command.iter().try_for_each(|arg| check_length(context, arg.as_ref()))?;
    Ok(context.own_gateway().run(context.cluster().any_slot(), &dry_run(user, command)).await?)
}

fn denial_in(answer: &Reply) -> Result<(), Reply> {
    let text = answer.text();
    Err(Reply::error(match answer {
        _ if *answer == Reply::OK => return Ok(()),
        _ if answer.is_error() => format!("NOPERM slotmux cannot check the user's rights: {text}"),
        _ => format!("NOPERM {}", text.replacen("This user", "this user", 1)),
    }))
}

/// A node answers with OK, or with a string that says what is denied.
pub fn dry_run(username: &[u8], command: &[impl AsRef<[u8]>]) -> Query {
    let start = [&b"ACL"[..], b"DRYRUN", username];
    Query::read(&Vec::from_iter(start.into_iter().chain(command.iter().map(AsRef::as_ref))))
}
