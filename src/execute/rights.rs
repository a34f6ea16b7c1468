//! Asks the cluster what a client's user may do, for commands that no node sees as they were sent.

use super::{Context, check_length, names};
use crate::cluster::Unit;
use crate::command::{Call, Kind, Local};
use crate::resp::Reply;

/// Fails as a server would if the user may not run `call`, which has the client's own key names.
pub async fn approve(context: &Context, call: &Call) -> Result<(), Reply> {
    let mut forms = vec![names::stored_args(context.names(), context.db, call)];
    // Only the prepared call names the key in the other database.
    let between = (call.command.kind == Kind::BetweenDatabases)
        .then(|| names::to_stored(context, call.clone()).ok())
        .flatten();
    if let Some(prepared) = &between {
        forms.retain(|_| prepared.command.name != call.command.name);
        forms.push(prepared.view().args().map(Into::into).collect());
    }
    for args in forms {
        match check(context, &args).await {
            // Only the proxy has this command, so no rule can name it.
            Err(error)
                if call.command.kind == Kind::Local(Local::ClientSetInfo)
                    && error.is_error_of(&format!("{UNCHECKED}ERR Command '")) => {}
            result => result
                .map_err(|error| names::to_original(call.command, error.raw()).unwrap_or(error))?,
        }
    }
    Ok(())
}

const UNCHECKED: &str = "NOPERM slotmux cannot check the user's rights: ";

/// Like [`approve`], for a command on stored names, which are what the cluster's patterns see.
pub async fn check(context: &Context, command: &[impl AsRef<[u8]>]) -> Result<(), Reply> {
    let Some(user) = &context.gateway.profile.user else { return Ok(()) };
    command.iter().try_for_each(|arg| check_length(context, arg.as_ref()))?;
    let question = dry_run(&user.username, command);
    let verdict = context.own_gateway().run(context.cluster().any_slot(), &question).await?;
    let text = verdict.text();
    Err(Reply::error(match verdict {
        _ if verdict == Reply::OK => return Ok(()),
        _ if verdict.is_error() => format!("{UNCHECKED}{text}"),
        _ => format!("NOPERM {}", text.replacen("This user", "this user", 1)),
    }))
}

/// A node answers with OK, or with a string that says what is denied.
pub fn dry_run(username: &[u8], command: &[impl AsRef<[u8]>]) -> Unit {
    let start = [&b"ACL"[..], b"DRYRUN", username];
    Unit::read(&Vec::from_iter(start.into_iter().chain(command.iter().map(AsRef::as_ref))))
}
