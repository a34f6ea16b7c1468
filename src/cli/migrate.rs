//! `slotmux import`, `export`, `remap` and `switch`. They exit with 1 if a key was left behind.

use std::io::{self, Write};
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_local;

use crate::cluster::{Cluster, Dialer, Discovery, Gateway, Profile, Refresher};
use crate::config::{ClusterSettings, ConfigError, Flags, Settings};
use crate::migrate::{Ending, Error};
use crate::net::{Reactor, block_on};
use crate::server::Fallible;

pub fn run<Options, End: Into<Ending>>(
    flags: &Flags,
    job: impl AsyncFnOnce(&Rc<Gateway>, &Settings, &Options) -> Result<End, Error>,
    options: &Options,
) -> Fallible<ExitCode> {
    let settings = flags.load()?;
    let report: Fallible<End> = block_on(async {
        let discovery = discover(settings.cluster.clone()).await?;
        if let Some(problem) = &discovery.view().problem {
            return Err(problem.as_str().into());
        }
        Ok(job(&own_gateway(discovery), &settings, options).await?)
    })?;
    let ending: Ending = report?.into();
    write!(io::stdout(), "{}", ending.text)?;
    Ok(if ending.is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Asks the servers once. Its view says what has come of that.
pub async fn discover(settings: ClusterSettings) -> Result<Arc<Discovery>, ConfigError> {
    let discovery = Discovery::new(Dialer::new(settings)?, Arc::default());
    Refresher::new(discovery.clone()).refresh().await;
    Ok(discovery)
}

/// A way into the cluster that follows its changes for as long as the runtime lives.
pub fn own_gateway(discovery: Arc<Discovery>) -> Rc<Gateway> {
    spawn_local(Refresher::new(discovery.clone()).run());
    Cluster::start(discovery, Reactor::start()).gateway(&Profile::default())
}
