//! `slotmux export`: copies what clients see of the cluster to a standalone server.

use std::rc::Rc;

use super::error::Error;
use super::follow::{Direction, Ending, FollowOptions, Job};
use crate::cluster::Gateway;
use crate::config::Settings;

/// Not `Debug`, as the URL can hold a password.
#[derive(clap::Args)]
pub struct ExportOptions {
    /// The standalone server: host:port or redis[s]://[user:password@]host[:port]
    pub url: String,
    /// Copy the keys; without it, only report what would be copied
    #[arg(long)]
    pub apply: bool,
    #[command(flatten)]
    pub following: FollowOptions,
}

pub async fn export(
    cluster: &Rc<Gateway>,
    settings: &Settings,
    options: &ExportOptions,
) -> Result<Ending, Error> {
    let url = options.url.parse().map_err(|why| Error::Refused(format!("the target: {why}")))?;
    let job = Job { cluster, settings, options: &options.following, apply: options.apply };
    job.run(Direction::Export(url)).await
}
