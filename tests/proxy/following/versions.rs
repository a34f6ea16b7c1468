//! An old server cannot read the dumps of a new one, and the way back must work all the same.

use super::*;

pub fn redis_6() -> Server {
    Server::start_program(std::env::var_os("SLOTMUX_TEST_REDIS_6").unwrap(), &[]).unwrap()
}

fn there_and_back(old: Server) {
    let (cluster, address) = (Cluster::start(), old.address().to_string());
    let proxy = proxy_of(&old, &cluster, PINS);
    let (mut first, mut second) = (proxy.client(), in_database(proxy.client(), 1));
    fill(&mut first);
    let digest = first.ok("SCRIPT LOAD return(7)").text();
    let before = contents(&mut first);
    switch(&cluster, follow(&cluster, PINS, &["import", &address]));
    assert_eq!(contents(&mut first), before);

    fill(&mut second);
    first.pipeline(["DEL small", "XACK s g 1-1", "XADD s 7-7 e 5"]);
    Client::of_server(&old).ok("SCRIPT FLUSH");
    let follower = follow(&cluster, "", &["export", &address, "--replace"]);
    second.ok("HSET job:small b 2");
    let before = [&mut first, &mut second].map(contents);
    switch(&cluster, follower);
    assert_eq!([0, 1].map(|db| contents(&mut in_database(Client::of_server(&old), db))), before);
    assert_eq!([&mut first, &mut second].map(contents), before);
    assert_eq!(Client::of_server(&old).ok(format!("EVALSHA {digest} 0")), 7);
}

#[test]
#[ignore = "needs Redis 6"]
fn keys_go_from_redis_6_into_a_cluster_and_back() {
    there_and_back(redis_6());
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9, and an older redis-server on PATH"]
fn keys_go_from_redis_7_into_a_cluster_and_back_on_newer_servers() {
    there_and_back(Server::start_program("redis-server", &[]).unwrap());
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9, and an older redis-server on PATH"]
fn the_expiry_of_a_field_arrives_or_is_reported_on_newer_servers() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let proxy = proxy_of(&source, &cluster, "");
    let mut client = proxy.client();
    client.pipeline(["HSET h a 1 b 2", "HPEXPIREAT h 4000000000000 FIELDS 1 a"]);
    let follower = follow(&cluster, "", &["import", &source.address().to_string()]);
    client.ok("HPEXPIREAT h 4100000000000 FIELDS 1 b");
    switch(&cluster, follower);
    let times = client.ok("HPEXPIRETIME h FIELDS 2 a b");
    assert_eq!(
        Vec::from_iter(times.items().iter().map(Value::integer)),
        [4_000_000_000_000, 4_100_000_000_000]
    );

    let old = Server::start_program("redis-server", &[]).unwrap();
    assert_says(
        &run(&cluster, "", &["export", &old.address().to_string(), "--apply"], 1),
        "\"h\" in database 0",
    );
}
