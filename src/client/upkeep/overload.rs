//! Frees memory when replies that cannot be fetched again have taken far too much.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::client::registry::Registry;
use crate::client::socket::GRAIN;
use crate::client::worker::DropReason;
use crate::cluster::Sending;
use crate::execute::Pressure;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(2);

pub async fn keep_making_room(registry: Rc<Registry>) {
    let mut overload = registry.worker.overload.subscribe();
    while overload.changed().await.is_ok() {
        let excused = *overload.borrow_and_update();
        make_room(&registry, excused).await;
        registry.worker.executor.cluster.set_sending(Sending::Open);
    }
}

/// The reply to a write cannot be fetched again, so only sending no more stops such replies.
/// That holds up every client, and so cannot last until `clients.stall_timeout`.
async fn make_room(registry: &Registry, excused: usize) {
    let (worker, began) = (&registry.worker, Instant::now());
    let is_critical = || worker.budget().pressure_with(-(excused as i64)) == Pressure::Critical;
    while is_critical() && began.elapsed() < LONGEST_PAUSE {
        let (mut is_any_behind, mut is_any_holding) = (false, false);
        for client in registry.connected().filter(|it| it.socket.usage.charged() >= GRAIN) {
            let socket = &client.socket;
            // Output that has yet to be tried says nothing about the client.
            let is_behind = socket.wire.unsent() > 0 && !socket.wire.flush();
            if is_behind && socket.stillness() > LONGEST_PAUSE / 2 && is_critical() {
                socket.drop_for(DropReason::Stalled);
            }
            is_any_behind |= is_behind;
            is_any_holding |= socket.pipeline(|it| it.reply_bytes()) > 0;
            socket.account();
        }
        // Replies that wait for earlier ones are freed only by sending more.
        worker.executor.cluster.set_sending(match (is_any_behind, is_any_holding) {
            (true, _) => Sending::Paused,
            (false, true) => Sending::InOrder,
            (false, false) => return,
        });
        sleep(POLL_PERIOD).await;
    }
}
