//! Settings under construction, and the checks that involve more than one key.

use std::collections::HashMap;
use std::path::PathBuf;

use super::error::{Mistake, Source};
use super::keys::Key;
use super::seeds::Seed;
use super::yaml::{Node, NodeId, Value};
use super::{AuthMode, ClientTls, ClusterTls, ConfigError, Settings};
use crate::keyspace::Names;

/// A later layer overrides an earlier one; within a layer a key is set once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    File,
    Variables,
    Flags,
}

pub(super) struct Draft {
    pub settings: Settings,
    pub seeds: Option<Vec<Seed>>,
    pub cluster_tls: TlsDraft,
    pub client_tls: TlsDraft,
    pin_nodes: Vec<NodeId>,
    origins: HashMap<&'static str, Origin>,
}

/// The keys of one `tls` section, which may come from several layers.
#[derive(Default)]
pub(super) struct TlsDraft {
    pub on: Option<bool>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name: Option<String>,
}

struct Origin {
    layer: Layer,
    source: Source,
    node: NodeId,
}

impl Draft {
    pub fn new(mut settings: Settings) -> Self {
        let cluster_tls = settings.cluster.tls.take().map(|tls| TlsDraft {
            on: Some(true),
            ca_file: tls.ca_file,
            cert_file: tls.cert_file,
            key_file: tls.key_file,
            server_name: tls.server_name,
        });
        let client_tls = settings.clients.tls.take().map(|tls| TlsDraft {
            on: Some(true),
            ca_file: tls.ca_file,
            cert_file: Some(tls.cert_file),
            key_file: Some(tls.key_file),
            server_name: None,
        });
        Self {
            settings,
            seeds: None,
            cluster_tls: cluster_tls.unwrap_or_default(),
            client_tls: client_tls.unwrap_or_default(),
            pin_nodes: Vec::new(),
            origins: HashMap::new(),
        }
    }

    pub fn set(
        &mut self,
        key: &Key,
        value: &Node,
        layer: Layer,
        source: &Source,
    ) -> Result<(), ConfigError> {
        // Templates leave a value out by leaving it empty.
        if matches!(value.value, Value::Null) || value.text().is_ok_and(str::is_empty) {
            return Ok(());
        }
        // A password and a password file are two ways to give one setting.
        let setting = key.path.strip_suffix("_file").filter(|path| path.ends_with(".password"));
        let setting = setting.unwrap_or(key.path);
        if let Some(earlier) = self.origins.get(setting).filter(|origin| origin.layer == layer) {
            let place = earlier.source.place(earlier.node);
            let problem = format!("expected {setting} from one place, but {place} gives it too");
            return Err(source.error(key.path, value.mistake(problem)));
        }
        (key.set)(self, value).map_err(|mistake| source.error(key.path, mistake))?;
        self.origins.insert(setting, Origin { layer, source: source.clone(), node: value.id });
        if let Some((section, _)) = key.path.rsplit_once('.') {
            self.open_section(section, value.id, layer, source);
        }
        Ok(())
    }

    /// Mentioning a `tls` section, or a key inside it, switches TLS on.
    pub fn open_section(&mut self, section: &str, node: NodeId, layer: Layer, source: &Source) {
        let (tls, opened) = match section {
            "cluster.tls" => (&mut self.cluster_tls, "cluster.tls."),
            "clients.tls" => (&mut self.client_tls, "clients.tls."),
            _ => return,
        };
        tls.on = Some(true);
        self.origins.entry(opened).or_insert(Origin { layer, source: source.clone(), node });
    }

    pub fn set_pins(&mut self, items: &[Node]) -> Result<(), Mistake> {
        let pins = items.iter().map(Node::pin).collect::<Result<_, _>>()?;
        self.settings.keyspace.names =
            Names::new(pins).map_err(|error| items[error.index()].mistake(error.to_string()))?;
        self.pin_nodes = items.iter().map(|item| item.id).collect();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Settings, ConfigError> {
        if let Some(seeds) = self.seeds.take() {
            for seed in &seeds {
                seed.fill(&mut self.settings.cluster, &mut self.cluster_tls.on)
                    .map_err(|mistake| self.error_in("cluster.seeds", mistake))?;
            }
            self.settings.cluster.seeds = seeds.into_iter().map(|seed| seed.address).collect();
        }
        self.settings.cluster.tls = self.finish_cluster_tls()?;
        self.settings.clients.tls = self.finish_client_tls()?;
        self.check_pin_databases()?;
        let clients = &self.settings.clients;
        if clients.auth == AuthMode::Cluster && clients.password.is_some() {
            let problem =
                "expected none with clients.auth set to cluster, which checks passwords itself";
            return Err(self.error("clients.password", problem));
        }
        Ok(self.settings)
    }

    fn finish_cluster_tls(&self) -> Result<Option<ClusterTls>, ConfigError> {
        let tls = &self.cluster_tls;
        if tls.on != Some(true) {
            return Ok(None);
        }
        if tls.cert_file.is_some() != tls.key_file.is_some() {
            return Err(
                self.error("cluster.tls", "expected both cert_file and key_file, or neither")
            );
        }
        Ok(Some(ClusterTls {
            ca_file: tls.ca_file.clone(),
            cert_file: tls.cert_file.clone(),
            key_file: tls.key_file.clone(),
            server_name: tls.server_name.clone(),
        }))
    }

    fn finish_client_tls(&self) -> Result<Option<ClientTls>, ConfigError> {
        let tls = &self.client_tls;
        if tls.on != Some(true) {
            return Ok(None);
        }
        let Some((cert_file, key_file)) = tls.cert_file.clone().zip(tls.key_file.clone()) else {
            return Err(self.error("clients.tls", "expected both cert_file and key_file"));
        };
        Ok(Some(ClientTls { cert_file, key_file, ca_file: tls.ca_file.clone() }))
    }

    fn check_pin_databases(&self) -> Result<(), ConfigError> {
        let databases = self.settings.keyspace.databases;
        for (pin, &node) in self.settings.keyspace.names.pins().iter().zip(&self.pin_nodes) {
            if pin.database >= databases {
                let problem = format!(
                    "expected a database below keyspace.databases ({databases}), found {}",
                    pin.database
                );
                return Err(self.error_in("keyspace.pins", Mistake { node, problem }));
            }
        }
        Ok(())
    }

    fn error(&self, key: &str, problem: &str) -> ConfigError {
        let node = self.origin(key).map_or(0, |origin| origin.node);
        self.error_in(key, Mistake { node, problem: problem.to_owned() })
    }

    fn error_in(&self, key: &str, mistake: Mistake) -> ConfigError {
        match self.origin(key) {
            Some(origin) => origin.source.error(key, mistake),
            None => ConfigError(format!("{key}: {}", mistake.problem)),
        }
    }

    /// Where `key` was set or, for a section, first opened; the latter is filed under `key.`.
    fn origin(&self, key: &str) -> Option<&Origin> {
        self.origins.get(key).or(self.origins.get(format!("{key}.").as_str()))
    }
}
