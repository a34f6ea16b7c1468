//! Where clients' keys are served from, and what the switches so far have decided about that.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{ServerUrl, Settings};
use crate::keyspace::Layout;

/// The oldest of more former homes are forgotten.
const MOST_FORMER: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Home {
    Cluster(Layout),
    Server(Server),
}

/// A standalone server, without its password.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    pub address: String,
    pub username: Option<String>,
    pub tls: bool,
    /// Tells that two addresses lead to it. Empty if it is not known.
    pub run_id: String,
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address || !self.run_id.is_empty() && self.run_id == other.run_id
    }
}

impl Server {
    pub fn new(url: &ServerUrl, run_id: String) -> Self {
        let ServerUrl { address, username, tls, .. } = url;
        Self { address: address.to_string(), username: username.clone(), tls: *tls, run_id }
    }

    pub fn url(&self) -> Option<ServerUrl> {
        let (address, username) = (self.address.parse().ok()?, self.username.clone());
        Some(ServerUrl { address, username, password: None, tls: self.tls })
    }
}

impl Home {
    pub fn in_force(settings: &Settings) -> Self {
        match &settings.in_force.server {
            Some(url) => Self::Server(Server::new(url, String::new())),
            None => Self::Cluster(settings.keyspace.layout()),
        }
    }

    pub fn layout(&self) -> Option<&Layout> {
        if let Self::Cluster(layout) = self { Some(layout) } else { None }
    }

    pub fn server(&self) -> Option<&Server> {
        if let Self::Server(server) = self { Some(server) } else { None }
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster(layout) => write!(f, "the cluster ({layout})"),
            Self::Server(server) => write!(f, "the standalone server {}", server.address),
        }
    }
}

/// The two ends of a copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub from: Home,
    pub to: Home,
}

impl Route {
    /// The standalone end, unless it is a remap.
    pub fn server(&self) -> Option<&Server> {
        self.from.server().or(self.to.server())
    }

    /// The subcommand that follows it.
    pub fn name(&self) -> &'static str {
        match (&self.from, &self.to) {
            (Home::Server(_), _) => "import",
            (_, Home::Server(_)) => "export",
            _ => "remap",
        }
    }

    /// The command that follows it, up to its options.
    pub fn command(&self) -> String {
        let server = self.server().map(|it| format!(" {}", it.address));
        format!("slotmux {}{}", self.name(), server.unwrap_or_default())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Decisions {
    /// Where the latest switch has led.
    pub home: Option<Home>,
    /// Those that switches have left. Settings that name one of them are outdated.
    pub former: Vec<Home>,
    /// The number of switches that have left a layout.
    pub renamings: u64,
    /// A copy that has been begun and not switched to.
    pub following: Option<Route>,
    /// A switch whose follower has yet to delete its marks and, in a remap, the old names.
    pub untidy: Option<Route>,
}

impl Decisions {
    /// Where a proxy that serves from `own` must go.
    pub fn resolve<'a>(&'a self, own: &'a Home) -> &'a Home {
        self.home.as_ref().filter(|_| self.former.contains(own)).unwrap_or(own)
    }

    /// The same for a proxy that starts, whose settings may be those that a follower was given.
    pub fn resolve_at_start<'a>(&'a self, own: &'a Home) -> &'a Home {
        match &self.following {
            Some(Route { from: from @ Home::Cluster(_), to }) if to == own => from,
            _ => self.resolve(own),
        }
    }

    pub fn lead_to(&mut self, home: Home) {
        self.former.retain(|former| *former != home);
        self.home = Some(home);
    }

    pub(super) fn switch(&mut self) {
        let Some(route) = self.following.take() else { return };
        self.former.retain(|former| *former != route.from);
        self.former.push(route.from.clone());
        self.former.drain(..self.former.len().saturating_sub(MOST_FORMER));
        self.renamings += u64::from(route.from.layout().is_some());
        self.lead_to(route.to.clone());
        self.untidy = Some(route);
    }
}
