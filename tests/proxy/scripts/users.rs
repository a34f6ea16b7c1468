//! With `clients.auth: cluster`, stored scripts give a user nothing that the ACL denies.

use super::*;
use crate::databases::places::*;
use crate::support::*;

fn start(rules: &str) -> (Client, Client, Proxy, Cluster) {
    let cluster = Cluster::start();
    cluster.on_every_node(format!("ACL SETUSER app on >secret +@all {rules}"));
    cluster.on_every_node("ACL SETUSER owner on >secret +@all ~*");
    let proxy = Proxy::with_config(&cluster, &format!("{PINS}clients: {{auth: cluster}}"));
    let [app, owner] = ["app", "owner"].map(|user| {
        let mut client = proxy.client();
        client.ok(["AUTH", user, "secret"]);
        client
    });
    (app, owner, proxy, cluster)
}

#[test]
fn a_user_without_eval_runs_loaded_scripts_and_no_others() {
    let (mut app, mut owner, _proxy, cluster) = start("~* -eval -eval_ro -script");
    owner.ok(load(INCREMENT));
    for count in 1..4 {
        assert_eq!(app.call(evalsha(INCREMENT, "1 a")), count);
        cluster.on_every_node("SCRIPT FLUSH");
    }
    assert!(app.call(eval(READ, "1 a")).error().starts_with("NOPERM"));
    assert!(app.call(load(READ)).error().starts_with("NOPERM"));
    assert!(app.pipeline([evalsha(READ, "1 a"), evalsha(READ, "1 a")]).iter().all(Value::is_error));
}

#[test]
fn a_stored_script_runs_with_the_rights_of_its_caller() {
    let (mut app, mut owner, _proxy, cluster) = start("~__slotmux:{jobs}:0:job:mine*");
    let script = "return redis.call('incr', ARGV[1])";
    owner.ok(load(script));
    cluster.on_every_node("SCRIPT FLUSH");
    assert_eq!(app.call(evalsha(script, "1 job:mine job:mine:1")), 1);
    for keys in ["1 job:mine job:other", "1 job:other job:mine"] {
        let reply = app.call(evalsha(script, keys));
        assert!(!reply.error().contains("__slotmux"), "{reply:?}");
    }
    assert_eq!(owner.call("KEYS *").texts(), ["job:mine:1"]);
}
