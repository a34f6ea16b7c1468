//! WAIT and WAITAOF speak of the client's own writes.

use super::*;

#[test]
fn replies_without_replicas_match() {
    compare_script(
        "WAIT 0 0
         SET a 1
         WAIT 0 0
         WAIT -1 0
         WAIT 1 10
         WAIT one 10
         WAIT 1 -1
         WAIT 1 1.5
         WAITAOF 0 0 0
         WAITAOF 1 0 0
         WAITAOF 2 0 0
         WAITAOF 0 -1 0
         WAITAOF 0 1 10
         MULTI
         WAIT 1 0
         EXEC",
    );
}

#[test]
fn only_the_shards_that_a_client_wrote_to_count() {
    let cluster = replicated_cluster(&[]);
    let proxy = Proxy::start(&cluster);
    let [mut careful, mut elsewhere, mut earlier] = [(); 3].map(|()| proxy.client());
    assert_eq!(careful.call("WAIT 1 0"), 1);
    assert_eq!(earlier.pipeline(["MSET a 0 c 0", "WAIT 1 0"])[1], 1);

    cluster.server(5).freeze().unwrap();
    for writes in [
        &["SET a 1"][..],
        &["MSET a 1 b 1"],
        &["MULTI", "SET a 1", "EXEC"],
        &["WATCH a", "MULTI", "SET a 1", "EXEC"],
    ] {
        let mut client = proxy.client();
        client.pipeline(writes.iter().copied());
        assert_eq!(client.call("WAIT 1 100"), 0, "{writes:?}");
    }
    assert_eq!(earlier.pipeline(["SET b 1", "WAIT 1 0"])[1], 1);

    careful.send_all(["SET a 2", "SET b 2", "WAIT 1 0"]);
    wait_until_blocked(&cluster, 2, 1);
    assert_eq!(elsewhere.pipeline(["GET a", "SET b 3", "WAIT 1 0"])[2], 1);
    cluster.server(5).thaw().unwrap();
    assert_eq!(careful.replies(3)[2], 1);
    let mut replica = cluster.client(5);
    assert_eq!(replica.pipeline(["READONLY", "GET a"])[1], "2");
    assert!(cluster.client(2).call("KEYS *wait*").items().is_empty());
}

#[test]
fn writes_from_before_a_failover_are_unacknowledged() {
    let cluster = replicated_cluster(&[]);
    let proxy = Proxy::start(&cluster);
    let (mut unsure, mut sure) = (proxy.client(), proxy.client());
    unsure.ok("SET a 1");
    assert_eq!(sure.pipeline(["SET a 2", "WAIT 1 0"])[1], 1);
    cluster.failover(5);
    assert_eq!(unsure.pipeline(["WAIT 1 0", "WAIT 1 0"]), [0, 0]);
    assert_eq!(unsure.pipeline(["SET a 3", "WAIT 1 0"])[1], 1);
    assert_eq!(sure.pipeline(["SET a 4", "WAIT 1 0"])[1], 1);
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn waitaof_waits_for_the_files_on_newer_servers() {
    let cluster = replicated_cluster(&["--appendonly", "yes", "--appendfsync", "always"]);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert_eq!(client.pipeline(["MSET a 1 b 1", "WAITAOF 1 1 0"])[1].items(), [1, 1]);
    cluster.server(5).freeze().unwrap();
    assert_eq!(client.pipeline(["SET a 2", "WAITAOF 1 0 0"])[1].items(), [1, 0]);
    assert_eq!(client.call("WAITAOF 0 1 100").items()[1], 0);
}
