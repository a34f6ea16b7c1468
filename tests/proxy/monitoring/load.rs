//! A proxy with traffic of every kind, so that every metric has a series.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::support::*;

pub const HOT_KEY: &str = "<img src=x onerror=\"document.title='injected'\"><b>&amp;";

const SETTINGS: &str = "{hot_keys: {mode: copies, threshold: 20}, cluster: {health_poll: 200ms}}";
/// Keeps the load from taking a whole core.
const PAUSE: Duration = Duration::from_millis(10);

/// Runs `test` while clients keep the proxy busy.
pub fn with_loaded_proxy(test: impl FnOnce(&Cluster, &Proxy)) {
    let mut cluster = Cluster::start();
    cluster.add_replica(0);
    cluster.on_every_node("CONFIG SET maxmemory 1gb");
    let proxy = Proxy::with_config(&cluster, SETTINGS);
    let mut client = proxy.client();
    client.pipeline(["SET text a", "SADD a 1", "SADD b 2", "SETRANGE large 200000 x"]);
    client.ok(["SET", HOT_KEY, "value"]);

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                one_round(&proxy, &mut client);
                thread::sleep(PAUSE);
            }
        });
        let _stop = SetOnDrop(&is_over);
        eventually("the hot key has copies", || {
            proxy.metric("slotmux_hot_key_reads_total", &[("source", "copy")]) > 0.0
        });
        test(&cluster, &proxy);
    });
}

fn one_round(proxy: &Proxy, client: &mut Client) {
    client.pipeline([["GET", HOT_KEY]; 50]);
    client.pipeline(["GET large", "MGET a b c", "INCR text", "SUNION a b", "MSETNX a 1 b 2"]);
    let mut dropped = proxy.client();
    dropped.send_raw(b"*x\r\n");
    dropped.replies_until_closed();
}

/// Ends the load also when the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
