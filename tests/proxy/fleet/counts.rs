//! PUBSUB counts the subscribers of all proxies, as one server would.

use super::*;

const TOPICS: [(&str, &str); 8] = [
    ("", "news"),
    ("", "sport"),
    ("", "__keyspace@1__:a"),
    ("", "__keyevent@0__:set"),
    ("P", "n*"),
    ("P", "__key*@0__:*"),
    ("P", "*"),
    ("S", "news"),
];
const QUESTIONS: [&str; 6] = [
    "PUBSUB NUMSUB news sport __keyspace@1__:a __keyevent@0__:set other",
    "PUBSUB SHARDNUMSUB news other",
    "PUBSUB NUMPAT",
    "PUBSUB CHANNELS",
    "PUBSUB CHANNELS *e*",
    "PUBSUB SHARDCHANNELS",
];

pub fn count(proxy: &Proxy, channel: &str) -> i64 {
    proxy.client().ok(["PUBSUB", "NUMSUB", channel]).items()[1].integer()
}

/// Valkey 9.1 can answer with an address in place of a count.
fn is_impossible(reply: &Value) -> bool {
    let is_huge = |it: &Value| matches!(it, Value::Integer(count) if *count > u32::MAX.into());
    matches!(reply, Value::Array(items) if items.iter().any(is_huge))
}

pub fn subscribe(proxy: &Proxy, channel: &str, clients: usize) -> Vec<Client> {
    let mut clients = Vec::from_iter((0..clients).map(|_| proxy.client()));
    clients.iter_mut().for_each(|client| drop(client.ok(["SUBSCRIBE", channel])));
    clients
}

#[test]
fn every_proxy_counts_all_subscribers_once_they_are_confirmed() {
    let both = Differential::start();
    let others = [1, 2].map(|workers| Proxy::launcher(&both.cluster).workers(workers).start());
    let proxies = [&both.proxy, &others[0], &others[1]];
    let pair = |proxy: &Proxy| [proxy.client(), Client::of_server(&both.oracle)];
    let mut subscribers = Vec::from_iter((0..12).map(|number| pair(proxies[number % 3])));
    let (mut askers, mut random) = (proxies.map(pair), fastrand::Rng::with_seed(1));
    for step in 0..150 {
        let (family, name) = TOPICS[random.usize(..TOPICS.len())];
        let verb = if random.usize(..150) < step { "UNSUBSCRIBE" } else { "SUBSCRIBE" };
        let command = [format!("{family}{verb}"), name.into()];
        subscribers[random.usize(..12)].iter_mut().for_each(|it| drop(it.ok(command.clone())));
        let question = QUESTIONS[step % QUESTIONS.len()];
        for asker in &mut askers {
            let [ours, theirs] = asker.each_mut().map(|it| it.ok(question));
            if question.contains("CHANNELS") {
                let sorted = |names: Value| std::collections::BTreeSet::from_iter(names.texts());
                assert_eq!(sorted(ours), sorted(theirs), "step {step}: {question}");
            } else if !is_impossible(&theirs) {
                assert_eq!(ours, theirs, "step {step}: {question}");
            }
        }
    }
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn a_count_is_right_whatever_the_number_on_one_node_on_newer_servers() {
    let cluster = Cluster::start();
    let (proxy, mut direct) = (Proxy::start(&cluster), Vec::new());
    for expected in 1..=64 {
        direct.push(cluster.client(0));
        direct.last_mut().unwrap().ok("SUBSCRIBE news");
        assert_eq!(count(&proxy, "news"), expected);
    }
}

#[test]
fn counts_outlast_a_flush_a_full_cluster_and_lost_connections() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let [first, second] = [(); 2].map(|()| Proxy::start(&cluster));
    let long = "n".repeat(5000);
    let subscribers = [subscribe(&first, "news", 5), subscribe(&first, &long, 3)];
    cluster.on_every_node("FLUSHALL");
    cluster.on_every_node("CONFIG SET maxmemory 1");
    assert_eq!((count(&second, "news"), count(&second, &long)), (5, 3));
    // Redis 8 takes no subscription while it is full.
    cluster.on_every_node("CONFIG SET maxmemory 0");
    let more = subscribe(&first, "news", 2);
    assert_eq!((count(&second, "news"), count(&second, &long)), (7, 3));

    let has_markers =
        |node: &usize| !cluster.client(*node).ok("PUBSUB CHANNELS *=news").items().is_empty();
    cluster.client((0..3).find(has_markers).unwrap()).ok("CLIENT KILL TYPE pubsub");
    // Those whose subscription was on that connection may be disconnected with it.
    drop((subscribers, more));
    let _again = subscribe(&first, "news", 7);
    eventually("the markers are back", || count(&second, "news") == 7);
}

#[test]
fn the_clients_of_a_dead_or_frozen_proxy_stop_counting() {
    let cluster = Cluster::start();
    let [asker, killed, frozen] = [(); 3].map(|()| Proxy::start(&cluster));
    let _subscribers = [subscribe(&asker, "news", 2), subscribe(&killed, "news", 3)];
    let mut stalled = subscribe(&frozen, "news", 4);
    assert_eq!(count(&asker, "news"), 9);
    killed.kill();
    eventually("the dead proxy's clients have gone", || count(&asker, "news") == 6);
    wait_for_size(&frozen, 2);
    frozen.signal(libc::SIGSTOP);
    eventually("the frozen proxy's clients have gone", || count(&asker, "news") == 2);

    frozen.signal(libc::SIGCONT);
    assert_eq!(stalled[0].replies_until_closed(), [""; 0], "they may have missed messages");
    wait_for_size(&asker, 2);
}
