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

#[test]
fn what_the_proxys_own_user_is_denied_stays_denied() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = [0, 1].map(|database| client_in(&proxy, database));
    clients[0].ok(load(INCREMENT));
    cluster.on_every_node("ACL SETUSER default -evalsha -script|exists");
    for client in &mut clients {
        let exists = Command::new("SCRIPT EXISTS").arg(digest(INCREMENT));
        for command in [evalsha(INCREMENT, "1 a"), exists] {
            assert!(client.call(command).error().starts_with("NOPERM"));
        }
        let replies = client.pipeline(["MULTI".into(), evalsha(INCREMENT, "1 a"), "EXEC".into()]);
        assert!(replies[2].error().starts_with("EXECABORT"), "{replies:?}");
        assert_eq!(client.call("EXISTS a"), 0);
    }
    let other = Proxy::start(&cluster);
    clients[1].ok(load(INCREMENT));
    assert!(client_in(&other, 1).call(evalsha(INCREMENT, "1 a")).error().starts_with("NOPERM"));
}

#[test]
#[ignore = "needs Valkey 9"]
fn script_show_stays_denied_on_valkey_9() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut client, show) = (client_in(&proxy, 1), format!("SCRIPT SHOW {}", digest(READ)));
    client.ok(eval(READ, "1 a"));
    assert_eq!(client.call(&*show), READ);
    cluster.on_every_node("ACL SETUSER default -script|show");
    assert!(client.call(&*show).error().starts_with("NOPERM"));
}

#[test]
fn scripts_and_functions_run_where_their_administration_is_denied() {
    let cluster = Cluster::start();
    cluster.on_every_node(["FUNCTION", "LOAD", &functions::library("add", 1)]);
    cluster.on_every_node("ACL SETUSER default -script -function");
    let proxy = Proxy::start(&cluster);
    for database in [0, 1] {
        let mut client = client_in(&proxy, database);
        assert_eq!(client.call(eval(INCREMENT, "1 a")), 1);
        for key in ["b", "c"] {
            let increment = evalsha(INCREMENT, &format!("1 {key}"));
            let replies = client.pipeline([increment, Command::new("INCR").arg(key)]);
            assert_eq!(replies, [Value::Integer(1), Value::Integer(2)]);
        }
    }
    assert_eq!(proxy.client().call("FCALL add 1 a"), 2);
}
