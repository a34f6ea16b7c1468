//! Nodes that refuse MULTI or EXEC to the proxy's own user.

use crate::support::*;

fn assert_nothing_runs(proxy: &Proxy) {
    let (mut client, mut other) = (proxy.client(), proxy.client());
    client.pipeline(["SADD a 1", "SADD b 2", "SET {a}d kept", "SET n 0"]);
    for commands in [
        &["MULTI", "INCR n", "EXEC"][..],
        &["WATCH n", "MULTI", "INCR n", "EXEC"],
        &["SUNIONSTORE {a}d a b"],
    ] {
        let error = client.pipeline(commands.iter().copied()).pop().unwrap();
        assert!(error.error().contains("MULTI and EXEC"), "{error:?}");
        assert_eq!(other.pipeline(["GET {a}d", "GET n"]), ["kept", "0"]);
    }
}

#[test]
fn a_transaction_does_not_run_in_pieces_and_works_once_it_is_allowed() {
    for rule in ["-multi", "-@transaction +watch +unwatch"] {
        let cluster = Cluster::with_plan(ClusterPlan::default());
        cluster.on_every_node(format!("ACL SETUSER default {rule}"));
        let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 50ms}");
        assert_nothing_runs(&proxy);
        cluster.on_every_node("ACL SETUSER default +@all");
        let transact = || proxy.client().pipeline(["MULTI", "INCR n", "EXEC"]).remove(2);
        eventually("it is allowed", || !transact().is_error());

        cluster.on_every_node(format!("ACL SETUSER default {rule}"));
        assert!(transact().error().contains("MULTI and EXEC"));
        eventually("the proxy has learned it", || transact().error().contains("nothing was run"));
    }
}

#[test]
fn a_missing_exec_leaves_no_link_inside_a_transaction() {
    let args = ["--rename-command", "EXEC", ""].map(String::from).into();
    let cluster = Cluster::with_plan(ClusterPlan { server_args: args, ..ClusterPlan::default() });
    assert_nothing_runs(&Proxy::start(&cluster));
    let check = Launcher::new().args(["check"]).seed(cluster.address(0)).run();
    check.wait_for_exit();
    assert!(check.output().contains("the nodes refuse MULTI or EXEC"));
}
