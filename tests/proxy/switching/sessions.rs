//! What a connection has begun before a switch, it finishes after it.

use std::collections::BTreeSet;

use super::*;

/// Runs `test` around each of three switches, with two proxies.
fn around_switches(test: impl Fn(&[Proxy; 2], &dyn Fn())) {
    let source = Server::start(&["--notify-keyspace-events", "KEA"]).unwrap();
    let stage = Stage { source, cluster: Cluster::start() };
    stage.cluster.on_every_node("CONFIG SET notify-keyspace-events KEA");
    let proxies = [(); 2].map(|()| stage.proxy(PINS));
    stage.go_round(|switch| test(&proxies, switch));
}

fn in_database_1(proxy: &Proxy, protocol: Protocol) -> Client {
    let mut client = proxy.client().speaking(protocol);
    client.ok("SELECT 1");
    client
}

#[test]
fn transactions_cursors_and_scripts() {
    let round = std::cell::Cell::new(0);
    around_switches(|[first, second], switch| {
        let [mut queuing, mut watching, mut scanning] =
            [Protocol::Resp3, Protocol::Resp2, Protocol::Resp3].map(|it| in_database_1(first, it));
        let names = BTreeSet::from_iter((0..300).map(|number| format!("job:{number}:key")));
        scanning.pipeline(names.iter().map(|name| ["SET", name, "x"]));
        scanning.ok("DEL job:a:count");
        queuing.pipeline(["MULTI", "INCR job:a:count", "SELECT 2", "SET job:a:other 2"]);
        watching.ok("WATCH job:a:watched");
        let mut found = BTreeSet::new();
        let mut scan = |client: &mut Client, cursor: &str| {
            let page = client.ok(["SCAN", cursor, "MATCH", "job:*:key", "COUNT", "20"]);
            found.extend(page.items()[1].texts());
            page.items()[0].text()
        };
        let cursor = scan(&mut scanning, "0");
        let mut cursor = scan(&mut scanning, &cursor);
        let body =
            format!("return redis.call('GET', KEYS[1]) -- {}", round.replace(round.get() + 1));
        let digest = second.client().ok(["SCRIPT", "LOAD", &body]).text();

        switch();

        queuing.pipeline(["SELECT 1", "INCR job:a:count"]);
        let results = queuing.ok("EXEC");
        assert_eq!([&results.items()[0], &results.items()[4]], [&1, &2], "{results:?}");
        assert_eq!(second.client().pipeline(["SELECT 2", "GETDEL job:a:other"])[1], "2");
        let guarded = ["MULTI", "SET job:a:watched 1", "EXEC"];
        assert!(watching.pipeline(guarded)[2].is_nil());
        watching.ok("WATCH job:a:watched");
        assert_eq!(watching.pipeline(guarded)[2].texts(), ["OK"]);
        let mut elsewhere = in_database_1(second, Protocol::Resp2);
        while cursor != "0" {
            cursor = scan(&mut elsewhere, &cursor);
        }
        assert_eq!(found, names);
        assert_eq!(scanning.ok(["EVALSHA", &digest, "1", "job:a:count"]), "2");
    });
}

#[test]
fn waits() {
    around_switches(|[first, second], switch| {
        let mut writer = in_database_1(second, Protocol::Resp2);
        writer.pipeline(["DEL job:s:log job:g:log job:l:to", "XADD job:s:log 1-1 old 1"]);
        writer.ok("XGROUP CREATE job:g:log group $ MKSTREAM");
        let waits = [
            "XREAD BLOCK 0 STREAMS job:s:log $",
            "XREADGROUP GROUP group me BLOCK 50000 STREAMS job:g:log >",
            "BLPOP job:l:one other 50",
            "BLMOVE job:l:from job:l:to LEFT LEFT 0",
            "BZPOPMIN job:z:set 0",
            "BLPOP job:l:never 4",
            "WAIT 1 4000",
        ];
        let mut waiters = waits.map(|wait| {
            let mut client = in_database_1(first, Protocol::Resp2);
            client.ok("SET job:w:key 1");
            client.send_all([wait, "ECHO next"]);
            client
        });
        eventually("they wait", || first.metric("slotmux_blocked_clients", &[]) >= 5.0);

        switch();

        writer.pipeline([
            "XADD job:s:log 2-1 new 1",
            "XADD job:g:log 3-1 new 1",
            "RPUSH other x",
            "RPUSH job:l:from y",
            "ZADD job:z:set 1 z",
        ]);
        let replies = waiters.each_mut().map(|waiter| format!("{:?}", waiter.reply()));
        let expected = [
            r#"[["job:s:log", [["2-1", ["new", "1"]]]]]"#,
            r#"[["job:g:log", [["3-1", ["new", "1"]]]]]"#,
            r#"["other", "x"]"#,
            r#""y""#,
            r#"["job:z:set", "z", "1"]"#,
            "*-1",
            ":0",
        ];
        assert_eq!(replies, expected);
        waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.reply(), "next"));
        assert_eq!(writer.ok("LRANGE job:l:to 0 -1").texts(), ["y"]);
    });
}

#[test]
fn subscriptions_and_tracking() {
    around_switches(|[first, second], switch| {
        let mut writer = in_database_1(second, Protocol::Resp2);
        writer.ok("SET job:t:cached 1");
        let subscriptions = [
            "PSUBSCRIBE news.*",
            "SSUBSCRIBE shard",
            "SUBSCRIBE __keyspace@1__:job:k:key",
            "PSUBSCRIBE __keyevent@1__:inc*",
        ];
        let mut subscribers = subscriptions.map(|subscription| {
            let mut client = first.client().speaking(Protocol::Resp3);
            client.send(subscription);
            client.push();
            client
        });
        let mut caches =
            ["CLIENT TRACKING ON", "CLIENT TRACKING ON BCAST PREFIX job:t:"].map(|it| {
                let mut client = in_database_1(first, Protocol::Resp3);
                client.pipeline([it, "GET job:t:cached"]);
                client
            });
        let mut publish = |text: &str| {
            writer.ok(["PUBLISH", "news.a", text]);
            writer.ok(["SPUBLISH", "shard", text]);
            writer.ok("INCR job:k:key");
            for (subscriber, last) in
                subscribers.iter_mut().zip([text, text, "incrby", "job:k:key"])
            {
                assert_eq!(subscriber.push().texts().last().unwrap(), last);
            }
        };
        publish("before");

        switch();

        publish("after");
        for cache in &mut caches {
            while !cache.push().items()[1].is_nil() {}
            cache.ok("GET job:t:cached");
        }
        writer.ok("SET job:t:cached 2");
        for cache in &mut caches {
            let keys = std::iter::repeat_with(|| cache.push()).find(|it| !it.items()[1].is_nil());
            assert_eq!(keys.unwrap().items()[1].texts(), ["job:t:cached"]);
        }
    });
}
