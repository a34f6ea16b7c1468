//! The process: its threads, listeners, signals and log.
//!
//! ```text
//! control thread   signals, reloads, topology refreshes, the admin port
//! worker 0         accepts every connection, and serves its share
//! workers 1..      serve the connections that worker 0 hands over
//! ```

mod admission;
mod agreement;
mod descriptors;
mod listener;
mod log;
mod reload;
mod sides;
mod switching;
mod systemd;
mod workers;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::runtime::LocalRuntime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::admission::Admission;
pub use self::admission::{are_anonymous, is_this_host};
pub use self::descriptors::Descriptors;
use self::listener::Listener;
use self::log::Log;
pub use self::log::OneLine;
use self::reload::Reloader;
use self::workers::{Workers, new_runtime};
use crate::admin;
use crate::client::Clients;
use crate::cluster::{Dialer, Discovery, Identity};
use crate::config::{ConfigError, ListenAddress, Settings};
use crate::execute::Services;
use crate::fleet;
use crate::metrics::Metrics;
use crate::migrate;

pub type Fallible<T> = Result<T, Box<dyn Error>>;

/// A proxy that holds its addresses and catches signals, but does not serve yet.
pub struct Server {
    runtime: LocalRuntime,
    hang_up: Signal,
    stop: StopSignals,
    listeners: Vec<Listener>,
    admin: Option<TcpListener>,
}

impl Server {
    pub fn bind(settings: &Settings) -> Fallible<Self> {
        let runtime = new_runtime()?;
        let entered = runtime.enter();
        let stop =
            StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        let hang_up = signal(SignalKind::hangup())?;
        let bind = |address| {
            Listener::bind(address, settings.clients.socket_mode)
                .map_err(|error| format!("listen: cannot listen on {address}: {error}"))
        };
        let bind_admin = |address| {
            listener::bind_tcp(address).and_then(TcpListener::from_std).map_err(|error| {
                format!(
                    "admin: cannot listen on {address}: {error}; set another address or \"off\""
                )
            })
        };
        let listeners = settings.listen.iter().map(bind).collect::<Result<_, _>>()?;
        let admin = settings.admin.map(bind_admin).transpose()?;
        drop(entered);
        Ok(Self { runtime, hang_up, stop, listeners, admin })
    }

    /// The first TCP address on which clients are served.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        self.listeners.iter().find_map(|listener| match listener.address() {
            ListenAddress::Tcp(address) => Some(address),
            ListenAddress::Unix(_) => None,
        })
    }

    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin.as_ref()?.local_addr().ok()
    }

    /// Serves until SIGTERM or SIGINT. `load` reads the settings anew for SIGHUP.
    pub fn run(
        self,
        mut settings: Settings,
        load: impl Fn() -> Result<Settings, ConfigError>,
    ) -> Fallible<()> {
        let log = Log::start(&settings.log)?;
        Identity::as_role(Identity::PROXY);
        settings.in_force.server.clone_from(&settings.source);
        settings.in_force.atomic = crate::config::Atomic::at_start(&settings.keyspace.atomic);
        let greeting = self.greeting(&settings);
        let Self { runtime, mut hang_up, mut stop, listeners, admin } = self;

        let metrics = Arc::new(Metrics::default());
        let discovery = Discovery::new(Dialer::new(settings.served())?, metrics.clone());
        let (publisher, live) = watch::channel(Arc::new(settings));
        let admission = Arc::new(Admission::new(live.clone(), &metrics));
        let mut reloader =
            Reloader::new(publisher.clone(), discovery.clone(), admission.clone(), &log)?;
        tracing::info!("{greeting}");
        admission.warn_of_descriptor_shortage();

        let outcome = runtime.block_on(async {
            let services = Services::new(live.clone(), discovery.clone());
            let (clients, fleet) = (Clients::new(services.clone()), services.fleet.clone());
            let count = live.borrow().workers;
            let workers = Workers::start(count, listeners, &admission, &clients)?;
            let agreement = agreement::Agreement {
                services: services.clone(),
                clients: clients.clone(),
                settings: publisher.clone(),
            };
            runtime.spawn_local(agreement.run());
            let sides = sides::Sides::start(services.clone(), clients.clone(), publisher)?;
            let draining = CancellationToken::new();
            if let Some(listener) = admin {
                runtime.spawn_local(admin::serve(listener, services, draining.clone()));
            }
            let membership = runtime.spawn_local(join_fleet(fleet.clone()));
            runtime.spawn_local(warn_of_unseen_keys(fleet.clone(), live.clone()));
            systemd::announce_start();
            let life = async {
                loop {
                    tokio::select! {
                        Some(()) = hang_up.recv() => reloader.reload(load()),
                        () = stop.recv() => break,
                        () = reloader.next_look_at_files() => reloader.follow_rotated_files(),
                    }
                }
                let drain = live.borrow().drain;
                tracing::info!("stopping within {}", humantime::format_duration(drain));
                draining.cancel();
                let stopped = async {
                    workers.drain(Instant::now() + drain).await;
                    membership.abort();
                    fleet.leave().await;
                };
                tokio::select! {
                    () = stopped => tracing::info!("stopped"),
                    () = stop.recv() => tracing::warn!("stopped at once by a second signal"),
                }
            };
            tokio::select! {
                () = life => Ok(()),
                () = switching::Switching::new(sides).run() => unreachable!("it follows for ever"),
                never = log.summarise_floods_regularly() => match never {},
            }
        });
        log.summarise_floods();
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }

    fn greeting(&self, settings: &Settings) -> String {
        let addresses: Vec<_> = self.listeners.iter().map(|it| it.address().to_string()).collect();
        format!(
            "slotmux {} is listening on {} (workers: {}, admin: {})",
            env!("CARGO_PKG_VERSION"),
            addresses.join(", "),
            settings.workers,
            self.admin_address().map_or("off".into(), |address| format!("http://{address}")),
        )
    }
}

async fn until_home_is_known(fleet: &fleet::Fleet) {
    fleet.discovery.until_ready().await;
    while !fleet.knows_home.load(std::sync::atomic::Ordering::Relaxed) {
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

/// Outdated settings must not be announced, as the other proxies would warn of them.
async fn join_fleet(fleet: Arc<fleet::Fleet>) {
    until_home_is_known(&fleet).await;
    fleet::take_part(fleet).await;
}

async fn warn_of_unseen_keys(fleet: Arc<fleet::Fleet>, live: crate::config::LiveSettings) {
    until_home_is_known(&fleet).await;
    let (discovery, settings) = (&fleet.discovery, live.borrow().clone());
    // The hidden keys of a remap that is under way are its copies.
    if discovery.view().is_standalone || settings.in_force.upcoming.is_some() {
        return;
    }
    migrate::native_databases(discovery).await.inspect(|problem| tracing::warn!("{problem}"));
    let hidden = migrate::hidden_by_pins(discovery, &settings.keyspace).await;
    hidden.inspect(|problem| tracing::warn!("{problem}"));
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    async fn recv(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
