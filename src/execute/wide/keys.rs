//! KEYS and RANDOMKEY.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::count::KeyStats;
use super::walk::{Page, Walk, all_slots, read_from};
use crate::cluster::{Node, Query, Survey};
use crate::execute::Context;
use crate::execute::checks::check_length;
use crate::keyspace::slot_of;
use crate::resp::{Reply, RespWrite};

/// How many keys RANDOMKEY draws before it takes its database to be sparse, and scans.
const RANDOM_DRAWS: usize = 32;

pub async fn keys(context: &Context, pattern: &[u8]) -> Result<Reply, Reply> {
    let stored_pattern = context.names().scan_pattern(context.db, Some(pattern));
    let sent = stored_pattern.as_deref().unwrap_or(b"*");
    check_length(context, sent)?;
    let before = context.cluster().survey().await?;
    let replies = context.plain_gateway().on_masters(&Query::read(&[b"KEYS", sent])).await?;
    let after = context.cluster().survey().await?;
    let mut found = HashSet::new();
    for (master, reply) in replies {
        let keys = reply.into_result()?.elements().filter_map(|key| key.to_bytes());
        found.extend(keys.filter(|key| is_held_by(&before, &master, key)));
    }
    let mut moving = all_slots();
    moving.retain(|slot| !before.still_holds(&after, *slot) || before.holders(*slot).len() > 1);
    if !moving.is_empty() {
        let found = RefCell::new(&mut found);
        let keep = async |Page { mut keys, .. }: Page| {
            keys.retain(|key| {
                !found.borrow().contains(key) && context.visible_name(key, Some(pattern)).is_some()
            });
            let keys = existing(context, keys, None).await?;
            found.borrow_mut().extend(keys);
            Ok(())
        };
        Walk::new(context.plain_gateway(), after, stored_pattern).over(moving, &keep).await?;
    }
    Ok(Reply::build(|out| out.put_strings(&visible_names(context, &found, Some(pattern)))))
}

/// The names by which the client knows those of the stored keys that it can see.
pub fn visible_names<'a>(
    context: &Context,
    keys: impl IntoIterator<Item = &'a Bytes>,
    pattern: Option<&[u8]>,
) -> Vec<Bytes> {
    let visible = |key: &Bytes| Some(key.slice_ref(context.visible_name(key, pattern)?));
    keys.into_iter().filter_map(visible).collect()
}

/// A migration that was called off can leave keys on a master where no command finds them.
fn is_held_by(survey: &Survey, master: &Rc<Node>, key: &[u8]) -> bool {
    survey.holders(slot_of(key)).iter().any(|index| Rc::ptr_eq(&survey.masters[*index], master))
}

/// Those of a walk's keys that are of the given type, or of any. A slot's listing includes keys
/// that have expired and are yet to be removed.
pub async fn existing(
    context: &Context,
    keys: Vec<Bytes>,
    kind: Option<&[u8]>,
) -> Result<Vec<Bytes>, Reply> {
    let gateway = context.plain_gateway();
    let checks = keys.into_iter().map(async |key| {
        let reply = gateway.run(slot_of(&key), &Query::read(&[&b"TYPE"[..], &key])).await?;
        let fits = match kind {
            Some(kind) => reply.into_result()?.text().as_bytes().eq_ignore_ascii_case(kind),
            None => reply.as_bytes() != Some(b"none"),
        };
        Ok::<_, Reply>(fits.then_some(key))
    });
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}

pub async fn random_key(context: &Context) -> Result<Reply, Reply> {
    let survey = context.cluster().survey().await?;
    let sizes = KeyStats::of_all(&context.plain_gateway(), &survey).await;
    let sizes = sizes.into_iter().map(|stats| stats.map_or(0, |it| it.keys).max(1));
    let mut masters = Vec::from_iter(survey.masters.iter().zip(sizes));
    // Sorting by exponential delays gives a random order that favours masters by their size.
    masters.sort_by_cached_key(|(_, size)| (-fastrand::f64().ln() / *size as f64).to_bits());
    let choose =
        |keys: Vec<_>| fastrand::choice(visible_names(context, &keys, None)).map(Reply::bulk);
    for (master, _) in masters {
        let mut keys = draw(context, master, RANDOM_DRAWS).await?;
        keys.retain(|key| is_held_by(&survey, master, key));
        if let Some(name) = choose(keys) {
            return Ok(name);
        }
    }
    // The answer ends the walk as an error would.
    let stop = async |page: Page| choose(page.keys).map_or(Ok(()), Err);
    let pattern = context.names().scan_pattern(context.db, None);
    let ending = Walk::new(context.plain_gateway(), survey, pattern).over(all_slots(), &stop).await;
    ending.err().unwrap_or(Reply::null(context.protocol())).into_result()
}

/// Random stored keys; none from a master that is empty or out of reach.
pub async fn draw(context: &Context, master: &Rc<Node>, count: usize) -> Result<Vec<Bytes>, Reply> {
    let (gateway, query) = (context.plain_gateway(), Query::read(&["RANDOMKEY"]));
    let replies = join_all((0..count).map(|_| read_from(&gateway, master, &query))).await;
    let keys = replies.into_iter().flatten().filter(|reply| !reply.is_null());
    keys.map(|reply| Ok(reply.into_result()?.to_bytes().unwrap_or_default())).collect()
}
