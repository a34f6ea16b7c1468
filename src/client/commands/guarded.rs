//! Pipelines the commands on atomic keys that one request serves.

use std::rc::Rc;

use tokio::task::spawn_local;

use crate::client::ordering::{Label, Way};
use crate::client::state::{Client, Queued};
use crate::cluster::Waited;
use crate::execute::Finished;
use crate::execute::atomic::{self, Step};
use crate::keyspace::Slot;
use crate::net::Piece;

/// Returns false if the step must wait until the client's earlier requests have been answered.
pub fn send(client: &Rc<Client>, label: Label, slot: Slot, step: Step) -> bool {
    let socket = &client.socket;
    let must_wait = socket.pipeline(|it| it.is_written(slot) || it.could_pass_message(label));
    if must_wait || !client.lanes.has_room() {
        return false;
    }
    client.before_sending(&step.context, &step.stored);
    let ticket = socket.pipeline(|it| it.reserve(Label { slot, ..label }, Way::Fragile(None)));
    if client.lanes.add(slot, Queued { step, ticket, arrived: client.worker().now() }) {
        spawn_local(serve(client.clone(), slot));
    }
    true
}

async fn serve(client: Rc<Client>, slot: Slot) {
    let (socket, worker) = (&client.socket, client.worker());
    loop {
        let batch = client.lanes.take(slot);
        let Some(first) = batch.first() else { return };
        let steps = Vec::from_iter(batch.iter().map(|queued| &queued.step));
        let replies =
            Waited::scope(worker.since(first.arrived), atomic::run_in_order(slot, &steps));
        for (queued, reply) in batch.iter().zip(replies.await) {
            let (step, micros) = (&queued.step, worker.now() - queued.arrived);
            client.after_running(Finished::Call(&step.stored));
            client.lanes.note_answered(queued);
            worker.timing(step.command).record(micros, reply.is_error());
            if reply.is_error() {
                worker.note_error(reply.raw());
            }
            if worker.slowlog.admits(micros) {
                client.log_slow(step.command, step.call.view().args(), micros);
            }
            socket.fill(queued.ticket, Piece::of(reply.raw()));
            socket.account_for_reply(reply.raw().len());
        }
    }
}
