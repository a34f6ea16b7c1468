//! How much is taken from a client while memory is short.
//!
//! Over the limit, a client that holds a [`GRAIN`] or more gets nothing new until it has read its
//! replies, and is not read from. One at a time may still finish a large request or transaction, so
//! that several half-received ones cannot wait for each other for ever.

use std::time::Duration;

use super::socket::{GRAIN, STEP, Socket};
use super::worker::DropReason;
use crate::execute::Pressure;
use crate::net::{LARGE, TURN_BYTES};

const LONGEST_PAUSE_WHILE_BLOCKED: Duration = Duration::from_secs(1);

#[inline]
pub fn set_unread(socket: &Socket, bytes: usize) {
    let usage = &socket.usage;
    usage.input.set(bytes);
    let in_flight = socket.pipeline(|it| it.request_bytes() + it.overhead());
    if bytes + usage.current.get() >= STEP || in_flight >= GRAIN || usage.charged() > 0 {
        socket.account();
    }
}

/// How much may be read, beside `unread` bytes. `is_incomplete` if they are part of one request.
#[inline]
pub fn allowance(socket: &Socket, unread: usize, is_incomplete: bool) -> usize {
    if unread < STEP && socket.usage.charged() == 0 {
        return usual_allowance(socket);
    }
    weigh(socket, unread, is_incomplete)
}

#[inline]
fn usual_allowance(socket: &Socket) -> usize {
    if socket.worker.is_short_of_memory.get() { STEP } else { TURN_BYTES }
}

#[inline(never)]
fn weigh(socket: &Socket, unread: usize, is_incomplete: bool) -> usize {
    set_unread(socket, unread);
    socket.worker.note_pressure();
    let allowance = if !socket.is_over_budget() {
        usual_allowance(socket)
    } else if unread + socket.usage.transaction.get() < STEP {
        STEP
    } else if socket.is_blocked() {
        allowance_while_blocked(socket, unread)
    } else if takes_privilege(socket, is_incomplete) {
        LARGE
    } else {
        0
    };
    socket.usage.is_throttled.set(allowance == 0);
    if allowance == 0 {
        socket.worker.retry_soon(&socket.task);
    }
    allowance
}

/// What waits behind a blocking command may never be freed, so it must not pass the limit. Nor
/// can the socket stay unread for long: data would be popped for a client that has left.
fn allowance_while_blocked(socket: &Socket, unread: usize) -> usize {
    socket.usage.give_up_privilege(&socket.worker);
    if unread >= GRAIN && socket.stillness() > LONGEST_PAUSE_WHILE_BLOCKED {
        socket.drop_for(DropReason::QueryLimit);
    }
    if unread < GRAIN { STEP } else { 0 }
}

/// A whole pipeline that is written before any reading has no end that could be waited for.
fn takes_privilege(socket: &Socket, is_incomplete: bool) -> bool {
    let is_only_request = is_incomplete && socket.pipeline(|it| it.request_bytes()) < GRAIN;
    if is_only_request || socket.worker.budget().pressure() < Pressure::High {
        return socket.usage.take_privilege(&socket.worker);
    }
    // Until it reads, which may be never, it would keep the others from finishing a request.
    if !is_incomplete {
        socket.usage.give_up_privilege(&socket.worker);
    }
    false
}

/// The unread output at which no more requests are taken, if it is usually `limit`.
#[inline]
pub fn output_limit(socket: &Socket, limit: usize) -> usize {
    if socket.wire.unsent() >= GRAIN {
        socket.account();
    }
    if socket.is_over_budget() { GRAIN } else { limit }
}
