//! The errors in the reply to a transaction that was forwarded whole.

use memchr::memmem;

use crate::execute::Caller;
use crate::execute::names::without_stored_prefixes;
use crate::resp::Reply;

/// Counts the errors among the replies, and takes the stored names out of them.
pub fn amend(caller: &Caller, reply: &[u8]) -> Option<Reply> {
    if reply.starts_with(b"-") {
        caller.gateway.learn_from(reply);
        return without_stored_prefixes(reply).map(Reply::from_raw);
    }
    memmem::find(reply, b"\r\n-")?;
    let replies = Reply::from_raw(reply.to_vec()).elements().map(|reply| match reply.is_error() {
        true => {
            caller.services().discovery.metrics.errors.note(reply.raw());
            without_stored_prefixes(reply.raw()).map_or(reply, Reply::from_raw)
        }
        false => reply,
    });
    Some(Reply::array(&Vec::from_iter(replies)))
}
