//! Reads what a server says about itself and about the commands that it denies.

use crate::resp::Reply;

/// Whether a reply to a well-formed command says that the node never runs it for this user.
pub fn is_denial(reply: &Reply) -> bool {
    reply.is_error_of("NOPERM") || reply.is_error_of("ERR")
}

/// A field of the text that INFO or CLUSTER INFO returns.
pub fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
