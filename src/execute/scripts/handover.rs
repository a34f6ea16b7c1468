//! Passes the scripts that proxies know to the other side of a switch, by way of the cluster.

use std::collections::HashSet;
use std::rc::Rc;

use super::digest::{Digest, hex, parse_digest};
use super::in_cluster::{LONGEST_SCRIPT, Origin, SAVE};
use super::store::Store;
use crate::cluster::{Gateway, Query};
use crate::resp::Reply;

/// The scripts that have been dealt with.
#[derive(Default)]
pub struct Handover(HashSet<(bool, Digest)>);

impl Handover {
    /// The commands for slot 0 that save the store's other scripts.
    pub fn saves(&mut self, store: &Store) -> Vec<Vec<Vec<u8>>> {
        let mut scripts = store.all();
        scripts.retain(|(is_loaded, it)| {
            it.text.len() <= LONGEST_SCRIPT && self.0.insert((*is_loaded, it.digest))
        });
        let saves = scripts.into_iter().map(|(is_loaded, script)| {
            let key = if is_loaded { Origin::Loaded } else { Origin::Evaluated }.key();
            [b"EVAL", SAVE, b"1", &key, &hex(&script.digest), &script.text].map(Vec::from).into()
        });
        saves.collect()
    }

    /// Loads the other saved scripts into every master of `destination`. A body that only came with
    /// EVAL may be of a user who is denied that command, so it goes only if `trusts_evaluated`.
    pub async fn load(
        &mut self,
        cluster: &Rc<Gateway>,
        destination: &Rc<Gateway>,
        trusts_evaluated: bool,
    ) -> Result<(), Reply> {
        for origin in
            [Origin::Loaded].into_iter().chain(trusts_evaluated.then_some(Origin::Evaluated))
        {
            let key = origin.key();
            for field in cluster.try_run(0, &Query::read(&[b"HKEYS", &key[..]])).await?.elements() {
                let field = field.as_bytes().unwrap_or_default();
                let Some(digest) = parse_digest(field).filter(|it| !self.0.contains(&(true, *it)))
                else {
                    continue;
                };
                let body = cluster.try_run(0, &Query::read(&[b"HGET", &key[..], field])).await?;
                if let Some(body) = body.as_bytes() {
                    // One that does not compile did not run before either.
                    destination
                        .on_masters(&Query::repeatable(&[b"SCRIPT", &b"LOAD"[..], body]))
                        .await?;
                }
                self.0.insert((true, digest));
            }
        }
        Ok(())
    }
}
