//! Subscriptions while slots move and nodes come and go.

use super::*;

/// One subscriber of each kind, all of which prefer the node that owns `a`.
struct Audience {
    channel: Client,
    pattern: Client,
    shard: Client,
    events: Client,
    round: usize,
}

impl Audience {
    fn gather(proxy: &Proxy) -> Self {
        proxy.client().ok("CONFIG SET notify-keyspace-events KA");
        Self {
            channel: subscriber(proxy, "SUBSCRIBE a"),
            pattern: subscriber(proxy, "PSUBSCRIBE {a}*"),
            shard: subscriber(proxy, "SSUBSCRIBE a"),
            events: subscriber(proxy, "PSUBSCRIBE __keyspace@0__:{a}*"),
            round: 0,
        }
    }

    /// Asserts that each hears the next thing, and so has heard nothing twice before.
    fn assert_listening(&mut self, proxy: &Proxy) {
        self.round += 1;
        let (mut client, round) = (proxy.client(), self.round);
        client.ok(format!("SET {{a}}{round} x"));
        let event = format!("pmessage __keyspace@0__:{{a}}* __keyspace@0__:{{a}}{round} set");
        assert_eq!(next_line(&mut self.events), event);
        client.ok(format!("PUBLISH a {round}"));
        assert_eq!(next_line(&mut self.channel), format!("message a {round}"));
        client.ok(format!("PUBLISH {{a}}b {round}"));
        assert_eq!(next_line(&mut self.pattern), format!("pmessage {{a}}* {{a}}b {round}"));
        client.ok(format!("SPUBLISH a {round}"));
        assert_eq!(next_line(&mut self.shard), format!("smessage a {round}"));
    }

    #[track_caller]
    fn assert_drained(mut self) {
        assert_drained(&mut self.channel, "UNSUBSCRIBE");
        assert_drained(&mut self.pattern, "PUNSUBSCRIBE");
        assert_drained(&mut self.shard, "SUNSUBSCRIBE");
        assert_drained(&mut self.events, "PUNSUBSCRIBE");
    }
}

/// Waits until a node has a subscriber to `a`; `subcommand` says of which kind.
#[track_caller]
fn wait_for_upstream(cluster: &Cluster, nodes: &[usize], subcommand: &str) {
    eventually("the subscription is on the node", || {
        let count = |node: &usize| cluster.client(*node).ok(["PUBSUB", subcommand, "a"]);
        nodes.iter().any(|node| count(node).items()[1] == 1)
    });
}

#[test]
fn a_stream_of_messages_stays_whole_while_its_slot_moves() {
    let cluster = Cluster::start();
    let (here, there) = (Proxy::start(&cluster), Proxy::start(&cluster));
    let (mut channel, mut pattern) =
        (subscriber(&here, "SUBSCRIBE a"), subscriber(&here, "PSUBSCRIBE [a]"));
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let moves =
                scope.spawn(|| [0, 1, 2, 0].map(|node| cluster.move_slot(slot_of("a"), node)));
            let outcome = moves.join();
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
        let mut publisher = there.client();
        for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
            // The redirects of this read are what makes the publisher change nodes.
            publisher.pipeline(["GET a".into(), format!("PUBLISH a {number}")]);
            assert_eq!(next_line(&mut channel), format!("message a {number}"));
            assert_eq!(next_line(&mut pattern), format!("pmessage [a] a {number}"));
        }
    });
    assert_drained(&mut channel, "UNSUBSCRIBE");
    assert_drained(&mut pattern, "PUNSUBSCRIBE");
}

#[test]
fn subscriptions_follow_a_new_shard_and_outlive_the_old_one() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut audience = Audience::gather(&proxy);
    audience.assert_listening(&proxy);

    let newcomer = cluster.add_shard();
    cluster.client(newcomer).ok("CONFIG SET notify-keyspace-events KA");
    eventually("the new node is listened to", || subscribers_on(&cluster, newcomer) == 1);
    cluster.move_slot(slot_of("a"), newcomer);
    wait_for_upstream(&cluster, &[newcomer], "SHARDNUMSUB");
    audience.assert_listening(&proxy);

    eventually("the quiet topics have moved too", || {
        let mut former_owner = cluster.client(2);
        former_owner.ok("PUBSUB NUMSUB a").items()[1] == 0 && former_owner.ok("PUBSUB NUMPAT") == 1
    });
    cluster.remove_shard(2, 0);
    audience.assert_listening(&proxy);
    audience.assert_drained();
}

#[test]
fn subscriptions_outlive_a_planned_failover_and_a_crash() {
    let cluster = replicated_cluster();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut audience = Audience::gather(&proxy);
    audience.assert_listening(&proxy);

    cluster.failover(5);
    // Redis 7.0 ends shard subscriptions on the former master; later versions keep them.
    let keeps = cluster.redis_version() > (7, 0);
    wait_for_upstream(&cluster, if keeps { &[2, 5] } else { &[5] }, "SHARDNUMSUB");
    audience.assert_listening(&proxy);

    eventually("the former master is in sync", || {
        cluster.client(2).ok("INFO replication").field("master_link_status").as_deref()
            == Some("up")
    });
    cluster.server(5).kill();
    assert_eq!(cluster.owner_of_key("a"), 2);
    audience.assert_listening(&proxy);
    audience.assert_drained();
}

#[test]
fn a_frozen_master_leaves_nobody_deaf_and_repeats_nothing_when_it_thaws() {
    let cluster = replicated_cluster();
    let proxy = Proxy::start(&cluster);
    let mut audience = Audience::gather(&proxy);
    audience.assert_listening(&proxy);

    cluster.server(2).freeze().unwrap();
    wait_for_upstream(&cluster, &[5], "NUMSUB");
    // The proxy asks the other nodes once whether they took a message before that.
    let surveys = cluster.calls_on(0, "cluster|info");
    eventually("it has asked", || cluster.calls_on(0, "cluster|info") > surveys + 2);
    cluster.client(0).ok("PUBLISH a meanwhile");
    assert_eq!(next_line(&mut audience.channel), "message a meanwhile");
    assert_eq!(cluster.owner_of_key("a"), 5);
    eventually("writes succeed", || !proxy.client().call("DEL {a}none").is_error());
    audience.assert_listening(&proxy);

    cluster.server(2).thaw().unwrap();
    eventually("the thawed node is listened to", || subscribers_on(&cluster, 2) == 1);
    audience.assert_listening(&proxy);
    audience.assert_drained();
}

#[test]
fn a_node_that_only_stalls_loses_and_repeats_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut listener = subscriber(&proxy, "SUBSCRIBE a");
    cluster.server(2).freeze().unwrap();
    cluster.client(0).ok("PUBLISH a early");
    wait_for_upstream(&cluster, &[0, 1], "NUMSUB");
    cluster.client(0).ok("PUBLISH a late");
    cluster.server(2).thaw().unwrap();
    cluster.client(0).ok("PUBLISH a after");
    for payload in ["early", "late", "after"] {
        assert_eq!(next_line(&mut listener), format!("message a {payload}"));
    }
    assert_drained(&mut listener, "UNSUBSCRIBE");
}

#[test]
fn subscribers_are_disconnected_when_a_node_cuts_their_connection_and_can_return() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let Audience { channel, pattern, shard, events, .. } = Audience::gather(&proxy);
    let mut bystander = subscriber(&proxy, "SUBSCRIBE b");
    cluster.client(2).ok("CLIENT KILL TYPE pubsub");
    for mut listener in [channel, pattern, shard, events] {
        assert!(listener.replies_until_closed().is_empty());
    }
    assert_eq!(told_of_gaps(&proxy), 4.0);
    assert!(proxy.log().contains("may have missed"));
    assert_drained(&mut bystander, "UNSUBSCRIBE");

    let mut audience = Audience::gather(&proxy);
    audience.assert_listening(&proxy);
    audience.assert_drained();
}

#[test]
fn with_a_shard_down_a_channel_works_and_a_shard_channel_fails_cleanly() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1s, timeout: 3s}");
    cluster.server(2).kill();
    let mut listener = subscriber(&proxy, "SUBSCRIBE a");
    cluster.client(0).ok("PUBLISH a x");
    assert_eq!(next_line(&mut listener), "message a x");

    let mut client = proxy.client();
    assert!(client.call("SSUBSCRIBE b a").error().contains("cluster.hold"));
    assert_eq!(client.call("ECHO unconfined"), "unconfined");
}
