//! A standalone server: the source that proxies serve from, or an end of a copy.

use super::address::Address;
use super::secret::Secret;
use super::settings::{ClusterSettings, Settings};
use super::tls::ClusterTls;

#[derive(Clone, Debug, PartialEq)]
pub struct ServerUrl {
    pub address: Address,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub tls: bool,
}

impl Settings {
    /// How to reach a standalone server, with the cluster's timeouts and limits.
    pub fn for_server(&self, url: &ServerUrl) -> ClusterSettings {
        let ca_file = self.source_ca_file.clone();
        ClusterSettings {
            is_standalone: true,
            seeds: vec![url.address.clone()],
            username: url.username.clone(),
            password: self.source_password_file.clone().or_else(|| url.password.clone()),
            tls: (url.tls || ca_file.is_some())
                .then(|| ClusterTls { ca_file, ..ClusterTls::default() }),
            address_map: Default::default(),
            ..self.cluster.clone()
        }
    }

    /// How to reach whatever clients are served from.
    pub fn served(&self) -> ClusterSettings {
        self.in_force.server.as_ref().map_or_else(|| self.cluster.clone(), |it| self.for_server(it))
    }
}
