//! Keys in the databases that Valkey's `cluster-databases` gives the nodes themselves.

use super::*;

const FOUND: &str = "2 keys in database 1, 1 key in database 3; copy them with `slotmux import";

#[test]
#[ignore = "needs Valkey 9"]
fn keys_in_the_nodes_own_databases_are_reported_and_imported_on_valkey_9() {
    let server_args = ["--cluster-databases", "4"].map(String::from).into();
    let cluster = Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() });
    assert_says(&run(&cluster, NO_PINS, &["check"], 0), "no hidden keys");
    for (db, key) in [(1, "a"), (1, "b"), (3, "c")] {
        let steps = [format!("SELECT {db}"), format!("SET {key} {key}{db}")];
        assert_eq!(cluster.client_for(key).pipeline(steps), ["OK"; 2]);
    }
    let output = run(&cluster, NO_PINS, &["check"], 1);
    assert_says(&output, FOUND);
    assert!(!output.contains("no hidden keys"), "{output}");
    assert_says(&run(&cluster, NO_PINS, &["remap"], 1), FOUND);
    assert_says(&run(&cluster, NO_PINS, &["remap", "--apply"], 1), FOUND);
    cluster.on_every_node("ACL SETUSER proxy on >secret ~* &* +@all -info");
    let blind = "cluster: {username: proxy, password: secret}";
    assert_says(&run(&cluster, blind, &["check"], 1), FOUND);
    let proxy = Proxy::start(&cluster);
    eventually("the proxy warns", || proxy.log().contains(FOUND));

    for master in 0..3 {
        let source = cluster.address(master).to_string();
        for db in ["1", "3"] {
            run(&cluster, NO_PINS, &["import", &source, "--database", db, "--apply"], 0);
            cluster.client(master).pipeline([&format!("SELECT {db}"), "FLUSHDB"]);
        }
    }
    let replies = proxy.client().pipeline(["SELECT 1", "GET a", "GET b", "SELECT 3", "GET c"]);
    assert_eq!(replies, ["OK", "a1", "b1", "OK", "c3"]);
    run(&cluster, NO_PINS, &["check"], 0);
}
