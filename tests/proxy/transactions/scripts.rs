//! Scripts inside transactions.

use super::*;

const COUNT: &str = "return(redis.call('incr',KEYS[1]))";

fn digest(script: &str) -> String {
    sha1_smol::Sha1::from(script).digest().to_string()
}

#[test]
fn a_script_can_be_loaded_and_run_in_one_transaction() {
    Differential::start().compare(|pair| {
        let (load, run) =
            (format!("SCRIPT LOAD {COUNT}"), format!("EVALSHA {} 1 a", digest(COUNT)));
        for db in [0, 1] {
            pair.check_script(&format!("SELECT {db} \n SCRIPT FLUSH"));
            assert_eq!(check_transaction(pair, &[&load, &run, &run]).items()[2], 2);
        }
    });
}

#[test]
fn a_script_that_another_proxy_loaded_runs() {
    let cluster = Cluster::start();
    let (first, second) = (Proxy::start(&cluster), Proxy::start(&cluster));
    first.client().pipeline(["SELECT 1".into(), format!("SCRIPT LOAD {COUNT}")]);
    let (mut client, run) = (second.client(), format!("EVALSHA {} 1 a", digest(COUNT)));
    client.ok("SELECT 1");
    assert_eq!(transact(&mut client, &[&run, &run]).items()[1], 2);
}

#[test]
fn a_body_goes_to_each_slot_once() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    let runs = ["9 a", "1 a", "1 b"].map(|keys| format!("EVALSHA {} {keys}", digest(COUNT)));
    for db in [0, 1] {
        client.pipeline([format!("SELECT {db}"), format!("SCRIPT LOAD {COUNT}")]);
        cluster.on_every_node("SCRIPT FLUSH");
        let before = cluster.calls("eval");
        let replies = transact(&mut client, &runs.each_ref().map(String::as_str).repeat(200));
        assert_eq!(replies.items()[598], 200);
        assert_eq!(replies.items()[599], 200);
        assert_eq!(cluster.calls("eval") - before, 2);
    }
}

#[test]
fn preludes_count_towards_the_limit_of_the_queue() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {query_limit: 1mb}");
    let mut client = proxy.client();
    let commands = ["EVAL return(1) 1 a"; 1000];
    assert_eq!(transact(&mut client, &commands).items().len(), 1000);
    client.ok("SELECT 1");
    assert!(transact(&mut client, &commands).error().starts_with("EXECABORT"));
}
