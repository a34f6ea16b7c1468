//! Keys that the destination already had.

use super::*;

#[test]
fn they_are_never_overwritten_or_deleted_without_replace() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let (mut direct, reader) = (Client::of_server(&source), Proxy::with_config(&cluster, QUICK));
    let (mut copy, import) =
        (reader.client(), ["import", &source.address().to_string()].map(String::from));
    let import = import.each_ref().map(String::as_str);
    direct.ok("MSET ours 1 clash ours same 1 doomed 1 gone 1");
    copy.ok("MSET theirs 1 clash theirs same 1 doomed 1");

    // A follower that is killed and started again still knows its own copies.
    follow(&cluster, "", &import).kill();
    direct.pipeline(["INCR ours", "DEL gone doomed"]);
    copy.ok("SET later 1");
    let follower = follow(&cluster, "", &import);
    let all = "MGET ours clash same doomed theirs later";
    assert_eq!(copy.ok(all).texts(), ["2", "theirs", "1", "1", "1", "1"]);
    assert_eq!(copy.ok("EXISTS gone"), 0);
    let refusal = run(&cluster, "", &["switch", "--force"], 1);
    assert_says(&refusal, "\"clash\" in database 0");
    assert_says(&refusal, "--replace");

    direct.ok("FLUSHALL");
    eventually("its own copies go", || copy.ok("EXISTS ours") == 0);
    assert_eq!(copy.ok("DBSIZE"), 5);
    follower.kill();

    direct.ok("SET clash ours");
    switch(&cluster, follow(&cluster, "", &[import[0], import[1], "--replace"]));
    assert_eq!(copy.ok("KEYS *").texts(), ["clash"]);
    assert_eq!(copy.ok("GET clash"), "ours");
}

#[test]
fn a_copy_that_is_given_up_must_be_discarded_before_any_other_run() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, QUICK);
    proxy.client().ok("MSET job:1 1 job:2 2 other 3");
    follow(&cluster, PINS, &["remap"]).kill();
    proxy.client().ok("DEL job:1");

    // This would move the stale copy of job:1 back.
    assert_says(&run(&cluster, "", &["remap", "--apply"], 1), "--discard");
    assert_says(&run(&cluster, "", &["remap", "--apply", "--discard"], 0), "2 keys");
    let names = crate::migrating::stored_names(&cluster);
    assert_eq!(names, ["job:2", "other"]);
    assert_says(&run(&cluster, "", &["remap", "--apply"], 0), "Nothing to do");
}

#[test]
fn a_key_that_cannot_be_copied_calls_the_switch_off_unless_forced() {
    let (source, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    Client::of_server(&source).pipeline(["SET a 1", "SELECT 9", "SET b 2"]);
    let follower =
        follow(&cluster, "keyspace: {databases: 4}", &["import", &source.address().to_string()]);
    assert_says(&run(&cluster, "", &["switch"], 1), "\"b\" in database 9");
    run(&cluster, "", &["switch", "--force", "--max-pause", "20s"], 0);
    assert_eq!(follower.wait_for_exit().code(), Some(0));
}

#[test]
fn check_takes_a_source_for_outdated_only_while_the_proxies_have_left_it() {
    let (server, cluster) = (Server::start(&[]).unwrap(), Cluster::start());
    let address = server.address().to_string();
    let check = |code| run(&cluster, &format!("source: {address}"), &["check"], code);
    assert_says(&check(0), &format!("the source {address} is up"));
    switch(&cluster, follow(&cluster, "", &["import", &address]));
    assert_says(&check(1), "these settings are outdated");
    switch(&cluster, follow(&cluster, "", &["export", &address]));
    check(0);
    assert_says(&run(&cluster, "", &["check"], 1), "these settings are outdated");
}

#[test]
fn a_remap_with_the_proxies_stopped_overrules_an_earlier_switch() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, QUICK);
    proxy.client().ok("SET job:1 1");
    switch(&cluster, follow(&cluster, PINS, &["remap"]));
    assert_says(&run(&cluster, "", &["check"], 1), "these settings are outdated");
    proxy.kill();
    run(&cluster, "", &["remap", "--apply", "--force"], 0);
    assert_eq!(Proxy::start(&cluster).client().ok("GET job:1"), "1");
    assert_eq!(cluster.client_for("job:1").ok("GET job:1"), "1");
}
