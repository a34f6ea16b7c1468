//! Several proxies of one cluster act as one.

mod counts;
mod hot_keys;
mod idle;
mod members;
mod rights;

use serde_json::Value as Json;

use crate::support::*;

/// Short periods, so that nothing takes the usual ten seconds.
const BRISK: &str = "cluster: {refresh: 500ms}";

fn page(proxy: &Proxy, path: &str) -> Json {
    serde_json::from_str(&proxy.http_get(path).body).unwrap()
}

#[track_caller]
fn wait_for_size(proxy: &Proxy, size: u64) {
    proxy.wait_for_metric("slotmux_fleet_members", &[], size);
    eventually("all members are listed", || page(proxy, "/fleet")["size"] == size);
}
