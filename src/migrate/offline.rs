//! How `import` and `remap` write with the writers stopped.
//!
//! They leave no marks, and need fewer rights than a follower. A key is written only where none
//! exists, and an old name goes only when the new one holds the same value. So any run can be cut
//! off and repeated.

use std::num::NonZeroU32;
use std::rc::Rc;

use super::batch::{Batch, Pipeline, flags};
use super::dumps::{self, Dump, Expiry, Place};
use super::error::Error;
use super::pace::Pace;
use super::report::{Key, KeyResult, Report};
use crate::cluster::Gateway;
use crate::config::KeyspaceSettings;
use crate::keyspace::{own_key, slot_of};

/// Returns 1 if KEYS[1] is gone, or 0 if it no longer has the dump whose SHA-1 is ARGV[1].
const DELETE_IF_UNCHANGED: &[u8] = b"local dump = redis.call('DUMP', KEYS[1]) \
    if dump and redis.sha1hex(dump) ~= ARGV[1] then return 0 end \
    redis.call('UNLINK', KEYS[1]) return 1";

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Copy,
    /// The origin is the cluster itself, and the old names are deleted.
    Move,
}

pub struct Transfer<'a, Origin> {
    pub origin: Origin,
    purpose: Purpose,
    gateway: &'a Rc<Gateway>,
    cluster: Batch,
    keyspace: &'a KeyspaceSettings,
    pace: Pace,
    apply: bool,
    pub report: Report,
}

type Dumped<'k> = (&'k Key, Dump);

impl<'a, Origin: Pipeline> Transfer<'a, Origin> {
    pub fn new(
        (origin, purpose): (Origin, Purpose),
        gateway: &'a Rc<Gateway>,
        keyspace: &'a KeyspaceSettings,
        apply: bool,
        rate: Option<NonZeroU32>,
    ) -> Self {
        let (cluster, pace) = (Batch::resending(gateway), Pace::new(rate));
        let report = Report::new(!apply);
        Self { origin, purpose, gateway, cluster, keyspace, pace, apply, report }
    }

    pub async fn run(&mut self, mut keys: Vec<Key>) -> Result<(), Error> {
        keys.retain(|key| {
            let obstacle = dumps::obstacle(key.db, &key.name, self.keyspace.databases);
            obstacle.inspect(|result| self.report.record(key, *result)).is_none()
        });
        for some in keys.chunks(self.pace.portion(usize::MAX)) {
            self.pace.admit(some.len()).await;
            if self.apply { self.copy(some).await? } else { self.rehearse(some).await? }
        }
        Ok(())
    }

    async fn rehearse(&mut self, keys: &[Key]) -> Result<(), Error> {
        for key in keys {
            let target = self.keyspace.names.stored(key.db, &key.name);
            self.cluster.add(0, &target, &[b"EXISTS", &target]);
        }
        for (key, exists) in keys.iter().zip(flags(&mut self.cluster).await?) {
            let result = match self.purpose {
                _ if exists => KeyResult::NameTaken,
                Purpose::Copy => KeyResult::WouldCopy,
                Purpose::Move => KeyResult::WouldMove,
            };
            self.report.record(key, result);
        }
        Ok(())
    }

    async fn copy<'k>(&mut self, keys: &'k [Key]) -> Result<(), Error> {
        let is_move = self.purpose == Purpose::Move;
        let place = |key: &'k Key| -> Place<'k> {
            (if is_move { 0 } else { key.db }, key.source[..].into())
        };
        for portion in dumps::portions(&mut self.origin, keys, |key| Some(place(key))).await? {
            let keys = || portion.iter().map(|it| it.0);
            let dumps = dumps::read(&mut self.origin, keys().map(place), Expiry::TimeLeft(0));
            let (restored, taken) = {
                let dumps = dumps.await?;
                self.restore(keys().zip(dumps)).await?
            };
            let same = self.compare(taken).await?;
            self.finish(restored, KeyResult::Copied).await?;
            self.finish(same, KeyResult::AlreadyThere).await?;
        }
        Ok(())
    }

    /// Returns the keys that it has written, and those whose names are taken.
    async fn restore<'k>(
        &mut self,
        keys: impl Iterator<Item = (&'k Key, Option<Dump>)>,
    ) -> Result<(Vec<Dumped<'k>>, Vec<Dumped<'k>>), Error> {
        let mut sent = Vec::new();
        for (key, dump) in keys {
            match dump {
                None => self.report.record(key, KeyResult::Gone),
                Some(dump) if dump.is_too_large_for(self.gateway) => {
                    self.report.record(key, KeyResult::TooLarge)
                }
                Some(dump) => {
                    let target = self.keyspace.names.stored(key.db, &key.name);
                    let time_left = dump.expiry.to_string();
                    let restore = [b"RESTORE", &*target, time_left.as_bytes(), &dump.payload];
                    self.cluster.add(0, &target, &restore);
                    sent.push((key, dump));
                }
            }
        }
        let (mut restored, mut taken) = (Vec::new(), Vec::new());
        for (key, reply) in sent.into_iter().zip(self.cluster.run().await?) {
            match reply.into_result() {
                Ok(_) => restored.push(key),
                Err(error) if error.is_error_of("BUSYKEY") => taken.push(key),
                Err(error) if error.is_error_of("ERR Bad data format") => {
                    self.report.record(key.0, KeyResult::Unreadable)
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok((restored, taken))
    }

    /// Returns the keys whose new names hold the same value, perhaps from an earlier run.
    async fn compare<'k>(&mut self, keys: Vec<Dumped<'k>>) -> Result<Vec<Dumped<'k>>, Error> {
        for (key, dump) in &keys {
            let target = self.keyspace.names.stored(key.db, &key.name);
            let scratch = own_key(slot_of(&target), "compare", b"");
            let script = include_bytes!("same_value.lua");
            self.cluster.add(
                0,
                &target,
                &[b"EVAL", script, b"2", &target, &scratch, &dump.payload],
            );
        }
        let mut same = Vec::new();
        for (key, is_same) in keys.into_iter().zip(flags(&mut self.cluster).await?) {
            if is_same { same.push(key) } else { self.report.record(key.0, KeyResult::Conflict) }
        }
        Ok(same)
    }

    /// For keys whose new names hold their dumps. `if_copied` is their result unless they move.
    async fn finish(&mut self, keys: Vec<Dumped<'_>>, if_copied: KeyResult) -> Result<(), Error> {
        if self.purpose == Purpose::Copy {
            keys.iter().for_each(|(key, _)| self.report.record(key, if_copied));
            return Ok(());
        }
        for (Key { source, .. }, dump) in &keys {
            let digest = sha1_smol::Sha1::from(&dump.payload).digest().to_string();
            let delete = [b"EVAL", DELETE_IF_UNCHANGED, b"1", source, digest.as_bytes()];
            self.cluster.add(0, source, &delete);
        }
        for ((key, _), is_gone) in keys.iter().zip(flags(&mut self.cluster).await?) {
            self.report.record(key, if is_gone { KeyResult::Moved } else { KeyResult::Changed });
        }
        Ok(())
    }
}
