//! The checker must catch each kind of bug. They are planted in the history of a real, calm run.

use std::sync::LazyLock;
use std::time::Duration;

use super::checker::{Checker, Violation};
use super::history::{Action, Exposure, Fate, History, Id, Operation, Subscription};
use super::listeners::{KINDS, Kind, NOTIFICATIONS};
use super::messages::{CRASH_MARGIN, TOLD_WITHIN};
use super::round::Arena;
use crate::support::*;

/// Long enough to hold a few answered operations of every kind, however busy the machine is.
static CALM: LazyLock<History> = LazyLock::new(|| {
    let server_args = NOTIFICATIONS.map(String::from).into();
    let mut arena =
        Arena::new(Cluster::with_plan(ClusterPlan { server_args, ..Default::default() }));
    let has_every_kind = |history: &History| {
        let kinds = [is_append, is_transaction, is_increment, is_pop, is_read_of_a_log, is_set];
        let count =
            |kind: fn(&Operation) -> bool| history.operations.iter().filter(|it| kind(it)).count();
        kinds.into_iter().all(|kind| count(kind) >= 20)
            && [is_smove, is_rename, is_store, is_overwrite]
                .into_iter()
                .all(|kind| count(kind) >= 5)
            && history.subscriptions.len() == 2 * KINDS.len()
            && history.subscriptions.iter().all(|it| it.tokens.len() >= 20)
            && history.remains.iter().any(|(key, it)| key.starts_with("ring") && !it.is_empty())
    };
    let mut rounds =
        (0..6).map(|n| arena.play(100_000 + n, &[], Duration::from_secs(1 << n)).history);
    rounds.find(has_every_kind).expect("a history with every kind of operation")
});

fn is_append(operation: &Operation) -> bool {
    operation.action == Action::Append && operation.keys.len() == 1
}

fn is_transaction(operation: &Operation) -> bool {
    operation.action == Action::Append && operation.keys.len() > 1 && operation.is_in_one_slot()
}

fn is_increment(operation: &Operation) -> bool {
    operation.action == Action::Increment
}

fn is_set(operation: &Operation) -> bool {
    operation.action == Action::Set && operation.keys.len() > 1
}

fn is_pop(operation: &Operation) -> bool {
    operation.action == Action::Dequeue && operation.answer().is_some_and(|it| !it.is_nil())
}

fn is_read_of_a_log(operation: &Operation) -> bool {
    operation.action == Action::Read
        && operation.keys[0].starts_with("log")
        && operation.answer().is_some_and(|it| !it.is_nil())
}

fn is_smove(operation: &Operation) -> bool {
    matches!(operation.action, Action::Carry(_)) && operation.answer().is_some_and(|it| *it == 1)
}

fn is_rename(operation: &Operation) -> bool {
    matches!(operation.action, Action::Carry(_)) && operation.answer().is_some_and(|it| *it == "OK")
}

fn is_store(operation: &Operation) -> bool {
    operation.action == Action::Store && operation.answer().is_some_and(|it| *it != 0)
}

fn is_overwrite(operation: &Operation) -> bool {
    operation.action == Action::Overwrite
}

fn subscription(history: &mut History, kind: Kind) -> &mut Subscription {
    history.subscriptions.iter_mut().find(|it| it.kind == kind).unwrap()
}

fn first(history: &mut History, kind: fn(&Operation) -> bool) -> &mut Operation {
    history.operations.iter_mut().find(|it| kind(it)).unwrap()
}

/// What remains in the key of the first operation of a kind.
fn remains(history: &mut History, kind: fn(&Operation) -> bool) -> &mut Vec<String> {
    let key = first(history, kind).keys[0].clone();
    history.remains.get_mut(&key).unwrap()
}

fn ring(history: &mut History) -> &mut Vec<String> {
    let mut lists = history.remains.iter_mut();
    lists.find(|(key, tokens)| key.starts_with("ring") && !tokens.is_empty()).unwrap().1
}

fn miscount(history: &mut History, by: i64) {
    let total = &mut remains(history, is_increment)[0];
    *total = (total.parse::<i64>().unwrap() + by).to_string();
}

#[track_caller]
fn assert_caught(expected: Violation, plant: impl FnOnce(&mut History)) {
    let mut history = CALM.clone();
    plant(&mut history);
    let findings = Checker::check(&history).findings;
    assert!(findings.iter().any(|(violation, _)| *violation == expected), "{findings:?}");
}

#[test]
fn a_calm_history_is_clean() {
    let checker = Checker::check(&CALM);
    assert_eq!((checker.findings, checker.lost_in_replication), (Vec::new(), 0));
}

#[test]
fn foreign_replies_are_caught() {
    for kind in [is_read_of_a_log, is_append] {
        assert_caught(Violation::Foreign, |history| {
            let own = first(history, kind).clone();
            let is_other = |it: &&Operation| kind(it) && it.id.0 != own.id.0 && it.fate != own.fate;
            first(history, kind).fate =
                history.operations.iter().find(is_other).unwrap().fate.clone();
        });
    }
    assert_caught(Violation::Foreign, |it| {
        first(it, is_set).fate = Fate::Answered(Value::Integer(1))
    });
}

#[test]
fn reordering_is_caught() {
    assert_caught(Violation::Reordered, |it| remains(it, is_append).swap(0, 1));
    assert_caught(Violation::Reordered, |history| {
        let newest = remains(history, is_read_of_a_log).last().unwrap().clone();
        first(history, is_read_of_a_log).fate = Fate::Answered(Value::Bulk(newest.into()));
    });
    assert_caught(Violation::Stale, |history| {
        first(history, is_read_of_a_log).fate = Fate::Answered(Value::Null);
    });
}

#[test]
fn doubled_writes_are_caught() {
    assert_caught(Violation::Doubled, |it| remains(it, is_append).extend_from_within(..1));
    assert_caught(Violation::Doubled, |it| miscount(it, 1));
    assert_caught(Violation::Doubled, |it| ring(it).extend_from_within(..1));
    assert_caught(Violation::Doubled, |history| {
        let pop = first(history, is_pop).clone();
        history.operations.push(pop);
    });
}

#[test]
fn leaked_redirects_and_needless_errors_are_caught() {
    let fail = |text: &'static str| {
        move |it: &mut History| first(it, is_append).fate = Fate::Failed(text.into())
    };
    assert_caught(Violation::Leaked, fail("MOVED 1 127.0.0.1:7000"));
    assert_caught(Violation::Leaked, fail("CLUSTERDOWN The cluster is down"));
    assert_caught(Violation::Unprovoked, fail("ERR slotmux: its outcome is unknown"));
    assert_caught(Violation::RanThoughRefused, fail("ERR slotmux: the command did not run"));
    assert_caught(Violation::Unprovoked, |it| first(it, is_append).fate = Fate::TimedOut);
}

#[test]
fn lost_writes_are_caught() {
    assert_caught(Violation::Lost, |it| remains(it, is_append).clear());
    assert_caught(Violation::Lost, |it| remains(it, is_set).clear());
    assert_caught(Violation::Lost, |it| miscount(it, -1));
    assert_caught(Violation::Lost, |it| ring(it).clear());
    assert_caught(Violation::Lost, |it| first(it, is_pop).fate = Fate::Answered(Value::Null));
    assert_caught(Violation::Torn, |it| remains(it, is_transaction).clear());
}

/// Leaves the token of the first move of a kind in that move's keys with these indexes only.
fn misplace(history: &mut History, kind: fn(&Operation) -> bool, indexes: &[usize]) {
    let keys = first(history, kind).keys.clone();
    let token = Id(first(history, kind).id.0, 0).token(&keys[0]);
    history.remains.values_mut().for_each(|tokens| tokens.retain(|it| *it != token));
    for &index in indexes {
        history.remains.get_mut(&keys[index]).unwrap().push(token.clone());
    }
}

#[test]
fn a_move_that_loses_or_copies_its_token_is_caught_even_if_its_outcome_is_unknown() {
    for kind in [is_smove, is_rename] {
        for (violation, indexes) in [(Violation::Lost, &[][..]), (Violation::Doubled, &[0, 1])] {
            assert_caught(violation, |it| misplace(it, kind, indexes));
            assert_caught(violation, |history| {
                misplace(history, kind, indexes);
                first(history, kind).fate = Fate::Disconnected;
            });
        }
    }
    assert_caught(Violation::Stale, |it| {
        first(it, is_smove).fate = Fate::Answered(Value::Integer(0))
    });
}

#[test]
fn a_union_that_lacks_or_invents_members_is_caught() {
    for (violation, error) in [(Violation::Stale, -1), (Violation::Foreign, 1)] {
        assert_caught(violation, |history| {
            let store = first(history, is_store);
            store.fate = Fate::Answered(Value::Integer(store.answer().unwrap().integer() + error));
        });
    }
    assert_caught(Violation::Lost, |it| remains(it, is_store).clear());
    assert_caught(Violation::Foreign, |it| remains(it, is_store).push("stray".into()));
}

#[test]
fn only_a_crash_of_its_own_master_at_its_own_time_excuses_a_lost_write() {
    let mut history = CALM.clone();
    let key = first(&mut history, is_append).keys[0].clone();
    history.operations.retain(|it| it.action != Action::Read);
    let token = remains(&mut history, is_append).pop().unwrap();
    let write = history.operations.iter().find(|it| it.id.token(&key) == token).unwrap().clone();
    let later = *write.time.end() + Duration::from_millis(1);
    for (time, slot, is_excused) in [
        (write.time.clone(), slot_of(&key), true),
        (write.time.clone(), slot_of(&key) ^ 1, false),
        (later..=later, slot_of(&key), false),
    ] {
        history.exposures = vec![Exposure { time, slots: [slot].into() }];
        let checker = Checker::check(&history);
        let expected = if is_excused { (0, 1) } else { (1, 0) };
        assert_eq!((checker.findings.len(), checker.lost_in_replication), expected);
    }
}

#[test]
fn a_move_that_lands_on_a_later_write_is_caught_even_if_it_failed() {
    for fate in [Fate::Answered(Value::Simple("OK".into())), Fate::Disconnected] {
        assert_caught(Violation::Overwritten, |history| {
            let at = history.operations.iter().position(is_overwrite).unwrap();
            let [set, rename, _] = &mut history.operations[at - 2..=at] else { unreachable!() };
            rename.fate = fate;
            let moved = set.id.token(&set.keys[0]);
            *remains(history, is_overwrite) = vec![moved];
        });
    }
    assert_caught(Violation::Lost, |it| remains(it, is_overwrite).clear());
}

#[test]
fn what_a_subscriber_misses_or_hears_amiss_is_caught() {
    for kind in KINDS {
        assert_caught(Violation::Missed, |it| drop(subscription(it, kind).tokens.pop()));
        assert_caught(Violation::Missed, |it| subscription(it, kind).tokens.truncate(10));
        assert_caught(Violation::Repeated, |it| {
            subscription(it, kind).tokens.extend_from_within(..1)
        });
        assert_caught(Violation::Foreign, |it| subscription(it, kind).tokens.push("stray".into()));
    }
    for kind in [Kind::Channels, Kind::Pattern, Kind::ShardChannels] {
        assert_caught(Violation::Reordered, |it| subscription(it, kind).tokens.reverse());
    }
    for kind in KINDS {
        assert_caught(Violation::Unprovoked, |it| subscription(it, kind).was_closed = true);
    }
    assert_caught(Violation::Unprovoked, |it| {
        subscription(it, Kind::Channels).was_closed = true;
        it.handovers = vec![subscription(it, Kind::Channels).time.clone()];
        it.atomic_migrations = it.handovers.clone();
    });
}

#[test]
fn only_a_timely_disconnection_or_a_crash_at_its_time_excuses_a_missed_message() {
    let mut history = CALM.clone();
    let token = subscription(&mut history, Kind::ShardChannels).tokens.pop().unwrap();
    let sent = history.operations.iter().find(|it| Some(it.id) == Id::in_token(&token));
    let sent = *sent.unwrap().time.end();
    for (closed, crash, is_excused) in [
        (Some(sent + TOLD_WITHIN / 2), None, true),
        (Some(sent + TOLD_WITHIN * 2), None, false),
        (None, Some(sent), true),
        (None, Some(sent + CRASH_MARGIN * 2), false),
    ] {
        let subscription = subscription(&mut history, Kind::ShardChannels);
        subscription.was_closed = closed.is_some();
        subscription.time = *subscription.time.start()..=closed.unwrap_or(sent);
        history.handovers = Vec::from_iter(closed.map(|moment| moment..=moment));
        history.crashes = Vec::from_iter(crash.map(|moment| moment..=moment));
        assert_eq!(Checker::check(&history).findings.is_empty(), is_excused);
    }
}
