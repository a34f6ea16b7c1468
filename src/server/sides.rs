//! Changes what the process serves from: its discovery, its settings and its subscriptions.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use crate::client::Clients;
use crate::cluster::{Dialer, Discovery, Refresher};
use crate::config::{ClusterSettings, ServerUrl, Settings};
use crate::execute::Services;
use crate::fleet::{Home, Records, Server};

/// A discovery that is being kept current.
struct Followed(Arc<Discovery>, JoinHandle<()>);

impl Followed {
    fn start(discovery: Arc<Discovery>) -> Self {
        Self(discovery.clone(), spawn_local(Refresher::new(discovery).run()))
    }
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.1.abort();
    }
}

/// A home that this proxy has reached.
pub struct Destination {
    pub home: Home,
    /// Set for a standalone server.
    server: Option<(ServerUrl, Arc<Discovery>)>,
}

impl Destination {
    pub fn server_dialer(&self) -> Option<Arc<Dialer>> {
        Some(self.server.as_ref()?.1.dialer())
    }
}

pub struct Sides {
    pub services: Arc<Services>,
    pub clients: Arc<Clients>,
    settings: watch::Sender<Arc<Settings>>,
    pub home: Home,
    served: Followed,
    /// The fleet's records stay in the cluster while clients are served from a standalone server.
    cluster: Option<Followed>,
}

fn discover(settings: ClusterSettings) -> Result<Arc<Discovery>, String> {
    Ok(Discovery::new(Dialer::new(settings).map_err(|it| it.to_string())?, Arc::default()))
}

impl Sides {
    pub fn start(
        services: Arc<Services>,
        clients: Arc<Clients>,
        settings: watch::Sender<Arc<Settings>>,
    ) -> Result<Self, String> {
        let first = settings.borrow().clone();
        let (home, served) = (Home::in_force(&first), Followed::start(services.discovery.clone()));
        let mut sides = Self { services, clients, settings, home, served, cluster: None };
        if first.in_force.server.is_some() {
            sides.follow_cluster_apart(discover(first.cluster.clone())?);
        }
        Ok(sides)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub fn edit_settings(&self, edit: impl FnOnce(&mut Settings)) {
        self.settings.send_modify(|settings| edit(Arc::make_mut(settings)));
    }

    pub fn cluster(&self) -> &Arc<Discovery> {
        &self.cluster.as_ref().unwrap_or(&self.served).0
    }

    /// The dialer of the standalone server that clients are served from.
    pub fn server_dialer(&self) -> Option<Arc<Dialer>> {
        self.cluster.is_some().then(|| self.served.0.dialer())
    }

    /// A reload reconfigures only the discovery that clients are served by.
    pub fn follow_reload(&self) {
        let wanted = &self.settings().cluster;
        if let Some(Followed(cluster, _)) = &self.cluster
            && cluster.dialer().settings != *wanted
            && let Ok(dialer) = Dialer::new(wanted.clone())
        {
            cluster.reconfigure(dialer);
        }
    }

    fn follow_cluster_apart(&mut self, discovery: Arc<Discovery>) {
        self.services.fleet.records.find_cluster_by(discovery.clone());
        self.cluster = Some(Followed::start(discovery));
    }

    pub async fn reach(&self, home: &Home) -> Result<Destination, String> {
        let server = match home {
            Home::Server(server) => Some(self.reach_server(server).await?),
            Home::Cluster(_) => {
                let view = self.cluster().view();
                let is_unusable = !view.is_ready || view.facts.greeting.field("version").is_none();
                if let Some(problem) = view.problem.as_ref().filter(|_| is_unusable) {
                    return Err(problem.clone());
                }
                None
            }
        };
        Ok(Destination { home: home.clone(), server })
    }

    /// By this proxy's own `source` if that is the server, as only that can hold its password.
    async fn reach_server(&self, server: &Server) -> Result<(ServerUrl, Arc<Discovery>), String> {
        let (settings, mut problem) =
            (self.settings(), format!("{} is no address", server.address));
        for url in settings.source.clone().into_iter().chain(server.url()) {
            let discovery = discover(settings.for_server(&url))?;
            let run_id = Records::on_server(discovery.dialer()).run_id().await;
            if Server::new(&url, run_id.unwrap_or_default()) == *server {
                Refresher::new(discovery.clone()).refresh().await;
                match discovery.view().problem.clone() {
                    None => return Ok((url, discovery)),
                    Some(why) => problem = why,
                }
            }
        }
        Err(problem)
    }

    /// Call it while the clients are paused.
    pub async fn change_to(&mut self, destination: Destination, renamings: u64) {
        let Destination { home, server } = destination;
        let (serving, cluster) = (self.served.0.clone(), self.cluster().clone());
        let keeps_nodes = server.is_none() && self.cluster.is_none();
        self.clients.detach(keeps_nodes).await;
        if !keeps_nodes {
            self.served.1.abort();
            match &server {
                Some(_) if self.cluster.is_none() => self.follow_cluster_apart(cluster.copy()),
                Some(_) => {}
                None => self.cluster = None,
            }
            serving.take_over(server.as_ref().map_or(&cluster, |it| &it.1));
            if server.is_none() {
                self.services.fleet.records.find_cluster_by(serving.clone());
            }
            self.served = Followed::start(serving.clone());
        }
        self.edit_settings(|settings| {
            home.layout().inspect(|&layout| settings.keyspace.set_layout(layout.clone()));
            let in_force = &mut settings.in_force;
            (in_force.server, in_force.upcoming) = (server.map(|it| it.0), None);
            (in_force.switches, in_force.renamings) = (in_force.switches + 1, renamings);
        });
        self.home = home;
        self.services.objections.forget();
        serving.assurance.set_outdated(false);
        serving.assurance.suspend();
        self.clients.attach().await;
    }
}
