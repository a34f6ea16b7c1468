//! Reading the file, the variables and the flags, in that order.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use super::draft::{Draft, Key, Layer};
use super::error::{Mistake, Source};
use super::keys::{self, KEYS, names_in};
use super::yaml::{self, Value, Yaml};
use super::{ConfigError, ListenAddress, Settings};

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// YAML file with the settings; SLOTMUX_* variables and flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where clients connect: ip:port, a port or unix:/path; may be repeated
    #[arg(long, value_name = "ADDR")]
    pub listen: Vec<String>,
    /// A node of the cluster: host:port, or a redis:// or rediss:// URL; may be repeated
    #[arg(long, value_name = "ADDR|URL")]
    pub seed: Vec<String>,
    /// Serve from this standalone server until `slotmux switch`: host:port or a URL
    #[arg(long, value_name = "ADDR|URL")]
    pub source: Option<String>,
    /// A file with the standalone server's password, in place of one in its URL
    #[arg(long, value_name = "FILE", alias = "target-password-file")]
    pub source_password_file: Option<String>,
    /// PEM certificates to trust for the standalone server, in place of the system's; turns TLS on
    #[arg(long, value_name = "FILE", alias = "target-ca-file")]
    pub source_ca_file: Option<String>,
    /// Where metrics, probes and status are served over HTTP, or "off"
    #[arg(long, value_name = "ADDR")]
    pub admin: Option<String>,
    /// Number of worker threads, or "auto"
    #[arg(long, value_name = "N")]
    pub workers: Option<String>,
    /// What to do about hot keys: off, detect, copies or cache
    #[arg(long, value_name = "MODE")]
    pub hot_keys: Option<String>,
}

impl Flags {
    /// The settings of this process, which must name a cluster.
    pub fn load(&self) -> Result<Settings, ConfigError> {
        let settings = self.load_over(Draft::default(), variables()?)?;
        if settings.cluster.seeds.is_empty() {
            let problem = "no seed is set: name any node of the cluster with --seed HOST:PORT, \
                           SLOTMUX_SEED or cluster.seeds, or try `slotmux demo`";
            return Err(ConfigError(problem.into()));
        }
        Ok(settings)
    }

    /// Needs no seed, and listens on `port` unless told otherwise.
    pub fn load_for_demo(&self, port: u16) -> Result<Settings, ConfigError> {
        let mut draft = Draft::default();
        draft.settings.listen = vec![ListenAddress::Tcp((Ipv4Addr::LOCALHOST, port).into())];
        self.load_over(draft, variables()?)
    }

    /// The flag that sets `key`, and the text that it was given.
    fn for_key(&self, key: &Key) -> Option<(&'static str, Option<String>)> {
        Some(match key.path {
            "listen" => ("listen", Some(self.listen.join(","))),
            "cluster.seeds" => ("seed", Some(self.seed.join(","))),
            "source" => ("source", self.source.clone()),
            "source_password_file" => ("source-password-file", self.source_password_file.clone()),
            "source_ca_file" => ("source-ca-file", self.source_ca_file.clone()),
            "admin" => ("admin", self.admin.clone()),
            "workers" => ("workers", self.workers.clone()),
            "hot_keys.mode" => ("hot-keys", self.hot_keys.clone()),
            _ => return None,
        })
    }

    /// Overrides `draft` with the file, then with the variables in `env`, then with the flags.
    pub(super) fn load_over(
        &self,
        mut draft: Draft,
        mut env: HashMap<String, String>,
    ) -> Result<Settings, ConfigError> {
        env.retain(|_, text| !text.is_empty());
        if let Some(path) = self.config.clone().or(env.remove("SLOTMUX_CONFIG").map(PathBuf::from))
        {
            read_file(&mut draft, &path)?;
        }
        for key in KEYS {
            let named_as_flag = self.for_key(key).map(|(flag, _)| variable_for(flag));
            for name in [variable_for(key.path)].into_iter().chain(named_as_flag) {
                if let Some(text) = env.remove(&name) {
                    let source = Source::VariableOrFlag(name);
                    let value =
                        variable_value(key, text).map_err(|it| source.error(key.path, it))?;
                    draft.set(key, &value, Layer::Variables, &source)?;
                }
            }
        }
        for key in KEYS {
            if let Some((flag, Some(text))) = self.for_key(key) {
                let source = Source::VariableOrFlag(format!("--{flag}"));
                draft.set(key, &Value::Text(text).into(), Layer::Flags, &source)?;
            }
        }
        draft.finish()
    }
}

/// The `SLOTMUX_*` variables. Those of other programs need not be UTF-8.
fn variables() -> Result<HashMap<String, String>, ConfigError> {
    let ours = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok().filter(|name| name.starts_with("SLOTMUX_"))?, value))
    });
    ours.map(|(name, value)| match value.into_string() {
        Ok(value) => Ok((name, value)),
        Err(_) => Err(ConfigError(format!("{name}: expected UTF-8 text"))),
    })
    .collect()
}

pub(super) fn variable_for(key_or_flag: &str) -> String {
    format!("SLOTMUX_{}", key_or_flag.replace(['-', '.'], "_").to_ascii_uppercase())
}

/// A variable is taken literally, so that a password needs no quoting, unless its key has parts.
fn variable_value(key: &Key, text: String) -> Result<Yaml, Mistake> {
    let literal = |text: &str| Yaml::from(Value::Text(text.to_owned()));
    match key.path {
        "cluster.address_map" | "keyspace.pins" | "keyspace.atomic" => yaml::parse(&text),
        // A bracket alone is not enough to tell: globs and IPv6 addresses start with one too.
        "listen" | "cluster.seeds" | "hot_keys.always" | "hot_keys.never"
            if text.starts_with("[\"") =>
        {
            yaml::parse(&text)
        }
        "hot_keys.always" | "hot_keys.never" => {
            Ok(Value::List(text.split(',').map(str::trim).map(literal).collect()).into())
        }
        _ => Ok(literal(&text)),
    }
}

fn read_file(draft: &mut Draft, path: &Path) -> Result<(), ConfigError> {
    let name = path.display().to_string();
    let bytes = std::fs::read(path)
        .map_err(|error| ConfigError(format!("{name}: cannot read the settings: {error}")))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let before = text.chars().take_while(|&letter| letter != char::REPLACEMENT_CHARACTER);
        let line = before.filter(|&letter| letter == '\n').count() + 1;
        return Err(ConfigError(format!("{name}:{line}: expected UTF-8 text")));
    }
    let file = Source::File(name);
    let root = yaml::parse(&text).map_err(|mistake| file.error("", mistake))?;
    read_section(draft, "", &root, &file)
}

fn read_section(
    draft: &mut Draft,
    section: &str,
    node: &Yaml,
    file: &Source,
) -> Result<(), ConfigError> {
    let in_section = |mistake| file.error(section, mistake);
    let mut seen = HashSet::new();
    for [name_node, value] in node.entries().map_err(in_section)? {
        let name = name_node.text().map_err(in_section)?;
        let path = path_of(section, name);
        if !seen.insert(name) {
            return Err(file
                .error(&path, name_node.mistake("expected each key once, found this one again")));
        }
        let is_section = !name.is_empty() && !names_in(&path).is_empty();
        let is_map = matches!(value.value, Value::Map(_));
        match keys::find(&path) {
            // A `tls` key is both: a switch when it has a word, a section when it has pairs.
            Some(key) if !(is_section && is_map) => draft.set(key, value, Layer::File, file)?,
            _ if is_section => {
                draft.open_section(&path, name_node.line, Layer::File, file);
                read_section(draft, &path, value, file)?;
            }
            _ => return Err(unknown_key(section, name, name_node, file)),
        }
    }
    Ok(())
}

fn unknown_key(section: &str, name: &str, node: &Yaml, file: &Source) -> ConfigError {
    // Without its space, `password:hunter2` is one key, and only its start is safe to repeat.
    let is_in_word = |letter: &char| letter.is_alphanumeric() || "._-".contains(*letter);
    let word: String = name.chars().take_while(is_in_word).collect();
    let problem = if name[word.len()..].starts_with(':') {
        "expected a space after the colon".to_owned()
    } else {
        format!("unknown key; expected one of {}", names_in(section).join(", "))
    };
    file.error(&path_of(section, &word), node.mistake(problem))
}

fn path_of(section: &str, name: &str) -> String {
    match section {
        "" => name.to_owned(),
        _ => format!("{section}.{name}"),
    }
}
