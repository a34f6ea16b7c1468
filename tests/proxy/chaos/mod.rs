//! Many clients work through two proxies while the cluster and the proxies are disturbed, and a
//! checker reads the history.
//!
//! A run plays rounds, each with every kind of event, until `SLOTMUX_CHAOS_SECONDS` have passed;
//! by default it plays one. `SLOTMUX_CHAOS_SEED` decides the events and the commands, though not
//! their timing.

mod atomic;
mod checker;
mod clients;
mod history;
mod invariants;
mod listeners;
mod messages;
mod nemesis;
mod planted;
mod round;
mod sets;
mod workloads;

use std::collections::BTreeMap;
use std::env;
use std::time::{Duration, Instant};

use checker::Checker;
use history::{Action, Fate};
use listeners::NOTIFICATIONS;
use nemesis::EVENTS;
use round::{Arena, Round};

use crate::faults::replicated;
use crate::support::*;

const SHOWN_OF_A_KIND: usize = 6;

#[test]
fn promises_hold_under_chaos() {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let seed = setting("SLOTMUX_CHAOS_SEED").unwrap_or(1);
    let duration = Duration::from_secs(setting("SLOTMUX_CHAOS_SECONDS").unwrap_or(0));
    let coverage = if seed % 2 == 1 { "yes" } else { "no" };
    let options = [["--cluster-require-full-coverage", coverage], NOTIFICATIONS].concat();
    let cluster = Cluster::with_plan(replicated(&options));
    let (mut arena, mut rng) = (Arena::new(cluster), fastrand::Rng::with_seed(seed));
    let (start, mut totals) = (Instant::now(), BTreeMap::new());
    while totals.is_empty() || start.elapsed() < duration {
        let mut events = EVENTS;
        rng.shuffle(&mut events);
        let round = arena.play(rng.u64(100_000..1_000_000), &events, Duration::from_millis(200));
        let checker = Checker::check(&round.history);
        if !checker.findings.is_empty() {
            explain(&checker);
            panic!("{} findings with seed {seed}", checker.findings.len());
        }
        add_up(&round, &checker, &mut totals);
        println!("seed {seed}, {} s: {totals:?}", start.elapsed().as_secs());
    }
}

fn explain(checker: &Checker) {
    let mut shown = BTreeMap::new();
    for (violation, evidence) in &checker.findings {
        if *shown.entry(violation).and_modify(|count| *count += 1).or_insert(0) < SHOWN_OF_A_KIND {
            eprintln!("{violation:?}: {evidence}");
        }
    }
}

fn add_up(round: &Round, checker: &Checker, totals: &mut BTreeMap<&str, usize>) {
    let mut add = |name, count| *totals.entry(name).or_default() += count;
    add("events", EVENTS.len());
    add("unplanned failovers", round.unplanned_failovers);
    add("lost in replication", checker.lost_in_replication);
    add("atomic migrations", round.history.atomic_migrations.len());
    add("messages missed in crashes", checker.missed_in_crashes);
    add("atomic: hurt in replication", checker.transactions_hurt_in_replication);
    add("atomic: proxies stopped with a lock", round.history.stopped_lock_holders);
    for transaction in &round.history.transactions.all {
        let fate = match transaction.has_committed() {
            Some(true) if transaction.way == atomic::Way::Plain => "atomic: plain commands",
            Some(true) => "atomic: committed",
            Some(false) => "atomic: stopped by WATCH or refused",
            None => "atomic: of unknown outcome",
        };
        add(fate, 1);
    }
    for subscription in &round.history.subscriptions {
        add("messages heard", subscription.tokens.len());
        add("subscribers disconnected", usize::from(subscription.was_closed));
    }
    for pair in round.history.operations.windows(2) {
        let is_after_doubt = pair[0].keys.len() == 2 && pair[0].answer().is_none();
        let is_overwrite = pair[1].action == Action::Overwrite && pair[1].answer().is_some();
        add("overwrites after a failed move", usize::from(is_after_doubt && is_overwrite));
    }
    for operation in &round.history.operations {
        let fate = match operation.fate {
            Fate::Answered(_) => "answered",
            Fate::Failed(_) if operation.was_refused() => "refused",
            Fate::Failed(_) => "of unknown outcome",
            Fate::Disconnected | Fate::TimedOut => "cut short by a proxy's death",
        };
        add(fate, 1);
    }
}
