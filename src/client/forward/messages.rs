//! Sends the messages that have waited for their client's earlier writes.

use std::rc::Rc;

use super::receive::set_aside;
use crate::client::ordering::{Fate, Message};
use crate::client::state::Client;
use crate::execute::pubsub;
use crate::net::Piece;

#[inline(always)]
pub fn release_messages(client: &Rc<Client>) {
    if client.socket.pipeline(|it| it.has_held_message()) {
        release_due(client);
    }
}

#[inline(never)]
fn release_due(client: &Rc<Client>) {
    let generation = client.worker().executor.cluster.generation();
    while let Some(message) = client.socket.pipeline(|it| it.release_message(generation)) {
        if let Err(message) = message.and_then(|message| send(client, message)) {
            let waited = client.worker().now().saturating_sub(message.began);
            let request = Piece::Large(&message.request);
            set_aside(&client.socket, message.ticket, request, Fate::NotRun, waited);
        }
    }
}

/// Gives the message back if it cannot go straight to its node.
fn send(client: &Rc<Client>, message: Message) -> Result<(), Message> {
    let (context, ticket) = (client.sent_with(), message.ticket);
    let slot = client.socket.pipeline(|it| it.label(ticket)).slot;
    let must_pause = pubsub::must_pause(&context, slot);
    match context.gateway.direct_link(message.set, slot).filter(|_| !must_pause) {
        Some(link) => link.send_for(Piece::of(&message.request), client, ticket),
        None => return Err(message),
    }
    Ok(())
}
