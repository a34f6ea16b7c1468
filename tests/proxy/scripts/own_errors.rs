//! A script that words its own error like one that says that it did not run.

use crate::support::*;

const BODY: &str = "redis.call('incr', KEYS[1]) return redis.error_reply(ARGV[1])";

fn texts(cluster: &Cluster) -> Vec<String> {
    let (slot, other) = (slot_of("a"), cluster.address(0));
    let fixed = [
        "READONLY You can't write against a closed order",
        "READONLY You can't write against a read only replica.",
        "CLUSTERDOWN The cluster is down",
        "CLUSTERDOWN Hash slot not served",
        "LOADING Redis is loading the dataset in memory",
        "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.",
        "TRYAGAIN Multiple keys request during rehashing of slot",
        "UNBLOCKED force unblock from blocking operation",
        "EXECABORT Transaction discarded because of: CLUSTERDOWN The cluster is down",
        "NOSCRIPT No matching script. Please use EVAL.",
        "NOSCRIPT No matching script.",
        "ERR Function not found",
        "NOPERM this user has no permissions to run the 'eval' command",
    ];
    let redirects = ["MOVED", "ASK"].map(|kind| format!("{kind} {slot} {other}"));
    fixed.map(String::from).into_iter().chain(redirects).collect()
}

#[test]
fn it_runs_once_whatever_the_text() {
    let both = Differential::with_config("cluster: {hold: 1s}");
    let mut pair = both.connect(Protocol::Resp2);
    let library =
        format!("#!lua name=own\nredis.register_function('own', function(KEYS, ARGV) {BODY} end)");
    pair.check(["FUNCTION", "LOAD", &library]);
    let digest = pair.check(["SCRIPT", "LOAD", BODY]).text();
    let forms = [["EVAL", BODY], ["EVALSHA", &digest], ["FCALL", "own"]];
    for (db, forms) in [(0, &forms[..]), (1, &forms[..2])] {
        pair.check(format!("SELECT {db}"));
        for text in texts(&both.cluster) {
            for [name, script] in forms {
                let script = || Command::from([*name, *script, "1", "a", &text]);
                pair.check_pipeline([
                    script(),
                    script(),
                    "INCR a".into(),
                    script(),
                    "GET a".into(),
                ]);
            }
        }
    }
    assert_eq!(both.proxy.metric("slotmux_redirects_total", &[]), 0.0);
}

#[test]
fn it_runs_once_if_its_own_deletion_makes_the_text_true() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1s}");
    let (mut client, text) =
        (proxy.client(), "TRYAGAIN Multiple keys request during rehashing of slot");
    client.ok("MSET {a}runs 0 {a}job 1");
    let migration = cluster.begin_migration(slot_of("a"), 0);
    let body = format!("redis.call('del', KEYS[2]) {BODY}");
    assert_eq!(client.call(["EVAL", &body, "2", "{a}runs", "{a}job", text]).error(), text);
    migration.finish();
    assert_eq!(client.call("GET {a}runs"), "1");
}

#[test]
fn it_runs_once_after_a_real_redirect_and_during_a_migration() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {hold: 1s}");
    let (mut client, mut runs) = (proxy.client(), 0);
    client.ok("SET a 0");
    let mut run_all = || {
        for text in texts(&cluster) {
            assert_eq!(client.call(["EVAL", BODY, "1", "a", &text]).error(), text);
            runs += 1;
            assert_eq!(client.call("GET a").text(), runs.to_string(), "{text}");
        }
    };
    let mut migration = cluster.begin_migration(slot_of("a"), 0);
    run_all();
    migration.migrate_keys(["a"]);
    run_all();
    migration.finish();
    run_all();
}
