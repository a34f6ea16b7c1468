//! The admin port, the status page, and the dashboards and alerts that are built on the metrics.

mod access;
mod agents;
pub mod browser;
mod health;
mod load;
mod prometheus;
mod status_page;

use serde_json::Value as Json;

use crate::support::*;

#[track_caller]
fn json_at(proxy: &Proxy, path: &str) -> Json {
    let response = proxy.http_get(path);
    assert!(response.head.contains("content-type: application/json"), "{response:?}");
    serde_json::from_str(&response.body).unwrap()
}
