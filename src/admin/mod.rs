//! The read-only HTTP port: probes, metrics and status.

mod access;
mod follower;
mod gauges;
mod health;
mod http;
mod topology;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Method, StatusCode};
use serde::Serialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::gauges::Gauges;
use self::health::HealthPoller;
use self::http::{Request, Response};
use self::topology::ClusterStatus;
use crate::config::AdminRemote;
use crate::execute::Services;

const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Even markup that slipped into the status page could neither run nor load anything.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const LOCAL_ONLY: &str = "This page can show key names, so it is served only on the proxy's own \
    host, as localhost or 127.0.0.1. Set admin_remote to \"all\" to serve it to everyone.";

/// Serves until it is dropped, on a local runtime. `draining` is cancelled at SIGTERM.
pub async fn serve(listener: TcpListener, services: Arc<Services>, draining: CancellationToken) {
    let gauges = Gauges::register(&services.discovery.metrics);
    let health = Rc::<HealthPoller>::default();
    let follower = follower::FollowerGauges::register(&services.discovery.metrics);
    let admin = Admin { services, draining, gauges, follower, health: health.clone() };
    tokio::join!(
        http::serve(listener, async move |request, peer| admin.answer(&request, peer).await),
        health.forget_when_unused(),
    );
}

struct Admin {
    services: Arc<Services>,
    draining: CancellationToken,
    gauges: Gauges,
    follower: follower::FollowerGauges,
    health: Rc<HealthPoller>,
}

impl Admin {
    async fn answer(&self, request: &Request, peer: IpAddr) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "The admin port is read-only.");
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let sees_all = self.services.settings.borrow().admin_remote == AdminRemote::All
            || access::is_local(peer, request.headers());
        match request.uri().path() {
            "/healthz" => text(StatusCode::OK, "ok"),
            "/readyz" => self.readiness(sees_all),
            "/metrics" => self.metrics().await,
            _ if !sees_all => text(StatusCode::FORBIDDEN, LOCAL_ONLY),
            "/hotkeys" => json(&self.services.hot_keys.report().await),
            "/fleet" => json(&self.services.fleet.report().await),
            "/topology" => json(&self.cluster_status().await),
            "/crossslot" => json(&json!({
                "emulated": self.services.across.emulations.examples(),
                "refused": self.services.across.refusals.examples(),
                "slow_script": *self.services.atomic.slow_script.lock(),
                "would_refuse": std::collections::BTreeMap::from_iter(self.services.objections.recent()),
            })),
            "/" => page("text/html; charset=utf-8", include_str!("status/index.html")),
            "/status.css" => page("text/css; charset=utf-8", include_str!("status/status.css")),
            "/status.js" => page(SCRIPT, include_str!("status/status.js")),
            "/causes.js" => page(SCRIPT, include_str!("status/causes.js")),
            "/draw.js" => page(SCRIPT, include_str!("status/draw.js")),
            "/scrape.js" => page(SCRIPT, include_str!("status/scrape.js")),
            "/sections.js" => page(SCRIPT, include_str!("status/sections.js")),
            _ => text(StatusCode::NOT_FOUND, "No such page."),
        }
    }

    fn readiness(&self, sees_all: bool) -> Response {
        let view = self.services.discovery.view();
        if self.draining.is_cancelled() {
            text(StatusCode::SERVICE_UNAVAILABLE, "shutting down")
        } else if view.is_ready
            && self.services.fleet.knows_home.load(std::sync::atomic::Ordering::Relaxed)
        {
            text(StatusCode::OK, "ok")
        } else {
            // The reason can quote a node's error, and with it a user name.
            let reason = view.problem.as_deref().filter(|_| sees_all);
            text(StatusCode::SERVICE_UNAVAILABLE, reason.unwrap_or("the cluster cannot serve"))
        }
    }

    async fn metrics(&self) -> Response {
        let (cluster, discovery) = (self.cluster_status().await, &self.services.discovery);
        let is_ready = discovery.view().is_ready && !self.draining.is_cancelled();
        self.gauges.show(&cluster, is_ready, self.services.settings.borrow().clients.max);
        self.follower.show(&self.services);
        match discovery.metrics.render() {
            Ok(metrics) => page(METRICS, metrics),
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    async fn cluster_status(&self) -> ClusterStatus {
        let period = self.services.settings.borrow().cluster.health_poll;
        self.health.refresh(&self.services.discovery, period).await;
        ClusterStatus::new(&self.services.discovery, &self.health)
    }
}

fn json(value: &impl Serialize) -> Response {
    match serde_json::to_string_pretty(value) {
        Ok(json) => page("application/json", json + "\n"),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn text(status: StatusCode, line: &str) -> Response {
    let mut response = page(TEXT, format!("{line}\n"));
    *response.status_mut() = status;
    response
}

fn page(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(body.into().into());
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}
