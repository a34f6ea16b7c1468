//! Keeps the function libraries of the destination in step.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::super::batch::{Batch, flags};
use super::super::error::Error;
use super::copier::Copier;
use super::end::End;
use super::marks;
use crate::cluster::Query;
use crate::resp::Reply;

/// No key has this database, so a library's mark is no key's.
const MARKED_AS: u32 = u32::MAX;

/// The code of each library by its name, for each master. A server without functions has none.
async fn libraries(end: &End) -> Result<Vec<BTreeMap<Bytes, Bytes>>, Error> {
    let read = |list: Reply| {
        if list.is_error() && !list.is_error_of("ERR unknown command") {
            return Err(list.into());
        }
        let field = |it: &Reply, name| it.field(name)?.to_bytes();
        Ok(list
            .elements()
            .filter_map(|it| field(&it, "library_name").zip(field(&it, "library_code")))
            .collect())
    };
    end.on_masters(&["FUNCTION", "LIST", "WITHCODE"]).await?.into_iter().map(read).collect()
}

/// Returns a line for each library that cannot be copied.
pub async fn sync(copier: &Copier) -> Result<Vec<String>, Error> {
    let (end, mut problems) = (&copier.destination, Vec::new());
    if copier.origin.home.layout().is_some() && end.home.layout().is_some() {
        return Ok(problems);
    }
    let (wanted, present) = tokio::try_join!(libraries(&copier.origin), libraries(end))?;
    let wanted = BTreeMap::from_iter(wanted.into_iter().flatten());
    let names = std::collections::BTreeSet::from_iter(
        wanted.keys().chain(present.iter().flat_map(BTreeMap::keys)),
    );
    let mut batch = Batch::new(&end.gateway);
    for name in
        names.into_iter().filter(|name| present.iter().any(|it| it.get(*name) != wanted.get(*name)))
    {
        let (code, shown) = (wanted.get(name), name.escape_ascii());
        let is_taken = present.iter().filter_map(|it| it.get(name)).any(|it| Some(it) != code);
        marks::add(&mut batch, end, if is_taken { b"SISMEMBER" } else { b"SADD" }, MARKED_AS, name);
        if !flags(&mut batch).await?[0] && is_taken && !copier.replaces {
            problems.extend(
                code.map(|_| format!("the destination has another function library \"{shown}\"")),
            );
            continue;
        }
        let change = match code {
            Some(code) => Query::repeatable(&[&b"FUNCTION"[..], b"LOAD", b"REPLACE", code]),
            None => Query::repeatable(&[&b"FUNCTION"[..], b"DELETE", name]),
        };
        let replies = end.gateway.on_masters(&change).await?;
        let error = replies.iter().find(|it| it.1.is_error() && code.is_some());
        problems.extend(
            error.map(|it| format!("the function library \"{shown}\" is refused: {}", it.1.text())),
        );
    }
    Ok(problems)
}
