//! The read-only HTTP port: probes, metrics and status.

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::execute::Services;

/// Serves until it is dropped, on a local runtime. `draining` turns true at SIGTERM.
pub async fn serve(
    _listener: TcpListener,
    _services: Arc<Services>,
    _draining: watch::Receiver<bool>,
) {
    std::future::pending().await
}
