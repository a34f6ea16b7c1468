//! A sample of the keys that a server holds, with their sizes. It reads no value.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::samples::{SAMPLE_SIZE, SampledKey};
use crate::advice::Member;
use crate::cluster::Connection;
use crate::execute::wide::split_page;
use crate::migrate::database_sizes;
use crate::resp::RespWrite;

const PAGE: &str = "200";
const BETWEEN_PAGES: Duration = Duration::from_millis(1);
const DURATION: Duration = Duration::from_secs(5);

pub struct Survey {
    pub keys: Vec<SampledKey>,
    pub total: u64,
}

/// `None` if the server holds no key, or will not list them.
pub async fn take(mut connection: Connection) -> Option<Survey> {
    let survey = timeout(2 * DURATION, sample(&mut connection)).await.ok()??;
    (!survey.keys.is_empty()).then_some(survey)
}

async fn sample(connection: &mut Connection) -> Option<Survey> {
    let sizes = database_sizes(&connection.call(&["INFO", "keyspace"]).await.ok()?.text());
    let (total, mut keys) = (sizes.iter().map(|(_, size)| size).sum::<u64>(), Vec::new());
    for &(db, size) in &sizes {
        connection.call(&["SELECT", &db.to_string()]).await.ok()?.into_result().ok()?;
        let quota = SAMPLE_SIZE as f64 * size as f64 / total as f64;
        let (first, start, mut cursor) = (keys.len(), Instant::now(), 0);
        loop {
            let page = connection.call(&["SCAN", &cursor.to_string(), "COUNT", PAGE]).await.ok()?;
            let (next, mut names) = split_page(page).ok()?;
            names.truncate((quota - (keys.len() - first) as f64).ceil() as usize);
            let mut requests = Vec::new();
            names.iter().for_each(|name| requests.put_strings(&[&b"MEMORY"[..], b"USAGE", name]));
            connection.send(&requests).await.ok()?;
            for name in names {
                let bytes =
                    connection.receive().await.ok()?.as_integer().unwrap_or(0).unsigned_abs();
                keys.push(SampledKey { db, name: Member::key(&name).name, bytes, weight: 1.0 });
            }
            cursor = next;
            let is_late = start.elapsed() > DURATION / sizes.len() as u32;
            if cursor == 0 || (keys.len() - first) as f64 >= quota || is_late {
                break;
            }
            sleep(BETWEEN_PAGES).await;
        }
        let weight = size as f64 / (keys.len() - first) as f64;
        keys[first..].iter_mut().for_each(|key| key.weight = weight);
    }
    Some(Survey { keys, total })
}
