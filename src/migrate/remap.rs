//! `slotmux remap`: gives keys the stored names of other `keyspace` settings.

use std::rc::Rc;

use super::batch::Batch;
use super::follow::{Direction, Ending, FollowOptions, Job, make_way};
use super::offline::{Purpose, Transfer};
use super::report::progress_bar;
use super::scan::PAGE;
use super::{Error, hidden, native_databases};
use crate::cluster::Gateway;
use crate::config::Settings;
use crate::fleet::disagreement;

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
    settings: &Settings,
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
        make_way(gateway, settings, true).await?;
    }
    let mut scan = hidden::scan(gateway, keyspace).await?;
    let origin = (Batch::resending(gateway), Purpose::Move);
    let mut transfer = Transfer::new(origin, gateway, keyspace, options.apply, following.rate);
    let progress = progress_bar(scan.total);
    while let Some(hidden) = scan.next(PAGE).await? {
        transfer.run(hidden).await?;
        progress.set_position(scan.scanned.min(scan.total));
    }
    scan.confirm().await?;
    transfer.report.out_of_reach = native_databases(&gateway.cluster.discovery).await;
    Ok(transfer.report.into())
}
