//! Reads keys as dumps, in portions that fit in memory. Every kind of copy does so.

use std::borrow::Cow;

use bytes::Bytes;

use super::batch::Pipeline;
use super::error::Error;
use super::report::KeyResult;
use crate::cluster::Gateway;
use crate::keyspace::is_reserved;

/// About how much is dumped at once, unless a single key is larger.
const PORTION_BYTES: i64 = 8 << 20;
/// What a key is taken to weigh on a server that does not tell.
const PRESUMED_BYTES: i64 = PORTION_BYTES / 256;
/// A dump ends with the version of its format and a checksum.
const FOOTER: usize = 10;

/// A server's own database and name for a key.
pub type Place<'a> = (u32, Cow<'a, [u8]>);

#[derive(Clone, Default)]
pub struct Dump {
    pub payload: Bytes,
    /// As [`Expiry`] has asked for it; zero for never.
    pub expiry: i64,
}

/// How an expiry is read. The milliseconds are added to the server's answer.
#[derive(Clone, Copy)]
pub enum Expiry {
    Moment(i64),
    TimeLeft(i64),
}

impl Dump {
    pub fn body(&self) -> &[u8] {
        &self.payload[..self.payload.len().saturating_sub(FOOTER)]
    }

    /// Goes by the types that are known to be none, so that those of later servers count.
    pub fn may_be_stream(&self) -> bool {
        !matches!(self.payload.first(), Some(0..=14 | 16..=18 | 20 | 22..=25))
    }

    pub fn is_too_large_for(&self, destination: &Gateway) -> bool {
        // No server's limit is lower, so most keys are spared the look at it.
        self.payload.len() >= crate::net::LARGE && {
            let limits = destination.cluster.view().facts.limits;
            self.payload.len() > limits.argument_bytes.min(limits.request_bytes)
        }
    }
}

/// Why no client could use a key at a destination with so many databases.
pub fn obstacle(db: u32, name: &[u8], databases: u32) -> Option<KeyResult> {
    if db >= databases {
        return Some(KeyResult::NoDatabase);
    }
    is_reserved(name).then_some(KeyResult::Reserved)
}

/// Splits the keys by their sizes. Each comes with whether the server may have it.
pub async fn portions<'a, Key>(
    server: &mut impl Pipeline,
    keys: &'a [Key],
    place: impl Fn(&'a Key) -> Option<Place<'a>>,
) -> Result<Vec<Vec<(&'a Key, bool)>>, Error> {
    let ask = |(db, key): Place<'_>| server.add(db, &key, &[b"MEMORY", b"USAGE", &key]);
    let asked = Vec::from_iter(keys.iter().map(place).scan(ask, |ask, it| Some(it.map(ask))));
    let mut replies = server.run().await?.into_iter();
    let sizes = asked.into_iter().map(|asked| {
        let reply = asked.and_then(|()| replies.next()).filter(|it| !it.is_null())?;
        Some(reply.as_integer().unwrap_or(PRESUMED_BYTES))
    });
    Ok(split(keys.iter().zip(sizes)))
}

fn split<Key>(sizes: impl Iterator<Item = (Key, Option<i64>)>) -> Vec<Vec<(Key, bool)>> {
    let (mut portions, mut bytes) = (Vec::<Vec<_>>::new(), 0_i64);
    for (key, size) in sizes {
        bytes = bytes.saturating_add(size.unwrap_or(0));
        match portions.last_mut().filter(|_| bytes <= PORTION_BYTES) {
            Some(portion) => portion.push((key, size.is_some())),
            None => {
                portions.push(vec![(key, size.is_some())]);
                bytes = size.unwrap_or(0);
            }
        }
    }
    portions
}

/// `None` for a key that does not exist. One that is written meanwhile can get the later expiry.
pub async fn read<'a, Server: Pipeline>(
    server: &mut Server,
    places: impl Iterator<Item = Place<'a>>,
    expiry: Expiry,
) -> Result<Vec<Option<Dump>>, Error> {
    let (question, offset): (&[u8], _) = match expiry {
        Expiry::Moment(offset) => (b"PEXPIRETIME", offset),
        Expiry::TimeLeft(offset) => (b"PTTL", offset),
    };
    for (db, key) in places {
        server.add(db, &key, &[b"DUMP", &key]);
        server.add(db, &key, &[question, &key]);
    }
    let replies = server.run().await?;
    if let Some(error) = replies.iter().find(|it| it.is_error()) {
        return Err(Server::error(error.clone()));
    }
    let dumps = replies.chunks(2).map(|pair| {
        let expiry = expiry_of(pair[1].as_integer()?, offset)?;
        Some(Dump { payload: pair[0].to_bytes()?, expiry })
    });
    Ok(dumps.collect())
}

/// `None` for a key that has expired since DUMP read it.
fn expiry_of(answer: i64, offset: i64) -> Option<i64> {
    match answer {
        -1 => Some(0),
        ..-1 => None,
        time => Some(time.saturating_add(offset).max(1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_portion_is_limited_in_keys_and_bytes_but_never_empty() {
        let lengths = |sizes: &[i64]| {
            Vec::from_iter(split(sizes.iter().map(|it| ((), Some(*it)))).iter().map(Vec::len))
        };
        assert_eq!(lengths(&[PRESUMED_BYTES; 300]), [256, 44]);
        assert_eq!(lengths(&[PORTION_BYTES / 2; 3]), [2, 1]);
        assert_eq!(lengths(&[PORTION_BYTES * 2, 1]), [1, 1]);
    }

    #[test]
    fn a_key_in_its_last_millisecond_does_not_become_permanent() {
        assert_eq!([-2, 0, -1].map(|answer| expiry_of(answer, 0)), [None, Some(1), Some(0)]);
    }
}
