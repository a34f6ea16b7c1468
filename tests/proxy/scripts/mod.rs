//! EVAL, EVALSHA, SCRIPT, FUNCTION and FCALL.

mod busy;
mod cache;
mod cost;
mod functions;
mod globals;
mod mapped;
mod migration;
mod one_shard;
mod own_errors;
mod users;

use crate::support::Command;

/// `rest` is the key count, the keys and the arguments.
pub fn eval(script: &str, rest: &str) -> Command {
    Command::from(["EVAL", script]).args(rest.split_whitespace())
}

fn load(script: &str) -> Command {
    Command::from(["SCRIPT", "LOAD", script])
}

fn digest(script: &str) -> String {
    sha1_smol::Sha1::from(script).digest().to_string()
}

fn evalsha(script: &str, rest: &str) -> Command {
    Command::new(&format!("EVALSHA {} {rest}", digest(script)))
}

const INCREMENT: &str = "return redis.call('incr', KEYS[1])";
const READ: &str = "return redis.call('get', KEYS[1])";
