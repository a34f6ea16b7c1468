//! A sample of the keys that a server holds, with their sizes. It reads no value.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::samples::{SAMPLE_SIZE, SampledKey};
use crate::advice::Member;
use crate::cluster::Connection;
use crate::execute::wide::split_page;
use crate::migrate::database_sizes;
use crate::resp::RespWrite;

const PAGE: &str = "200";
const MOST_USED: usize = 1000;
const BETWEEN_PAGES: Duration = Duration::from_millis(1);
const DURATION: Duration = Duration::from_secs(5);

pub struct Survey {
    pub keys: Vec<SampledKey>,
    pub total: u64,
}

/// `None` if the server holds no key, or will not list them.
pub async fn take(mut connection: Connection, used: &[SampledKey]) -> Option<Survey> {
    let used = &used[..used.len().min(MOST_USED)];
    let survey = timeout(2 * DURATION, sample(&mut connection, used)).await.ok()??;
    (!survey.keys.is_empty()).then_some(survey)
}

async fn sample(connection: &mut Connection, used: &[SampledKey]) -> Option<Survey> {
    let sizes = database_sizes(&connection.call(&["INFO", "keyspace"]).await.ok()?.text());
    let (total, mut keys) = (sizes.iter().map(|(_, size)| size).sum::<u64>(), Vec::new());
    for &(db, size) in &sizes {
        connection.call(&["SELECT", &db.to_string()]).await.ok()?.into_result().ok()?;
        // A busy key can hold much of the data, and is too rare for the sample to have.
        let used = Vec::from_iter(used.iter().filter(|key| key.db == db).map(|key| &key.name[..]));
        let mut measured = measure(connection, db, &used).await?;
        measured.retain(|key| key.bytes > 0);

        let (quota, time) =
            (SAMPLE_SIZE as f64 * size as f64 / total as f64, DURATION / sizes.len() as u32);
        let mut others = scan(connection, db, quota.ceil() as usize, time).await?;
        let names = HashSet::<_>::from_iter(measured.iter().map(|key| &key.name));
        others.retain(|key| !names.contains(&key.name));
        let weight = size.saturating_sub(measured.len() as u64) as f64 / others.len() as f64;
        keys.extend(others.into_iter().map(|key| SampledKey { weight, ..key }));
        keys.extend(measured);
    }
    Some(Survey { keys, total })
}

async fn scan(
    connection: &mut Connection,
    db: u32,
    quota: usize,
    time: Duration,
) -> Option<Vec<SampledKey>> {
    let (mut keys, start, mut cursor) = (Vec::new(), Instant::now(), 0);
    loop {
        let page = connection.call(&["SCAN", &cursor.to_string(), "COUNT", PAGE]).await.ok()?;
        let (next, names) = split_page(page).ok()?;
        keys.extend(measure(connection, db, &names[..names.len().min(quota - keys.len())]).await?);
        if next == 0 || keys.len() == quota || start.elapsed() > time {
            return Some(keys);
        }
        cursor = next;
        sleep(BETWEEN_PAGES).await;
    }
}

/// A key that is gone, or whose size is denied, has 0 bytes.
async fn measure(
    connection: &mut Connection,
    db: u32,
    names: &[impl AsRef<[u8]>],
) -> Option<Vec<SampledKey>> {
    let (mut requests, mut keys) = (Vec::new(), Vec::new());
    names.iter().for_each(|name| requests.put_strings(&[&b"MEMORY"[..], b"USAGE", name.as_ref()]));
    connection.send(&requests).await.ok()?;
    for name in names {
        let bytes = connection.receive().await.ok()?.as_integer().unwrap_or(0).unsigned_abs();
        keys.push(SampledKey { db, name: Member::key(name.as_ref()).name, bytes, weight: 1.0 });
    }
    Some(keys)
}
