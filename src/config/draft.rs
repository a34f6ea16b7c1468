//! Settings under construction, and the checks that involve more than one key.

use std::collections::HashMap;

use super::error::{Mistake, Source};
use super::seeds::Seed;
use super::yaml::{Value, Yaml};
use super::{AuthMode, ClientTls, ClusterTls, ConfigError, Settings};
use crate::keyspace::Names;

/// A row of the table of keys.
pub(super) struct Key {
    pub path: &'static str,
    pub set: fn(&mut Draft, &Yaml) -> Result<(), Mistake>,
}

/// A later layer overrides an earlier one; within a layer a key is set once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    File,
    Variables,
    Flags,
}

#[derive(Default)]
pub(super) struct Draft {
    pub settings: Settings,
    pub seeds: Option<Vec<Seed>>,
    pub cluster_tls: TlsDraft,
    pub client_tls: TlsDraft,
    pin_lines: Vec<usize>,
    origins: HashMap<&'static str, Origin>,
}

/// The keys of one `tls` section, which may come from several layers.
#[derive(Default)]
pub(super) struct TlsDraft {
    pub on: Option<bool>,
    pub keys: ClusterTls,
}

struct Origin {
    layer: Layer,
    source: Source,
    line: usize,
}

impl Draft {
    pub fn set(
        &mut self,
        key: &Key,
        value: &Yaml,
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
            let place = earlier.source.place(earlier.line);
            let problem = format!("expected {setting} from one place, but {place} gives it too");
            return Err(source.error(key.path, value.mistake(problem)));
        }
        (key.set)(self, value).map_err(|mistake| source.error(key.path, mistake))?;
        self.origins.insert(setting, Origin { layer, source: source.clone(), line: value.line });
        if let Some((section, _)) = key.path.rsplit_once('.') {
            self.open_section(section, value.line, layer, source);
        }
        Ok(())
    }

    /// Mentioning a `tls` section, or a key inside it, switches TLS on.
    pub fn open_section(&mut self, section: &str, line: usize, layer: Layer, source: &Source) {
        let (tls, opened) = match section {
            "cluster.tls" => (&mut self.cluster_tls, "cluster.tls."),
            "clients.tls" => (&mut self.client_tls, "clients.tls."),
            _ => return,
        };
        tls.on = Some(true);
        self.origins.entry(opened).or_insert(Origin { layer, source: source.clone(), line });
    }

    pub fn set_pins(&mut self, items: &[Yaml]) -> Result<(), Mistake> {
        let pins = items.iter().map(Yaml::pin).collect::<Result<_, _>>()?;
        self.settings.keyspace.names =
            Names::new(pins).map_err(|error| items[error.index].mistake(error.problem))?;
        self.pin_lines = items.iter().map(|item| item.line).collect();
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
        let keyspace = &self.settings.keyspace;
        if let Some(db) = keyspace.atomic.highest_database().filter(|it| *it >= keyspace.databases)
        {
            let limit = keyspace.databases;
            let problem =
                format!("expected a database below keyspace.databases ({limit}), found {db}");
            return Err(self.error("keyspace.atomic", &problem));
        }
        let clients = &self.settings.clients;
        if clients.auth == AuthMode::Cluster && clients.password.is_some() {
            let problem =
                "expected none with clients.auth set to cluster, which checks passwords itself";
            return Err(self.error("clients.password", problem));
        }
        Ok(self.settings)
    }

    fn finish_cluster_tls(&self) -> Result<Option<ClusterTls>, ConfigError> {
        let TlsDraft { on: Some(true), keys: tls } = &self.cluster_tls else { return Ok(None) };
        if tls.cert_file.is_some() != tls.key_file.is_some() {
            let problem = "expected both cert_file and key_file, or neither";
            return Err(self.error("cluster.tls", problem));
        }
        Ok(Some(tls.clone()))
    }

    fn finish_client_tls(&self) -> Result<Option<ClientTls>, ConfigError> {
        let TlsDraft { on: Some(true), keys: tls } = &self.client_tls else { return Ok(None) };
        let Some((cert_file, key_file)) = tls.cert_file.clone().zip(tls.key_file.clone()) else {
            return Err(self.error("clients.tls", "expected both cert_file and key_file"));
        };
        Ok(Some(ClientTls { cert_file, key_file, ca_file: tls.ca_file.clone() }))
    }

    fn check_pin_databases(&self) -> Result<(), ConfigError> {
        let databases = self.settings.keyspace.databases;
        for (pin, &line) in self.settings.keyspace.names.pins().iter().zip(&self.pin_lines) {
            if pin.database >= databases {
                let problem = format!(
                    "expected a database below keyspace.databases ({databases}), found {}",
                    pin.database
                );
                return Err(self.error_in("keyspace.pins", Mistake { line, problem }));
            }
        }
        Ok(())
    }

    fn error(&self, key: &str, problem: &str) -> ConfigError {
        let line = self.origin(key).map_or(0, |origin| origin.line);
        self.error_in(key, Mistake { line, problem: problem.to_owned() })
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
