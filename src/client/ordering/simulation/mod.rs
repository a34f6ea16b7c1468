//! Drives the pipeline against a model cluster, with seeded redirects, outages and lost links.

mod cluster;
mod distance;
mod history;
mod promises;

use history::{Bug, History};
use promises::{Answer, Promise};

const HISTORIES: u64 = 100_000;

fn check(history: &History) -> Result<(), Promise> {
    promises::replies(&history.output.borrow(), history.requests)?;
    promises::effects(&history.parts, &history.cluster.log, history.cluster.has_migrated)?;
    if history.cluster.has_only_been_resharded() {
        promises::no_errors(&history.parts)?;
    }
    Ok(())
}

#[test]
fn promises_hold_in_every_history() {
    let mut failures = [(Answer::Unknown, 0), (Answer::WouldReorder, 0), (Answer::GaveUp, 0)];
    let mut parts = 0;
    for seed in 0..HISTORIES {
        let history = History::run(seed, None);
        let (all, log) = (&history.parts, &history.cluster.log);
        assert_eq!(check(&history), Ok(()), "seed {seed}: ran {log:?} of {all:?}");
        for part in all.iter().flatten() {
            parts += 1;
            failures
                .iter_mut()
                .for_each(|(kind, count)| *count += u32::from(part.answer == Some(*kind)));
        }
    }
    // Failing everything would keep the promises too, and failing nothing would test little.
    println!("{failures:?} of {parts}");
    assert!(
        failures.iter().all(|(_, count)| (100..parts / 10).contains(count)),
        "{failures:?} of {parts}"
    );
}

#[test]
fn a_message_holds_up_no_write_behind_it() {
    let has_passed = |seed| {
        let History { parts, cluster, .. } = History::run(seed, None);
        let ran = |part: usize| parts[part].unwrap();
        let is_passed = |pair: &[usize]| {
            let (write, message) = (ran(pair[0]), ran(pair[1]));
            write.is_write
                && write.keys > 0
                && message.keys == 0
                && write.slot == message.slot
                && pair[1] < pair[0]
        };
        cluster.has_only_been_resharded() && cluster.log.windows(2).any(is_passed)
    };
    assert!((0..HISTORIES / 10).filter(|seed| has_passed(*seed)).count() >= 10);
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, promise) in [
        (Bug::RepliesInOrderOfArrival, Promise::Replies),
        (Bug::NothingIsFragile, Promise::NoLeaks),
        (Bug::RoutesNeverChange, Promise::Order),
        (Bug::KeysAreHidden, Promise::Order),
        (Bug::SendsBehindRefusal, Promise::Order),
        (Bug::RepliesPassRefusal, Promise::Order),
        (Bug::MessagesDoNotWait, Promise::Order),
        (Bug::MessagesIgnoreNewRoutes, Promise::Order),
        (Bug::LostIsNotRun, Promise::AtMostOnce),
        (Bug::ShedsAnyReply, Promise::AtMostOnce),
    ] {
        let is_caught = |seed| check(&History::run(seed, Some(bug))) == Err(promise);
        assert!((0..HISTORIES).any(is_caught), "{bug:?} is not caught");
    }
}
