//! A worker's periodic look at its clients: time limits, and memory to give back.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use crate::client::registry::Registry;
use crate::client::socket::GRAIN;
use crate::client::state::Client;
use crate::client::worker::{DropReason, allocator};
use crate::cluster::Query;
use crate::config::ClientSettings;

const PERIOD: Duration = Duration::from_millis(500);
/// Memory is given back after a spike, and this often while there is no end of them.
const SWEEPS_BETWEEN_TRIMS: u32 = 10;
const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(10);
/// While others wait for its memory, a client gets one part in so many of `clients.stall_timeout`.
const STALL_PARTS: u32 = 10;

pub async fn keep_sweeping(registry: Rc<Registry>) {
    let (worker, mut sweeps_with_spikes) = (&registry.worker, 0);
    loop {
        tokio::time::sleep(PERIOD).await;
        let snapshot = worker.executor.snapshot();
        worker.slowlog.renew(&snapshot.settings.clients);
        registry.connected().for_each(|client| inspect(&client, &snapshot.settings.clients));
        check_tracking_links(&registry);
        worker.note_pressure();
        allocator::adapt_to(worker.budget());
        if snapshot.view.is_ready {
            // Learning the commands leaves much behind.
            static STARTED: std::sync::Once = std::sync::Once::new();
            STARTED.call_once(allocator::return_free_memory);
        }
        let has_spike = worker.has_spike.take();
        if sweeps_with_spikes > 0 && !has_spike || sweeps_with_spikes == SWEEPS_BETWEEN_TRIMS {
            sweeps_with_spikes = 0;
            worker.executor.cluster.reactor.release_spares();
            // It can take milliseconds.
            tokio::task::spawn_blocking(allocator::return_free_memory);
        }
        sweeps_with_spikes += u32::from(has_spike);
    }
}

fn inspect(client: &Client, settings: &ClientSettings) {
    let (socket, worker) = (&client.socket, client.worker());
    let (stillness, owes_nothing) = (socket.stillness(), socket.pipeline(|it| it.is_empty()));
    socket.account();
    if stillness > Duration::ZERO && owes_nothing {
        socket.pipeline(|it| it.shrink());
        // It must not keep an outdated topology in memory.
        client.renew_context();
    }
    if client.session.is_authenticated() {
        socket.activity.last_authenticated.set(worker.now());
    }
    // Only what the client can change counts against it: not replies that wait for a node,
    // nor input that the proxy has chosen not to read.
    let unsent = socket.wire.unsent();
    let is_full = unsent >= settings.buffer_limit.max(1)
        || unsent > 0 && !socket.is_open()
        || socket.is_over_budget()
            && (unsent > 0 || owes_nothing && !socket.usage.is_throttled.get());
    let is_listening =
        client.monitor.is_on() || client.subscriber.is_subscribed() || socket.is_blocked();
    let may_idle = settings.idle_timeout.is_zero() || is_listening || !owes_nothing;
    let is_in_the_way = unsent >= GRAIN && worker.budget().is_awaited();
    let patience = settings.stall_timeout / if is_in_the_way { STALL_PARTS } else { 1 };
    if worker.since(socket.activity.last_authenticated.get()) > TIME_TO_AUTHENTICATE {
        socket.drop_for(DropReason::Unauthenticated);
    } else if is_full && stillness > patience {
        socket.drop_for(DropReason::Stalled);
    } else if !may_idle && stillness > settings.idle_timeout {
        socket.drop_for(DropReason::Idle);
    }
}

/// A link that owes no reply is never found silent, so one that carries only invalidations
/// has to be given something to answer. When it is closed, its clients are told to flush.
fn check_tracking_links(registry: &Registry) {
    let trackers =
        registry.connected().filter(|it| it.tracking.is_on() && !it.tracking.is_by_prefix());
    let gateways = trackers.map(|client| client.session.gateway()).map(|it| (Rc::as_ptr(&it), it));
    for gateway in HashMap::<_, _>::from_iter(gateways).values() {
        for master in gateway.cluster.masters() {
            drop(gateway.ask(&master, &Query::read(&["HELLO"]), false));
        }
    }
}
