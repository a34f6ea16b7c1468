//! The checker must catch each kind of anomaly, and a real run without the guard.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::clients::exchange;
use super::{Book, KEYS, Library, PREFIX, Transaction, Transactions, Way, amount};
use crate::chaos::checker::{Checker, Violation, Violation::*};
use crate::chaos::history::{Disruption, Exposure, Fate, History, Id};
use crate::support::*;

const LISTS: Book = Book { round: 1, has_accounts: false, number: 0 };
const ACCOUNTS: Book = Book { has_accounts: true, ..LISTS };

fn seconds(from: u64, to: u64) -> std::ops::RangeInclusive<Instant> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_secs(from)..=*START + Duration::from_secs(to)
}

/// Key 0 of the accounts pays, and the others receive.
fn sign(book: Book, key: usize) -> i64 {
    if book.has_accounts && key == 0 { -1 } else { 1 }
}

fn value(book: Book, key: usize, marks: &[usize]) -> Value {
    let text = |number: i64| Value::Bulk(number.to_string().into());
    match book.has_accounts {
        true => text(marks.iter().map(|mark| amount((*mark, sign(book, key)))).sum()),
        false => Value::Array(marks.iter().map(|mark| text(*mark as i64)).collect()),
    }
}

/// The marks that a transaction saw in keys 0, 1 and so on, and the keys that it wrote.
type Sketch<'a> = (&'a [&'a [usize]], &'a [usize]);

/// Each transaction has a client of its own, and its place as its mark. All run at the same time.
fn history(book: Book, sketches: &[Sketch], remains: &[&[usize]]) -> History {
    let all = sketches.iter().enumerate().map(|(mark, (seen, written))| Transaction {
        id: Id(mark, 0),
        connection: 0,
        way: Way::Multi,
        book,
        mark,
        reads: (0..seen.len()).collect(),
        writes: written.iter().map(|key| (*key, sign(book, *key))).collect(),
        time: seconds(10, 20),
        fate: Fate::Answered(Value::Array(
            seen.iter().enumerate().map(|(key, marks)| value(book, key, marks)).collect(),
        )),
    });
    let values = (0..KEYS).map(|key| value(book, key, remains.get(key).unwrap_or(&&[][..])));
    let remains = [(book, values.collect())].into();
    History { transactions: Transactions { all: all.collect(), remains }, ..History::default() }
}

fn violations(history: &History) -> Vec<Violation> {
    Checker::check(history).findings.into_iter().map(|(violation, _)| violation).collect()
}

fn crash(history: &History, key: usize, from: u64, to: u64) -> History {
    let exposures = vec![Exposure { time: seconds(from, to), slots: [LISTS.slot(key)].into() }];
    History { exposures, ..history.clone() }
}

const BOTH: Sketch = (&[], &[0, 1]);

#[test]
fn each_anomaly_is_caught() {
    for book in [LISTS, ACCOUNTS] {
        let check = |sketches: &[Sketch], remains| violations(&history(book, sketches, remains));
        assert_eq!(check(&[BOTH, (&[&[0], &[0]], &[0, 1])], &[&[0, 1], &[0, 1]]), []);
        let half_seen = [BOTH, (&[&[0], &[]], &[])];
        assert_eq!(check(&half_seen, &[&[0], &[0]]), [Unserializable]);
        let write_skew: [Sketch; 2] = [(&[&[], &[]], &[0]), (&[&[], &[]], &[1])];
        assert_eq!(check(&write_skew, &[&[0], &[1]]), [Unserializable]);
        let long_fork: [Sketch; 4] =
            [(&[], &[0]), (&[], &[1]), (&[&[0], &[]], &[]), (&[&[], &[1]], &[])];
        assert_eq!(check(&long_fork, &[&[0], &[1]]), [Unserializable]);
        assert_eq!(check(&[BOTH], &[&[0]]), [Torn]);
        assert_eq!(check(&[BOTH], &[]), [Lost]);
        assert_eq!(check(&[BOTH], &[&[0], &[0], &[0]]), [Foreign]);
        assert_eq!(check(&[BOTH, (&[&[0]], &[])], &[]), [Lost, Undone]);
    }
    let check = |book, sketches: &[Sketch], remains| violations(&history(book, sketches, remains));
    assert_eq!(check(LISTS, &[BOTH, BOTH], &[&[0, 1], &[1, 0]]), [Unserializable]);
    assert_eq!(check(LISTS, &[BOTH], &[&[0, 0], &[0]]), [Doubled]);
    assert_eq!(check(ACCOUNTS, &[BOTH], &[&[0, 0], &[0, 0]]), [Foreign]);
    let audit: Sketch = (&[&[0], &[], &[], &[], &[]], &[]);
    assert_eq!(check(ACCOUNTS, &[BOTH, audit], &[&[0], &[0]]), [Unbalanced, Unserializable]);
}

#[test]
fn the_clock_and_a_connection_s_order_count() {
    let concurrent = history(LISTS, &[BOTH, (&[&[]], &[])], &[&[0], &[0]]);
    assert_eq!(violations(&concurrent), []);
    let (mut stale, mut overtaken) = (concurrent.clone(), concurrent);
    stale.transactions.all[1].time = seconds(21, 22);
    overtaken.transactions.all[1].id = Id(0, 1);
    assert_eq!([violations(&stale), violations(&overtaken)], [[Unserializable]; 2]);
}

#[test]
fn a_transaction_that_a_watch_stopped_must_leave_nothing() {
    let mut history = history(LISTS, &[BOTH], &[&[0], &[0]]);
    history.transactions.all[0].fate = Fate::Answered(Value::Null);
    assert_eq!(violations(&history), [RanThoughRefused]);
}

#[test]
fn only_a_crash_of_its_own_master_at_its_own_time_excuses_a_torn_transaction() {
    let mut torn = history(LISTS, &[BOTH, (&[&[0], &[]], &[])], &[&[0]]);
    torn.transactions.all[1].time = seconds(25, 26);
    assert_eq!(violations(&crash(&torn, 1, 19, 21)), []);
    for (key, from, to) in [(2, 19, 21), (1, 1, 9), (1, 21, 22)] {
        assert_eq!(violations(&crash(&torn, key, from, to)), [Torn]);
    }
    // Its proxy died, so its part was open until the next transaction came by.
    torn.transactions.all[0].fate = Fate::Disconnected;
    torn.disruptions.push(Disruption { time: seconds(19, 20), kills_a_proxy: true });
    assert_eq!(violations(&crash(&torn, 1, 21, 22)), []);
    assert_eq!(violations(&crash(&torn, 1, 27, 28)), [Torn]);
}

#[test]
fn a_crash_excuses_no_anomaly_in_other_slots_or_among_writes_that_lasted() {
    let half_seen = history(LISTS, &[(&[], &[0, 1, 2]), (&[&[0], &[], &[]], &[])], &[&[0][..]; 3]);
    assert_eq!(violations(&crash(&half_seen, 2, 10, 20)), [Unserializable]);
    let crossed = history(LISTS, &[BOTH, BOTH], &[&[0, 1], &[1, 0]]);
    assert_eq!(violations(&crash(&crossed, 1, 10, 20)), [Unserializable]);
}

/// Plain commands go straight to the nodes, so they run under the locks of the transactions.
#[test]
fn a_run_without_the_guard_fails() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(
        &cluster,
        &format!("keyspace: {{atomic: [{{prefixes: ['{PREFIX}']}}]}}"),
    );
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    let play = |round, is_guarded: bool| {
        let library = &Library::new(round);
        let client = |client, way| {
            let connect = |key| match way == Way::Plain && !is_guarded {
                true => cluster.client_for(Book { round, ..LISTS }.name(key)),
                false => proxy.client(),
            };
            let mut sockets = Vec::from_iter((0..KEYS).map(connect));
            move || {
                let (mut rng, mut done) = (Rng::with_seed(round * 10 + client as u64), Vec::new());
                for number in 0..if way == Way::Plain { 300 } else { 60 } {
                    let mut batch = [library.plan(Id(client, number), way, &mut rng)];
                    let key = batch[0].keys().next().unwrap();
                    assert!(exchange(&mut sockets[key], &mut batch));
                    done.extend(batch);
                }
                done
            }
        };
        let all = thread::scope(|scope| {
            let ways = [Way::Plain, Way::Plain, Way::Script, Way::Multi].into_iter().enumerate();
            let clients = Vec::from_iter(ways.map(|(number, way)| client(number, way)));
            let threads = Vec::from_iter(clients.into_iter().map(|it| scope.spawn(it)));
            threads.into_iter().flat_map(|it| it.join().unwrap()).collect()
        });
        let transactions = Transactions::read_back(all, &proxy);
        violations(&History { transactions, ..History::default() })
    };
    assert_eq!(play(0, true), []);
    let mut found = Vec::new();
    let is_caught = (1..=50).any(|round| {
        found.extend(play(round, false));
        found.contains(&Unserializable) && found.contains(&Lost)
    });
    assert!(is_caught, "{found:?}");
}
