//! `slotmux remap`, and the part of `slotmux check` that says when it is needed.

use std::rc::Rc;

use futures_util::future::try_join_all;

use super::follow::{Direction, Ending, FollowOptions, Job, ledger_of};
use super::hidden::HiddenKeys;
use super::report::{Key, KeyResult, keys, progress_bar};
use super::transfer::{Source, Transfer};
use super::{Error, native_databases};
use crate::cluster::{Gateway, Query};
use crate::config::KeyspaceSettings;
use crate::fleet::disagreement;
use crate::keyspace::slot_of;
use crate::resp::Reply;

/// A check stops after about this many keys.
const KEYS_CHECKED: u64 = 1_000_000;

/// Returns 1 if KEYS[1] is gone, or 0 if it no longer has the dump whose SHA-1 is ARGV[1].
const DELETE_IF_UNCHANGED: &str = "local dump = redis.call('DUMP', KEYS[1]) \
    if dump and redis.sha1hex(dump) ~= ARGV[1] then return 0 end \
    redis.call('UNLINK', KEYS[1]) return 1";

#[derive(Debug, clap::Args)]
pub struct RemapOptions {
    /// Move the keys; without it, only report what would be moved
    #[arg(long)]
    pub apply: bool,
    /// Move them even while proxies with other keyspace settings are running
    #[arg(long, requires = "apply")]
    pub force: bool,
    #[command(flatten)]
    pub following: FollowOptions,
}

/// Moves each key that `keyspace` hides to the name under which clients see it.
pub async fn remap(
    gateway: &Rc<Gateway>,
    settings: &crate::config::Settings,
    options: &RemapOptions,
) -> Result<Ending, Error> {
    let (keyspace, following) = (&settings.keyspace, &options.following);
    if following.follow || following.discard {
        let job = Job { cluster: gateway, settings, options: following, apply: options.apply };
        return job.run(Direction::Remap).await;
    } else if following.replace {
        return Err(Error::Refused("--replace needs --follow".into()));
    }
    // This also stops a run without the usual --config, which would undo every pin.
    if options.apply
        && !options.force
        && disagreement(&gateway.cluster.discovery, keyspace)
            .await
            .map_err(|_| Error::UnknownProxies)?
            .is_some()
    {
        return Err(Error::OtherProxies);
    }
    if options.apply {
        Job::make_way(gateway, settings, true).await?;
    }
    let mut scan = HiddenKeys::start(gateway, keyspace).await?;
    let mut transfer = Transfer::new(gateway, keyspace, options.apply, following.rate);
    let progress = progress_bar(scan.total);
    while let Some(hidden) = scan.next().await? {
        transfer.run(&mut OldNames(gateway), hidden).await?;
        progress.set_position(scan.scanned.min(scan.total));
    }
    scan.confirm().await?;
    transfer.report.out_of_reach = native_databases(&gateway.cluster.discovery).await;
    Ok(transfer.report.into())
}

/// One line for each way in which `keyspace` disagrees with the cluster's keys or other proxies.
pub async fn problems(
    gateway: &Rc<Gateway>,
    keyspace: &KeyspaceSettings,
) -> Result<Vec<String>, Error> {
    let decisions = ledger_of(gateway).read_cluster().await.unwrap_or_default().decisions;
    let own = crate::fleet::Home::Cluster(keyspace.layout());
    if *decisions.resolve(&own) != own {
        let home = decisions.resolve(&own);
        return Ok(vec![format!(
            "these settings are outdated: the proxies have switched to {home}"
        )]);
    }
    // Each key of a remap has two names until the end, of which one is hidden.
    if decisions.following.iter().chain(&decisions.untidy).any(|it| it.server().is_none()) {
        return Err(Error::Refused("a `remap --follow` has not ended".into()));
    }
    let mut scan = HiddenKeys::start(gateway, keyspace).await?;
    let (mut by_pins, mut by_databases) = (None, None);
    let mut scope = String::new();
    while let Some(hidden) = scan.next().await? {
        for key in hidden {
            let found = if key.db < keyspace.databases { &mut by_pins } else { &mut by_databases };
            found.get_or_insert((0, key)).0 += 1;
        }
        if scan.scanned >= KEYS_CHECKED {
            scope = format!(" of the first {}", scan.scanned);
            break;
        }
    }
    let causes = [
        (by_pins, "keyspace.pins", "`slotmux remap` moves them into sight"),
        (by_databases, "keyspace.databases", "raise it to see them"),
    ];
    let hidden = causes.into_iter().filter_map(|(found, setting, remedy)| {
        let (count, example) = found?;
        Some(format!("{setting} hides {}{scope}, such as {example}; {remedy}", keys(count)))
    });
    let disagreement = disagreement(&gateway.cluster.discovery, keyspace).await;
    Ok(hidden.chain(disagreement.ok().flatten()).collect())
}

/// The cluster itself, as the source of keys that were stored under other settings.
struct OldNames<'a>(&'a Rc<Gateway>);

impl Source for OldNames<'_> {
    const DRY_RUN: KeyResult = KeyResult::WouldMove;

    async fn ask_each(
        &mut self,
        keys: &[Key],
        question: fn(&[u8]) -> Query,
    ) -> Result<Vec<Reply>, Error> {
        let gateway = self.0;
        let replies = keys.iter().map(|Key { source, .. }| async move {
            gateway.run(slot_of(source), &question(source)).await
        });
        Ok(try_join_all(replies).await?)
    }

    fn error(reply: Reply) -> Error {
        reply.into()
    }

    async fn finish(&self, key: &Key, dump: &[u8], _was_there: bool) -> Result<KeyResult, Error> {
        let digest = sha1_smol::Sha1::from(dump).digest().to_string();
        let script = DELETE_IF_UNCHANGED.as_bytes();
        let delete =
            Query::repeatable(&[&b"EVAL"[..], script, b"1", &key.source, digest.as_bytes()]);
        let deleted = self.0.try_run(slot_of(&key.source), &delete).await?;
        Ok(if deleted.as_integer() == Some(1) { KeyResult::Moved } else { KeyResult::Changed })
    }
}
