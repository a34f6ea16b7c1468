//! Into a cluster, through a change of pins, and out again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::migrating::{assert_has_samples, samples, stored_names};

/// Counts, and publishes each number. Returns the last.
fn count_until(stop: &AtomicBool, mut client: Client, name: &str, db: u32) -> i64 {
    client.ok(format!("SELECT {db}"));
    let mut count = 0;
    while !stop.load(Relaxed) {
        count += 1;
        assert_eq!(client.ok(format!("INCR job:{name}:count")).integer(), count);
        client.ok(format!("PUBLISH {name} {count}"));
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    count
}

pub struct Stopper<'a>(pub &'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn clients_of_two_proxies_notice_none_of_three_switches() {
    let stage = Stage::new();
    let [first, second] = [(); 2].map(|()| stage.proxy(PINS));
    let (mut client, mut subscriber, mut waiter) =
        (first.client(), second.client(), second.client());
    client.pipeline(samples());
    subscriber.ok("SUBSCRIBE one");
    waiter.send("BLPOP a b 0");
    let stop = AtomicBool::new(false);
    let counts = std::thread::scope(|scope| {
        let writers = [(&first, "one", 0), (&second, "two", 2)];
        let stop = &stop;
        let writers = writers.map(|(proxy, name, db)| {
            scope.spawn(move || count_until(stop, proxy.client(), name, db))
        });
        let stopper = Stopper(stop);

        assert_says(
            &stage.switch_with(stage.follow(PINS, &["import", &stage.address()])),
            "remove `source`",
        );
        assert_has_samples(&mut client);
        assert!(stored_names(&stage.cluster).contains(&"__slotmux:{jobs}:0:job:list".into()));

        stage.switch_with(stage.follow(OTHER_PINS, &["remap"]));
        assert_has_samples(&mut client);
        let names = stored_names(&stage.cluster);
        assert!(
            names.iter().all(|it| !it.contains("{jobs}") && !it.contains(":copied:")),
            "{names:?}"
        );

        client.ok("DEL job:zset");
        stage.switch_with(stage.follow("", &["export", &stage.address(), "--replace"]));
        drop(stopper);
        writers.map(|writer| writer.join().unwrap())
    });

    let mut source = Client::of_server(&stage.source);
    assert_eq!(source.ok("EXISTS job:zset"), 0);
    client.ok("ZADD job:zset 1.5 a 2 b");
    assert_has_samples(&mut source);
    assert_eq!(source.ok("GET job:one:count"), counts[0].to_string().as_str());
    for count in 1..=counts[0] {
        assert_eq!(subscriber.reply().texts(), ["message", "one", &count.to_string()]);
    }
    client.ok("RPUSH b x");
    assert_eq!(waiter.reply().texts(), ["b", "x"]);
    for proxy in [&first, &second] {
        // One may see the other's announcement of the old layout for a moment.
        // On a busy machine, a first connection can wait too long for the record to be read.
        let passing = ["other keyspace settings", "may have switched"];
        let is_warning = |it: &&str| it.contains("WARN") && !passing.iter().any(|p| it.contains(p));
        assert_eq!(proxy.log().lines().find(is_warning), None);
    }
}
