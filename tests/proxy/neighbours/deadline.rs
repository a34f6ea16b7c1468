//! `cluster.hold` counts from a request's arrival.

use super::*;

#[test]
fn the_holds_of_a_pipeline_do_not_add_up() {
    let cluster = Cluster::start();
    let config = "cluster: {hold: 1s}\nkeyspace: {pins: [{name: a, prefixes: ['job:']}]}";
    let proxy = Proxy::with_config(&cluster, config);
    let mut client = proxy.client();
    client.ok("SET job:1 0");
    let migration = cluster.begin_migration(slot_of("a"), 0);
    let script = Command::from(["EVAL", "return redis.call('get', 'job:2')", "1", "job:1"]);
    let transaction = ["MULTI", "GET job:1", "GET job:2", "EXEC"].map(Command::from);
    for held in [&[script][..], &transaction] {
        let redirects = || proxy.metric("slotmux_redirects_total", &[]);
        let (before, one) = (redirects(), [held, &["INCR job:1".into()]].concat());
        let replies = client.pipeline(one.iter().cycle().take(10 * one.len()));
        for replies in replies.chunks(one.len()) {
            assert!(replies[held.len() - 1].error().contains("cluster.hold"), "{replies:?}");
            assert!(!replies[held.len()].is_error());
        }
        // A hold of one second has room for about 40 attempts.
        assert!(redirects() - before < 120.0, "{} attempts", redirects() - before);
    }
    migration.finish();
}
