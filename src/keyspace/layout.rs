//! The settings that decide what clients see of a cluster, in the form in which proxies share them.

use serde::{Deserialize, Serialize};

use super::names::Names;
use super::pin::Pin;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Layout {
    pub databases: u32,
    pub names: Names,
}

impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        self.databases == other.databases && self.names.fingerprint() == other.names.fingerprint()
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (pins, digest) = (self.names.pins().len(), self.names.fingerprint());
        write!(f, "databases={} pins={pins} digest={digest}", self.databases)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    databases: u32,
    pins: Vec<StoredPin>,
}

/// Prefixes come from the settings, and so are UTF-8.
#[derive(Serialize, Deserialize)]
struct StoredPin {
    name: String,
    database: u32,
    prefixes: Vec<String>,
    groups: Vec<String>,
}

impl From<Layout> for Stored {
    fn from(Layout { databases, names }: Layout) -> Self {
        let pins = names.pins().iter().map(|pin| StoredPin {
            name: pin.name.clone(),
            database: pin.database,
            prefixes: pin.prefixes.iter().map(|it| String::from_utf8_lossy(it).into()).collect(),
            groups: pin.groups.iter().map(ToString::to_string).collect(),
        });
        Self { databases, pins: pins.collect() }
    }
}

impl TryFrom<Stored> for Layout {
    type Error = String;

    fn try_from(Stored { databases, pins }: Stored) -> Result<Self, String> {
        let pins = pins.into_iter().map(|StoredPin { name, database, prefixes, groups }| {
            let groups =
                groups.iter().map(|it| it.parse().map_err(|_| format!("bad group {it:?}")));
            let (prefixes, groups) =
                (prefixes.into_iter().map(Vec::from).collect(), groups.collect::<Result<_, _>>()?);
            Ok::<_, String>(Pin { name, database, prefixes, groups })
        });
        let names = Names::new(pins.collect::<Result<_, _>>()?).map_err(|it| it.problem)?;
        Ok(Self { databases, names })
    }
}
