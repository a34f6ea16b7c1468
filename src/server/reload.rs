//! Changes to a running proxy: new settings at SIGHUP, and certificates whose files were replaced.
//!
//! Password files need no watching, as they are read whenever the password is needed.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntCounterVec;
use tokio::sync::watch;
use tokio::time::sleep;

use super::admission::Admission;
use super::log::Log;
use crate::cluster::{Dialer, Discovery};
use crate::config::{ConfigError, Settings};

const FILE_POLL: Duration = Duration::from_secs(1);

pub struct Reloader<'a> {
    settings: watch::Sender<Arc<Settings>>,
    discovery: Arc<Discovery>,
    admission: Arc<Admission>,
    log: &'a Log,
    client_files: WatchedFiles,
    cluster_files: WatchedFiles,
    reloads: IntCounterVec,
}

impl<'a> Reloader<'a> {
    /// Also loads what clients are first served with.
    pub fn new(
        settings: watch::Sender<Arc<Settings>>,
        discovery: Arc<Discovery>,
        admission: Arc<Admission>,
        log: &'a Log,
    ) -> Result<Self, ConfigError> {
        let reloads = discovery.metrics.counters_by(
            "reloads_total",
            "Attempts to load new settings or rotated certificates.",
            "result",
            &["ok", "failed"],
        );
        let first = settings.borrow().clone();
        let client_files = WatchedFiles::new(read_client_files(&first));
        let cluster_files = WatchedFiles::new(read_cluster_files(&first));
        let reloader =
            Self { settings, discovery, admission, log, client_files, cluster_files, reloads };
        reloader.load_client_tls(&first)?;
        Ok(reloader)
    }

    /// Takes all of `loaded` that can change while running, or nothing.
    pub fn reload(&mut self, loaded: Result<Settings, ConfigError>) {
        let outcome = loaded.and_then(|new| self.adopt(new));
        self.count(&outcome);
        match outcome {
            Ok(fixed) if fixed.is_empty() => tracing::info!("reloaded the settings"),
            Ok(fixed) => {
                tracing::warn!(
                    "reloaded the settings, except for these, which need a restart: {}",
                    fixed.join(", ")
                );
                if fixed.contains(&"keyspace.pins") {
                    tracing::warn!(
                        "other pins can hide existing keys; `slotmux remap --apply --follow` and \
                         `slotmux switch` move the keys, and change the pins with no restart"
                    );
                }
            }
            Err(error) => tracing::error!("keeping the old settings: {error}"),
        }
    }

    /// Returns the keys whose change needs a restart.
    fn adopt(&mut self, mut new: Settings) -> Result<Vec<&'static str>, ConfigError> {
        let old = self.settings.borrow().clone();
        let fixed = old.keep_fixed_keys(&mut new);
        let new = Arc::new(new);
        let files = (read_client_files(&new), read_cluster_files(&new));
        let dialer = Dialer::new(new.served())?;
        // The last step that can fail, and the first that changes anything.
        self.load_client_tls(&new)?;
        self.discovery.reconfigure(dialer);
        self.log.set_level(new.log.level);
        self.client_files = WatchedFiles::new(files.0);
        self.cluster_files = WatchedFiles::new(files.1);
        self.settings.send_replace(new.clone());
        if new.clients.max != old.clients.max {
            self.admission.warn_of_descriptor_shortage();
        }
        Ok(fixed)
    }

    /// Never, without TLS.
    pub async fn next_look_at_files(&self) {
        let settings = self.settings.borrow().clone();
        if settings.clients.tls.is_none() && settings.cluster.tls.is_none() {
            std::future::pending().await
        }
        sleep(FILE_POLL).await;
    }

    pub fn follow_rotated_files(&mut self) {
        let settings = self.settings.borrow().clone();
        if self.client_files.have_settled_on_new(read_client_files(&settings)) {
            self.report_rotation("clients.tls", self.load_client_tls(&settings));
        }
        if self.cluster_files.have_settled_on_new(read_cluster_files(&settings)) {
            let dialer = Dialer::new(settings.served());
            self.report_rotation("cluster.tls", dialer.map(|it| self.discovery.reconfigure(it)));
        }
    }

    fn load_client_tls(&self, settings: &Settings) -> Result<(), ConfigError> {
        self.admission.tls.store(settings.clients.tls.as_ref().map(|tls| tls.load()).transpose()?);
        Ok(())
    }

    fn report_rotation(&self, section: &str, outcome: Result<(), ConfigError>) {
        self.count(&outcome);
        match outcome {
            Ok(()) => tracing::info!("loaded the new certificates of {section}"),
            Err(error) => tracing::error!("keeping the old certificates: {error}"),
        }
    }

    fn count<T>(&self, outcome: &Result<T, ConfigError>) {
        self.reloads.with_label_values(&[if outcome.is_ok() { "ok" } else { "failed" }]).inc();
    }
}

/// The bytes of each file that is set and readable. Unlike a time stamp, they also show a change
/// behind a symbolic link, which is how Kubernetes updates a Secret.
type Contents = Vec<Option<Vec<u8>>>;

fn read_client_files(settings: &Settings) -> Contents {
    let tls = settings.clients.tls.iter();
    let paths = tls.flat_map(|tls| [&tls.cert_file, &tls.key_file].into_iter().chain(&tls.ca_file));
    paths.map(|path| fs::read(path).ok()).collect()
}

fn read_cluster_files(settings: &Settings) -> Contents {
    let tls = settings.cluster.tls.iter();
    let paths = tls.flat_map(|tls| [&tls.cert_file, &tls.key_file, &tls.ca_file]).flatten();
    paths.map(|path| fs::read(path).ok()).collect()
}

struct WatchedFiles {
    tried: Contents,
    last_seen: Contents,
}

impl WatchedFiles {
    fn new(contents: Contents) -> Self {
        Self { tried: contents.clone(), last_seen: contents }
    }

    /// True once for each new state that two looks in a row have found, so that a certificate
    /// whose key is still being written is not reported as a mistake.
    fn have_settled_on_new(&mut self, contents: Contents) -> bool {
        let is_new = contents == self.last_seen && contents != self.tried;
        if is_new {
            self.tried.clone_from(&contents);
        }
        self.last_seen = contents;
        is_new
    }
}
