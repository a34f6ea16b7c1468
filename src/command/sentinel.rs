//! The syntax of SENTINEL, which no node of a cluster knows.

use crate::resp::{Reply, Request};

#[derive(Clone, Copy)]
pub enum Sentinel {
    Masters,
    MyId,
    /// The others name a master.
    Master,
    Address,
    /// Its replicas, or the other Sentinels.
    Others,
    CheckQuorum,
}

/// Each subcommand, and whether it takes a master's name.
const SUBCOMMANDS: [(&str, Sentinel, bool); 9] = [
    ("masters", Sentinel::Masters, false),
    ("myid", Sentinel::MyId, false),
    ("master", Sentinel::Master, true),
    ("get-master-addr-by-name", Sentinel::Address, true),
    ("get-primary-addr-by-name", Sentinel::Address, true),
    ("replicas", Sentinel::Others, true),
    ("slaves", Sentinel::Others, true),
    ("sentinels", Sentinel::Others, true),
    ("ckquorum", Sentinel::CheckQuorum, true),
];

impl Sentinel {
    /// `None` for any other command.
    pub fn parse(request: Request<'_>) -> Option<Result<Self, Reply>> {
        let arity_error = |name| {
            Reply::error(format!("ERR wrong number of arguments for 'sentinel{name}' command"))
        };
        request.is(0, "sentinel").then(|| match SUBCOMMANDS.iter().find(|it| request.is(1, it.0)) {
            Some(&(_, it, is_named)) if request.arg_count() == 2 + usize::from(is_named) => Ok(it),
            Some((name, ..)) => Err(arity_error(format!("|{name}"))),
            None if request.arg_count() == 1 => Err(arity_error(String::new())),
            None => Err(Reply::refusal(format!(
                "as a Sentinel, the proxy answers only {}",
                SUBCOMMANDS.map(|(name, ..)| name.to_uppercase()).join(", ")
            ))),
        })
    }
}
