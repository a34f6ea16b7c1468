//! The servers behind the proxies.

use slotmux::demo::{ClusterPlan, LocalCluster, Server};

use crate::Result;
use crate::machine::{self, Cores};

pub struct Testbed {
    pub cores: Cores,
    pub cluster: LocalCluster,
    /// As many as the cluster has masters, for twemproxy, which cannot speak to a cluster.
    pub standalones: Vec<Server>,
}

impl Testbed {
    pub fn start(masters: usize) -> Result<Self> {
        Ok(Self {
            cores: Cores::claim()?,
            cluster: LocalCluster::start(ClusterPlan { masters, ..ClusterPlan::default() })?,
            standalones: (0..masters)
                .map(|_| Server::start(&[]))
                .collect::<std::io::Result<_>>()?,
        })
    }

    pub fn describe(&self) -> Result<String> {
        let node = &self.cluster.nodes()[0];
        let server = match info_field(node, "valkey_version") {
            Ok(version) => format!("Valkey {version}"),
            Err(_) => format!("Redis {}", info_field(node, "redis_version")?),
        };
        Ok(format!(
            "{}, {}. Each proxy has one worker on core {}. {} masters ({server}) and the load \
             share core {}.",
            machine::processor(),
            info_field(node, "os")?,
            self.cores.proxy,
            self.cluster.nodes().len(),
            self.cores.rest,
        ))
    }

    /// Reads of keys that did not exist, over all servers.
    pub fn misses(&self) -> Result<u64> {
        let servers = self.cluster.nodes().iter().chain(&self.standalones);
        servers.map(|server| Ok(info_field(server, "keyspace_misses")?.parse::<u64>()?)).sum()
    }
}

/// How often a server has run these commands, all together.
pub fn command_calls(server: &Server, commands: &[&str]) -> Result<u64> {
    let statistics = server.query(&["INFO", "commandstats"])?;
    let lines =
        statistics.lines().filter_map(|it| it.strip_prefix("cmdstat_")?.split_once(":calls="));
    let counts = lines.filter(|(name, _)| commands.contains(name));
    counts.map(|(_, rest)| Ok(rest.split(',').next().unwrap_or_default().parse::<u64>()?)).sum()
}

pub fn info_field(server: &Server, name: &str) -> Result<String> {
    let info = server.query(&["INFO"])?;
    let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.ok_or(format!("no {name} in INFO"))?.to_owned())
}
