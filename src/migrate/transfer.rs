//! Copies keys to their stored names by DUMP and RESTORE, never over an existing key.

use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::Error;
use super::report::{Key, KeyResult, Report};
use crate::cluster::{Gateway, Query};
use crate::config::KeyspaceSettings;
use crate::keyspace::{is_reserved, own_key, slot_of};
use crate::resp::Reply;

/// About how much is dumped at once, unless a single key is larger.
const BATCH_BYTES: i64 = 16 << 20;
/// What a key is taken to weigh on a server that does not tell.
const PRESUMED_BYTES: i64 = BATCH_BYTES / 256;

/// Where keys come from.
pub trait Source {
    /// The result of a key whose new name is free, in a dry run.
    const DRY_RUN: KeyResult;

    /// Runs the query that `question` makes of each key's name, and returns their replies in order.
    async fn ask_each(
        &mut self,
        keys: &[Key],
        question: fn(&[u8]) -> Query,
    ) -> Result<Vec<Reply>, Error>;

    /// Describes an error reply to a question.
    fn error(reply: Reply) -> Error;

    /// Finishes with a key whose new name holds the dumped value, perhaps from an earlier run.
    async fn finish(&self, key: &Key, dump: &[u8], was_there: bool) -> Result<KeyResult, Error>;
}

pub struct Transfer<'a> {
    gateway: &'a Rc<Gateway>,
    keyspace: &'a KeyspaceSettings,
    apply: bool,
    pub report: Report,
    pace: super::pace::Pace,
    batch: super::batch::Batch,
}

/// A value and the time that it has left.
struct Dump {
    payload: Bytes,
    /// In milliseconds; negative if it does not expire.
    time_to_live: i64,
    taken: Instant,
}

impl<'a> Transfer<'a> {
    pub fn new(
        gateway: &'a Rc<Gateway>,
        keyspace: &'a KeyspaceSettings,
        apply: bool,
        rate: Option<std::num::NonZeroU32>,
    ) -> Self {
        let (pace, batch) = (super::pace::Pace::new(rate), super::batch::Batch::new(gateway));
        Self { gateway, keyspace, apply, report: Report::new(!apply), pace, batch }
    }

    pub async fn run<S: Source>(
        &mut self,
        source: &mut S,
        mut keys: Vec<Key>,
    ) -> Result<(), Error> {
        keys.retain(|key| {
            let reason_to_skip = self.reason_to_skip(key);
            reason_to_skip.inspect(|result| self.report.record(key, *result)).is_none()
        });
        for some in keys.chunks(self.pace.portion(usize::MAX)) {
            self.pace.admit(some.len()).await;
            self.run_some(source, some).await?;
        }
        Ok(())
    }

    async fn run_some<S: Source>(&mut self, source: &mut S, keys: &[Key]) -> Result<(), Error> {
        if !self.apply {
            let results = try_join_all(keys.iter().map(|key| self.plan::<S>(key))).await?;
            self.record(keys, results);
            return Ok(());
        }
        let sizes = source.ask_each(keys, |key| Query::read(&[b"MEMORY", &b"USAGE"[..], key]));
        let size = |it: &Reply| it.as_integer().unwrap_or(PRESUMED_BYTES);
        let sizes: Vec<_> = sizes.await?.iter().map(size).collect();
        let mut start = 0;
        while start < keys.len() {
            let batch = &keys[start..][..batch_length(&sizes[start..])];
            let results = self.copy(source, batch).await?;
            self.record(batch, results);
            start += batch.len();
        }
        Ok(())
    }

    fn reason_to_skip(&self, key: &Key) -> Option<KeyResult> {
        if key.db >= self.keyspace.databases {
            return Some(KeyResult::NoDatabase);
        }
        is_reserved(&key.name).then_some(KeyResult::Reserved)
    }

    fn record(&mut self, keys: &[Key], results: Vec<KeyResult>) {
        keys.iter().zip(results).for_each(|(key, result)| self.report.record(key, result));
    }

    async fn plan<S: Source>(&self, key: &Key) -> Result<KeyResult, Error> {
        let target = self.keyspace.names.stored(key.db, &key.name);
        let exists = Query::read(&[b"EXISTS", &*target]);
        let exists = self.gateway.try_run(slot_of(&target), &exists).await?;
        Ok(if exists.as_integer() == Some(0) { S::DRY_RUN } else { KeyResult::NameTaken })
    }

    async fn copy<S: Source>(
        &mut self,
        source: &mut S,
        keys: &[Key],
    ) -> Result<Vec<KeyResult>, Error> {
        let dump = |key: &[u8]| {
            Query::transaction([Query::read(&[b"DUMP", key]), Query::read(&[b"PTTL", key])])
        };
        let replies = source.ask_each(keys, dump).await?;
        let (source, taken) = (&*source, Instant::now());
        let dumps = replies.into_iter().map(|reply| Dump::parse(reply, taken).map_err(S::error));
        let dumps = dumps.collect::<Result<Vec<_>, _>>()?;
        let limits = self.gateway.cluster.view().facts.limits;
        let is_sent =
            |dump: &Dump| dump.payload.len() <= limits.argument_bytes.min(limits.request_bytes);
        let mut sent = Vec::new();
        for (key, dump) in keys.iter().zip(&dumps) {
            let restorable =
                dump.as_ref().filter(|it| is_sent(it)).and_then(|it| Some((it, it.time_left()?)));
            sent.push(restorable.is_some());
            if let Some((dump, time_left)) = restorable {
                let (target, time_left) =
                    (self.keyspace.names.stored(key.db, &key.name), time_left.to_string());
                self.batch.add(
                    0,
                    &target,
                    &[b"RESTORE", &target, time_left.as_bytes(), &dump.payload],
                );
            }
        }
        // Whatever did not simply succeed goes the slow way, which finds out why.
        let (mut replies, this) = (self.batch.run().await.unwrap_or_default().into_iter(), &*self);
        try_join_all(keys.iter().zip(&dumps).zip(sent).map(|((key, dump), was_sent)| {
            let is_restored = was_sent && replies.next().is_some_and(|it| !it.is_error());
            async move {
                match dump {
                    Some(dump) if is_restored => source.finish(key, &dump.payload, false).await,
                    Some(dump) => Box::pin(this.deliver(source, key, dump)).await,
                    None => Ok(KeyResult::Gone),
                }
            }
        }))
        .await
    }

    async fn deliver(
        &self,
        source: &impl Source,
        key: &Key,
        dump: &Dump,
    ) -> Result<KeyResult, Error> {
        let target = self.keyspace.names.stored(key.db, &key.name);
        let (slot, payload) = (slot_of(&target), &dump.payload[..]);
        let limits = self.gateway.cluster.view().facts.limits;
        if payload.len() > limits.argument_bytes.min(limits.request_bytes) {
            return Ok(KeyResult::TooLarge);
        }
        let Some(time_left) = dump.time_left() else { return Ok(KeyResult::Gone) };
        let time_left = time_left.to_string();
        let restore = Query::repeatable(&[b"RESTORE", &*target, time_left.as_bytes(), payload]);
        let error = match self.gateway.try_run(slot, &restore).await {
            Ok(_) => return source.finish(key, payload, false).await,
            Err(error) => error,
        };
        if error.is_error_of("ERR Bad data format") {
            return Ok(KeyResult::Unreadable);
        } else if !error.is_error_of("BUSYKEY") {
            return Err(error.into());
        }
        let (script, scratch) = (include_bytes!("same_value.lua"), own_key(slot, "compare", b""));
        let compare = Query::repeatable(&[&b"EVAL"[..], script, b"2", &target, &scratch, payload]);
        match self.gateway.try_run(slot, &compare).await?.as_integer() {
            Some(1) => source.finish(key, payload, true).await,
            _ => Ok(KeyResult::Conflict),
        }
    }
}

impl Dump {
    /// Reads the reply to a transaction of DUMP and PTTL. `None` if the key does not exist.
    fn parse(reply: Reply, taken: Instant) -> Result<Option<Self>, Reply> {
        let parts = reply.into_result()?.elements().map(Reply::into_result);
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let [payload, time_to_live] = &parts[..] else { return Ok(None) };
        // PTTL gives -2 for a key that expired after DUMP had read it.
        let time_to_live = time_to_live.as_integer().filter(|time| *time >= -1);
        let parts = payload.to_bytes().zip(time_to_live);
        Ok(parts.map(|(payload, time_to_live)| Self { payload, time_to_live, taken }))
    }

    /// RESTORE's argument, to which zero means for ever. `None` if the time is up.
    fn time_left(&self) -> Option<i64> {
        if self.time_to_live < 0 {
            return Some(0);
        }
        Some(self.time_to_live - self.taken.elapsed().as_millis() as i64).filter(|left| *left > 0)
    }
}

/// How many of the keys with these sizes go into the next batch.
fn batch_length(sizes: &[i64]) -> usize {
    let mut bytes = 0_i64;
    let fitting = sizes.iter().take_while(|size| {
        bytes = bytes.saturating_add(**size);
        bytes <= BATCH_BYTES
    });
    fitting.count().max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_limited_in_keys_and_bytes_but_never_empty() {
        assert_eq!(batch_length(&[PRESUMED_BYTES; 1000]), 256);
        assert_eq!(batch_length(&[BATCH_BYTES / 2; 3]), 2);
        assert_eq!(batch_length(&[BATCH_BYTES * 2, 1]), 1);
    }

    #[test]
    fn a_key_in_its_last_millisecond_does_not_become_permanent() {
        let time_left = |time_to_live| {
            let reply = Reply::array(&[Reply::bulk("dump"), Reply::integer(time_to_live)]);
            Dump::parse(reply, Instant::now()).unwrap()?.time_left()
        };
        assert_eq!([-2, 0, -1].map(time_left), [None, None, Some(0)]);
    }
}
