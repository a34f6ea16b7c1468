//! `slotmux remap` and `slotmux import`. Both exit with 1 if a key was left behind.

use std::io::{self, Write};
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_local;

use crate::cluster::{Cluster, Dialer, Discovery, Gateway, Profile, Refresher};
use crate::config::{Flags, KeyspaceSettings};
use crate::migrate::{Error, Report};
use crate::net::{Reactor, block_on};
use crate::server::Fallible;

pub fn run<Options>(
    flags: &Flags,
    job: impl AsyncFnOnce(&Rc<Gateway>, &KeyspaceSettings, &Options) -> Result<Report, Error>,
    options: &Options,
) -> Fallible<ExitCode> {
    let settings = flags.load()?;
    let discovery = Discovery::new(Dialer::new(settings.cluster.clone())?, Arc::default());
    let report: Fallible<Report> = block_on(async {
        Refresher::new(discovery.clone()).refresh().await;
        if let Some(problem) = &discovery.view().problem {
            return Err(problem.as_str().into());
        }
        Ok(job(&own_gateway(discovery), &settings.keyspace, options).await?)
    })?;
    let report = report?;
    write!(io::stdout(), "{report}")?;
    Ok(if report.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A way into the cluster that follows its changes for as long as the runtime lives.
pub fn own_gateway(discovery: Arc<Discovery>) -> Rc<Gateway> {
    spawn_local(Refresher::new(discovery.clone()).run());
    Cluster::start(discovery, Reactor::start()).gateway(&Profile::default())
}
