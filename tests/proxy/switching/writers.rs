//! Clients that write all the time, and know which of their writes were acknowledged.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::support::*;

/// Each writer spreads its numbers over as many lists.
const LISTS: usize = 8;

pub struct Writers(Vec<(Arc<Writer>, JoinHandle<()>)>);

#[derive(Default)]
struct Writer {
    name: usize,
    db: usize,
    is_stopped: AtomicBool,
    /// The numbers below it have had their reply.
    next: AtomicUsize,
    errors: Mutex<Vec<(usize, String)>>,
    forgiven: Mutex<Vec<usize>>,
}

impl Writer {
    fn key(&self, number: usize) -> String {
        format!("job:{}:writer-{}", number % LISTS, self.name)
    }

    fn run(&self, mut client: Client) {
        while !self.is_stopped.load(SeqCst) {
            let number = self.next.load(SeqCst);
            let reply = client.try_call(format!("RPUSH {} {number}", self.key(number)));
            if !matches!(reply, Ok(Value::Integer(_))) {
                self.errors.lock().unwrap().push((number, format!("{reply:?}")));
            }
            self.next.fetch_add(1, SeqCst);
            self.is_stopped.fetch_or(reply.is_err(), SeqCst);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[track_caller]
    fn check(&self, client: &mut Client) {
        client.ok(format!("SELECT {}", self.db));
        let mut doubtful = self.forgiven.lock().unwrap().clone();
        doubtful.extend(self.errors.lock().unwrap().iter().map(|it| it.0));
        for list in 0..LISTS {
            let found = client.ok(format!("LRANGE {} 0 -1", self.key(list))).texts();
            let found = Vec::from_iter(found.iter().map(|it| it.parse::<usize>().unwrap()));
            let sent = (list..self.next.load(SeqCst)).step_by(LISTS);
            let expected = sent.filter(|it| found.contains(it) || !doubtful.contains(it));
            assert_eq!(found, Vec::from_iter(expected), "{}", self.key(list));
        }
    }
}

impl Writers {
    /// Two for each proxy, in databases 0, 1 and 2.
    pub fn start<'a>(proxies: impl IntoIterator<Item = &'a Proxy>) -> Self {
        static NAMES: AtomicUsize = AtomicUsize::new(0);
        let proxies = proxies.into_iter().flat_map(|it| [it, it]).enumerate();
        let writers = proxies.map(|(index, proxy)| {
            let (name, db, mut client) = (NAMES.fetch_add(1, SeqCst), index % 3, proxy.client());
            client.ok(format!("SELECT {db}"));
            let writer = Arc::new(Writer { name, db, ..Writer::default() });
            (writer.clone(), std::thread::spawn(move || writer.run(client)))
        });
        let writers = Self(writers.collect());
        writers.wait_for_progress();
        writers
    }

    /// Until each has written to all of its lists again.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let goals = Vec::from_iter(self.0.iter().map(|it| it.0.next.load(SeqCst) + LISTS + 1));
        for ((writer, _), goal) in self.0.iter().zip(goals) {
            eventually("the writers go on", || {
                writer.next.load(SeqCst) >= goal || writer.is_stopped.load(SeqCst)
            });
        }
    }

    /// A master that is stopped takes its latest writes with it, also without a proxy.
    pub fn forgive_around(&self, stop_master: impl FnOnce()) {
        let firsts = Vec::from_iter(self.0.iter().map(|it| it.0.next.load(SeqCst).max(1) - 1));
        stop_master();
        for ((writer, _), first) in self.0.iter().zip(firsts) {
            writer.forgiven.lock().unwrap().extend(first..=writer.next.load(SeqCst));
        }
    }

    /// Stops them, and checks that each proxy shows every acknowledged write once and in order.
    /// Returns the errors that they got.
    #[track_caller]
    pub fn finish<'a>(mut self, proxies: impl IntoIterator<Item = &'a Proxy>) -> Vec<String> {
        self.wait_for_progress();
        self.0.iter().for_each(|it| it.0.is_stopped.store(true, SeqCst));
        let writers = self.0.drain(..).map(|(writer, thread)| thread.join().map(|()| writer));
        let writers = Vec::from_iter(writers.map(Result::unwrap));
        for mut client in proxies.into_iter().map(Proxy::client) {
            writers.iter().for_each(|writer| writer.check(&mut client));
        }
        writers.iter().flat_map(|it| it.errors.lock().unwrap().clone()).map(|it| it.1).collect()
    }

    #[track_caller]
    pub fn finish_without_errors<'a>(self, proxies: impl IntoIterator<Item = &'a Proxy>) {
        assert_eq!(self.finish(proxies), [""; 0]);
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.0.iter().for_each(|it| it.0.is_stopped.store(true, SeqCst));
    }
}
