//! The process: its threads, listeners, signals and log.
//!
//! ```text
//! control thread   signals, reloads, topology refreshes, the admin port
//! worker 0         accepts every connection, and serves its share
//! workers 1..      serve the connections that worker 0 hands over
//! ```

mod admission;
mod descriptors;
mod listener;
mod log;
mod reload;
mod systemd;
mod workers;

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;

use self::admission::Admission;
pub use self::admission::{are_anonymous, is_this_host};
pub use self::descriptors::Descriptors;
use self::listener::Listener;
use self::log::Log;
pub use self::log::OneLine;
use self::reload::Reloader;
use self::workers::Workers;
use crate::admin;
use crate::client::Clients;
use crate::cluster::{Dialer, Discovery, Refresher};
use crate::config::{ListenAddress, Settings};
use crate::execute::Services;
use crate::metrics::Metrics;
use crate::migrate;
use crate::net::Reactor;

type Fallible<T> = Result<T, Box<dyn Error>>;

/// Tasks that a runtime polls before it looks at its sockets again. With tokio's 61, a busy turn
/// would be cut short, and its requests would reach the nodes in several writes.
const TASKS_PER_TURN: u32 = 1024;

/// A proxy that holds its addresses and catches signals, but does not serve yet.
pub struct Server {
    runtime: LocalRuntime,
    signals: Signals,
    listeners: Vec<Listener>,
    admin: Option<TcpListener>,
}

impl Server {
    pub fn bind(settings: &Settings) -> Fallible<Self> {
        let runtime = new_runtime()?;
        let entered = runtime.enter();
        let signals = Signals::catch()?;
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
        Ok(Self { runtime, signals, listeners, admin })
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
    pub fn run(self, settings: Settings, load: impl Fn() -> Fallible<Settings>) -> Fallible<()> {
        let log = Log::start(&settings.log)?;
        let greeting = self.greeting(&settings);
        let Self { runtime, mut signals, listeners, admin } = self;

        let metrics = Arc::new(Metrics::default());
        let discovery = Discovery::new(Dialer::new(settings.cluster.clone())?, metrics.clone());
        let (publisher, live) = watch::channel(Arc::new(settings));
        let admission = Arc::new(Admission::new(live.clone(), &metrics));
        let mut reloader = Reloader::new(publisher, discovery.clone(), admission.clone(), &log)?;
        tracing::info!("{greeting}");
        admission.warn_of_descriptor_shortage();

        let outcome = runtime.block_on(async {
            let services = Services::new(live.clone(), discovery.clone());
            let clients = Clients::new(services.clone());
            let count = live.borrow().workers;
            let workers = Workers::start(count, listeners, &admission, &clients)?;
            let draining = watch::Sender::new(false);
            if let Some(listener) = admin {
                runtime.spawn_local(admin::serve(listener, services, draining.subscribe()));
            }
            let keyspace = live.borrow().keyspace.clone();
            runtime.spawn_local(migrate::watch_other_proxies(discovery.clone(), keyspace));
            systemd::announce_start();
            let life = async {
                loop {
                    tokio::select! {
                        Some(()) = signals.hang_up.recv() => reloader.reload(load()),
                        () = signals.stop.recv() => break,
                        () = reloader.next_look_at_files() => reloader.follow_rotated_files(),
                    }
                }
                let drain = live.borrow().drain;
                tracing::info!("stopping within {}", humantime::format_duration(drain));
                draining.send_replace(true);
                tokio::select! {
                    () = workers.drain(Instant::now() + drain) => tracing::info!("stopped"),
                    () = signals.stop.recv() => tracing::warn!("stopped at once by a second signal"),
                }
            };
            tokio::select! {
                () = life => Ok(()),
                () = Refresher::new(discovery).run() => unreachable!("refreshes never end"),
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

struct Signals {
    hang_up: Signal,
    stop: StopSignals,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let stop =
            StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        Ok(Self { hang_up: signal(SignalKind::hangup())?, stop })
    }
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

fn new_runtime() -> io::Result<LocalRuntime> {
    let mut builder = Builder::new_current_thread();
    builder.on_thread_park(Reactor::pause_before_polling);
    builder.enable_all().event_interval(TASKS_PER_TURN).build_local(LocalOptions::default())
}
