//! A long pipeline to nodes that answer everything after one round trip, in any order.

use std::cell::RefCell;

use fastrand::Rng;

use crate::client::ordering::{Label, Pipeline};
use crate::net::Piece;

const REQUESTS: u64 = 10_000;

/// The round trips that all requests take, and the most that were in flight.
fn run(round_trip: u64, room: usize) -> (usize, usize) {
    let (mut pipeline, output) = (Pipeline::default(), RefCell::new(Vec::new()));
    let (mut rng, mut rounds, mut most) = (Rng::with_seed(round_trip), 0, 0);
    let reply = |ticket| format!(":{ticket}\r\n");
    while pipeline.tickets().end < REQUESTS {
        while pipeline.has_room() && pipeline.tickets().end < REQUESTS {
            pipeline.send_plain(Label::default(), 30);
        }
        pipeline.fit_window(room);
        pipeline.note_round_trip(round_trip);
        let mut tickets = Vec::from_iter(pipeline.tickets());
        (rounds, most) = (rounds + 1, tickets.len().max(most));
        rng.shuffle(&mut tickets);
        for ticket in tickets {
            assert!(pipeline.accept_reply(ticket, 30));
            pipeline.fill(ticket, Piece::Small(reply(ticket).as_bytes()), &output);
        }
    }
    assert!(output.into_inner() == (0..REQUESTS).map(reply).collect::<String>().as_bytes());
    (rounds, most)
}

#[test]
fn far_nodes_get_more_requests_at_once_as_far_as_memory_allows() {
    assert_eq!(run(100, usize::MAX), (80, 128));
    assert_eq!(run(5000, usize::MAX), (9, 4096));
    assert_eq!(run(5000, 16 << 20), (14, 1024));
    assert_eq!(run(5000, 0), (80, 128));
}
