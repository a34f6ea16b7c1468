//! Whatever changes at the origin arrives.

use super::*;

#[test]
fn every_type_database_group_and_function_arrives_and_stays_in_step() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let (direct, reader) =
        (|db| in_database(Client::of_server(&source), db), Proxy::with_config(&cluster, PINS));
    let in_step = |what| {
        eventually(what, || {
            [0, 1, 7].iter().all(|db| {
                contents(&mut direct(*db)) == contents(&mut in_database(reader.client(), *db))
            })
        });
    };
    fill(&mut direct(0));
    fill(&mut direct(1));
    direct(0).ok(Command::new("FUNCTION LOAD").arg(LIBRARY));
    let follower = follow(&cluster, PINS, &["import", &source.address().to_string()]);
    in_step("the first copy is whole");
    assert_eq!(reader.client().ok("PEXPIRETIME number"), direct(0).ok("PEXPIRETIME number"));
    eventually("the function arrives", || reader.client().call("FCALL seven 1 a") == 7);

    direct(1).pipeline([
        "DEL small",
        "PERSIST number",
        "RENAME scores job:scores",
        "MOVE integers 7",
    ]);
    direct(0).pipeline(["EXPIRE small 1000", "SET brief x PX 50", "LPOP job:list"]);
    in_step("changes arrive");
    // Tracking reports none of these.
    direct(0).pipeline([
        "XACK s g 1-1",
        "XGROUP CREATE s late 0",
        "XSETID s 9-9",
        "FUNCTION FLUSH",
    ]);
    in_step("changes of groups arrive");
    eventually("the function goes", || reader.client().call("FCALL seven 1 a").is_error());
    direct(0).ok("SWAPDB 0 7");
    in_step("a swap arrives");
    direct(1).ok("FLUSHDB");
    in_step("a flush arrives");
    direct(0).pipeline(["CLIENT KILL TYPE pubsub", "SET unheard 1", "DEL integers"]);
    in_step("what changed while nobody listened arrives");

    // Only the comparison can find this.
    let mut copy = in_database(reader.client(), 7);
    copy.pipeline(["SET number spoilt", "DEL small"]);
    let before = contents(&mut direct(7));
    switch(&cluster, follower);
    assert_eq!(contents(&mut copy), before);
    assert_eq!(contents(&mut direct(7)), before);
    assert_eq!(direct(15).ok("DBSIZE"), 1, "the record of the switch");
}

#[test]
fn a_large_key_that_keeps_changing_is_not_dumped_in_a_loop() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let proxy = proxy_of(&source, &cluster, "");
    let mut client = proxy.client();
    let noise = || String::from_iter((0..1000).map(|_| fastrand::alphanumeric()));
    client.pipeline((0..20_000).map(|_| format!("RPUSH large {}", noise())));
    let follower = follow(&cluster, "", &["import", &source.address().to_string()]);
    let began = std::time::Instant::now();
    for _ in 0..100 {
        client.ok("RPUSH large more");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let dumps = Client::of_server(&source).ok("INFO commandstats").field("cmdstat_dump").unwrap();
    let dumps: u64 = dumps["calls=".len()..].split(',').next().unwrap().parse().unwrap();
    assert!(dumps <= 2 + began.elapsed().as_secs() / 10, "{dumps} dumps");
    switch(&cluster, follower);
    assert_eq!(client.ok("LLEN large"), 20_100);
}

#[test]
fn a_failover_or_a_reshard_at_the_origin_loses_no_change() {
    let cluster =
        Cluster::with_plan(ClusterPlan { replicas_per_master: 1, ..ClusterPlan::default() });
    let (target, proxy) = (Server::start(&[]).unwrap(), Proxy::with_config(&cluster, QUICK));
    let mut client = proxy.client();
    client.pipeline((0..300).map(|n| format!("SET key:{n} old")));
    let follower = follow(&cluster, "", &["export", &target.address().to_string()]);
    cluster.failover(cluster.replicas_of(cluster.owner_of_key("a"))[0]);
    cluster.move_slot(slot_of("b"), cluster.owner_of_key("c"));
    client.pipeline(
        (0..300)
            .map(|n| if n % 2 == 0 { format!("DEL key:{n}") } else { format!("SET key:{n} new") }),
    );
    client.ok("MSET a 1 b 2");
    let expected = contents(&mut client);
    eventually("the copy is in step again", || {
        contents(&mut Client::of_server(&target)) == expected
    });
    switch(&cluster, follower);
    assert_eq!(contents(&mut client), expected);
    for db in [0, 15] {
        let mut client = in_database(proxy.client(), db);
        assert_eq!(client.ok("DBSIZE"), if db == 0 { 152 } else { 0 });
        assert_eq!(client.call("RANDOMKEY").is_nil(), db == 15);
    }
    assert!(!client.ok("INFO keyspace").text().contains("db15"));
}

#[test]
fn an_export_without_follow_copies_once() {
    let (target, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let (proxy, address) = (Proxy::with_config(&cluster, PINS), target.address().to_string());
    let (mut client, mut direct) =
        (in_database(proxy.client(), 1), in_database(Client::of_server(&target), 1));
    fill(&mut client);
    direct.ok("SET number theirs");
    assert_says(&run(&cluster, PINS, &["export", &address], 0), "Would copy: 14 keys");
    assert_eq!(direct.ok("DBSIZE"), 1);
    assert_says(
        &run(&cluster, PINS, &["export", &address, "--apply"], 1),
        "\"number\" in database 1",
    );
    assert_eq!(direct.ok("GET number"), "theirs");
    direct.ok("SET extra 1");
    run(&cluster, PINS, &["export", &address, "--apply", "--replace"], 0);
    assert_eq!(contents(&mut direct), contents(&mut client));
    assert_eq!(direct.ok("INFO keyspace").text().matches("keys=").count(), 1);
}
