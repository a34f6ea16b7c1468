//! Which `keyspace` settings the running proxies use. Older proxies announce nothing else.
//!
//! One sorted set has a member for each layout, whose score is the moment at which that claim
//! lapses. Older proxies write whole numbers, and members of the fleet add a half.

use std::sync::Arc;
use std::time::Duration;

use super::records::{Moment, Problem, Records, after, command, key};
use crate::cluster::Discovery;
use crate::config::KeyspaceSettings;

/// A claim outlasts this many of its proxy's periods.
const PERIODS_CLAIMED: u32 = 3;
/// A claim is renewed when less is left of it than a period and this.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Claim {
    pub layout: String,
    pub end: Moment,
    pub is_of_older_proxy: bool,
}

/// For a layout that a switch has left.
pub async fn withdraw(records: &Records, layout: &str) -> Result<(), Problem> {
    records.call(&[command!["ZADD", key(""), "XX", "0.5", layout]]).await.map(drop)
}

pub async fn read(records: &Records) -> Result<Vec<Claim>, Problem> {
    let range = format!("{} +inf BYSCORE LIMIT 0 16", records.now().await?);
    let claims = records.scored("", &range).await?.into_iter().map(|(layout, end)| Claim {
        layout: layout.text(),
        end: end as Moment,
        is_of_older_proxy: end.fract() == 0.0,
    });
    Ok(claims.collect())
}

/// Renews the claim for `own`, unless another proxy has just done so.
pub async fn renew(
    records: &Records,
    claims: &[Claim],
    own: &str,
    period: Duration,
) -> Result<(), Problem> {
    let (now, key) = (records.now().await?, key(""));
    let present = claims.iter().find(|claim| claim.layout == own);
    // Writing over the claim of an older proxy would hide that it is there.
    let margin = |claim: &Claim| if claim.is_of_older_proxy { period / 2 } else { MARGIN };
    if present.is_some_and(|claim| claim.end > after(now, period + margin(claim))) {
        return Ok(());
    }
    let end = after(now, period * PERIODS_CLAIMED);
    let score = format!("{end}.5");
    let renewal =
        [command!["ZADD", key, "GT", &*score, own], command!["PEXPIREAT", key, end, "GT"]];
    if records.call(&renewal).await?.as_integer() == Some(1) || present.is_none() {
        let clean_up = command!["ZREMRANGEBYSCORE", key, "-inf", now];
        records.call(&[command!["PEXPIREAT", key, end, "NX"], clean_up]).await?;
    }
    Ok(())
}

pub async fn has_older_proxies(records: &Records) -> Result<bool, Problem> {
    Ok(read(records).await?.iter().any(|claim| claim.is_of_older_proxy))
}

/// The other layouts, sorted.
pub fn others(claims: &[Claim], own: &str) -> Vec<String> {
    let mut others = Vec::from_iter(claims.iter().map(|claim| claim.layout.clone()));
    others.retain(|layout| layout != own);
    others.sort();
    others
}

pub fn explain(own: &str, others: &[String]) -> String {
    format!(
        "running proxies have other keyspace settings, and so see other keys: \
         {others:?} there, {own:?} here"
    )
}

/// Says so if a running proxy has other settings. Writes nothing.
pub async fn disagreement(
    discovery: &Arc<Discovery>,
    keyspace: &KeyspaceSettings,
) -> Result<Option<String>, Problem> {
    let own = keyspace.layout().to_string();
    let others = others(&read(&Records::new(discovery.clone())).await?, &own);
    Ok((!others.is_empty()).then(|| explain(&own, &others)))
}
