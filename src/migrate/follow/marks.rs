//! Tells a follower's copies from the keys that their destination had by itself.
//!
//! Each slot has a set with a number for each copy in it. So the follower needs no memory for them, a
//! later one knows them too, and a failover loses a mark only together with its copy.

use super::super::batch::{Batch, Pipeline};
use super::super::error::Error;
use super::end::{End, MARKS};
use crate::keyspace::{SLOT_COUNT, Slot, own_key, slot_of};

/// Adds SADD, SISMEMBER or SREM for whatever is stored in `db` under `stored`.
pub fn add(batch: &mut Batch, end: &End, command: &[u8], db: u32, stored: &[u8]) {
    let mut hash = sha1_smol::Sha1::from(db.to_be_bytes());
    hash.update(stored);
    // A set of up to 512 integers takes 8 bytes for each.
    let mark = hash.digest().bytes()[..8].iter().fold(0, |sum, byte| sum << 8 | i64::from(*byte));
    let set = own_key(slot_of(stored), MARKS, b"");
    batch.add(
        end.own_database(),
        &set,
        &[command, &set, itoa::Buffer::new().format(mark).as_bytes()],
    );
}

pub async fn delete_all(end: &End) -> Result<(), Error> {
    let mut batch = Batch::new(&end.gateway);
    for set in (0..SLOT_COUNT as Slot).map(|slot| own_key(slot, MARKS, b"")) {
        batch.add(end.own_database(), &set, &[b"UNLINK", &set]);
    }
    batch
        .run()
        .await?
        .into_iter()
        .try_for_each(|it| it.into_result().map(drop))
        .map_err(Error::from)
}
