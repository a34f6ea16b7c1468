//! The nodes' script caches look like one that is never lost.

use super::*;
use crate::databases::places::*;
use crate::support::*;

fn use_the_cache(pair: &mut Pair) {
    let exists = Command::new("SCRIPT EXISTS nonsense").args([INCREMENT, READ, "x x"].map(digest));
    pair.check(evalsha(INCREMENT, "1 a"));
    pair.check(&exists);
    pair.check(load(INCREMENT));
    pair.check(eval(READ, "1 a"));
    pair.check_pipeline([eval("x x", "0"), load("x x")]);
    pair.check(&exists);
    pair.check(evalsha("x x", "0"));
    for key in ["a", "b", "c", "job:1"] {
        pair.check(evalsha(INCREMENT, &format!("1 {key}")));
        pair.check(format!("EVALSHA_RO {} 1 {key}", digest(READ).to_uppercase()));
        pair.check(format!("EVALSHA_RO {} 1 {key}", digest(INCREMENT)));
        pair.check(["EVAL_RO", INCREMENT, "1", key]);
    }
    for rest in ["", "many", "-1", "2 a"] {
        pair.check_pipeline([eval(READ, rest), evalsha(READ, rest)]);
    }
    pair.check_script("EVALSHA short 1 a \n SCRIPT FLUSH LATER \n SCRIPT LOAD \n SCRIPT KILL");
    pair.check(evalsha(READ, "1 b"));
    pair.check("SCRIPT FLUSH");
    pair.check(&exists);
    pair.check_pipeline([evalsha(INCREMENT, "1 a"), "GET a".into()]);
}

#[test]
fn the_cache_behaves_as_on_one_server() {
    compare(use_the_cache);
}

#[test]
fn the_cache_behaves_as_on_one_server_where_names_are_mapped() {
    compare_in(&EVERYWHERE, use_the_cache);
}

#[test]
fn a_script_whose_error_resembles_a_refusal_runs_once() {
    compare(|pair| {
        let script = "redis.call('incr', KEYS[1]) return {err = ARGV[1]}";
        for error in ["ERR Function not found", "NOSCRIPT of mine", "TRYAGAIN later"] {
            pair.check(eval(script, "1 a").arg(error));
            pair.check(evalsha(script, "1 a").arg(error));
        }
        pair.check(eval(script, "1 a").arg("NOSCRIPT No matching script. Please use EVAL."));
    });
}

#[test]
fn scripts_run_inside_multi() {
    compare_in(&EVERYWHERE, |pair| {
        pair.check(load(INCREMENT));
        pair.check_script("RPUSH job:list x \n MULTI");
        for key in ["job:1", "a", "job:list"] {
            pair.check(evalsha(INCREMENT, &format!("1 {key}")));
            pair.check(eval(READ, &format!("1 {key}")));
        }
        pair.check(evalsha("return 'unknown'", "1 a"));
        pair.check("EXEC");
    });
}

#[test]
fn a_new_shard_gets_the_script_without_reordering() {
    let mut cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = [0, 1].map(|database| client_in(&proxy, database));
    clients[0].ok(load(INCREMENT));
    let newcomer = cluster.add_shard();
    cluster.move_slot(slot_of("a"), newcomer);
    for client in &mut clients {
        let replies = client.pipeline([evalsha(INCREMENT, "1 a"), "GET a".into()]);
        assert_eq!(replies, [Value::Integer(1), Value::Bulk(b"1".into())]);
    }
}

#[test]
fn a_promoted_replica_gets_the_script_without_reordering() {
    let mut cluster = Cluster::start();
    let replica = cluster.add_replica(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok(load(INCREMENT));
    assert_eq!(client.call(evalsha(INCREMENT, "1 a")), 1);
    cluster.failover(replica);
    let replies = client.pipeline([evalsha(INCREMENT, "1 a"), "GET a".into()]);
    assert_eq!(replies, [Value::Integer(2), Value::Bulk(b"2".into())]);
}

#[test]
fn a_node_that_forgot_a_script_is_given_it_again() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for database in [0, 1] {
        let mut client = client_in(&proxy, database);
        assert_eq!(client.call(eval(INCREMENT, "1 a")), 1);
        for expected in 2..5 {
            cluster.on_every_node("SCRIPT FLUSH");
            assert_eq!(client.call(evalsha(INCREMENT, "1 a")), expected);
        }
    }
    assert!(proxy.metric("slotmux_script_resends_total", &[]) >= 4.0);
}

#[test]
fn a_script_loads_while_a_node_is_down() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut clients = [0, 1].map(|database| client_in(&proxy, database));
    cluster.server(0).kill();
    for client in &mut clients {
        assert_eq!(client.call(load(INCREMENT)), digest(INCREMENT));
    }
    cluster.server(0).restart().unwrap();
    for client in &mut clients {
        assert_eq!(client.call(evalsha(INCREMENT, "1 b")), 1);
    }
}

#[test]
fn a_script_loads_while_a_node_is_frozen() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 10m}");
    let mut client = proxy.client();
    cluster.server(0).freeze().unwrap();
    assert_eq!(client.call(load(INCREMENT)), digest(INCREMENT));
    cluster.server(0).thaw().unwrap();
    assert_eq!(client.call(evalsha(INCREMENT, "1 b")), 1);
}

#[test]
fn a_script_loaded_through_one_proxy_runs_through_another() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| Proxy::start(&cluster));
    for database in [0, 1] {
        let [increment, read] = [INCREMENT, READ].map(|script| format!("{script} --{database}"));
        client_in(&first, database).pipeline([load(&increment), load(&read)]);
        let mut client = client_in(&second, database);
        assert_eq!(client.call(evalsha(&increment, "1 a")), 1);
        assert_eq!(client.call(format!("SCRIPT EXISTS {}", digest(&read))).items(), [1]);
        assert_eq!(client.call("KEYS *").texts(), ["a"]);
        assert_eq!(client.call("DBSIZE"), 1);
    }
    // Every node has the first script, but without the prelude it would write to database 0.
    let reply = client_in(&second, 1).call(evalsha(&format!("{READ} --0"), "1 a"));
    assert!(reply.error().starts_with("NOSCRIPT"), "{reply:?}");
}

#[test]
fn one_off_scripts_neither_fill_memory_nor_push_out_loaded_ones() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.ok(load(INCREMENT));
    let padding = "-".repeat(1 << 20);
    for number in 0..36 {
        assert_eq!(client.call(eval(&format!("return {number} {padding}"), "0")), number);
    }
    let stored = proxy.metric("slotmux_script_store_bytes", &[]) / f64::from(1 << 20);
    assert!((30.0..33.0).contains(&stored), "{stored} MiB");
    cluster.on_every_node("SCRIPT FLUSH");
    assert_eq!(client.call(evalsha(INCREMENT, "1 a")), 1);
}

#[test]
fn scripts_write_to_masters_when_replicas_serve_reads() {
    let mut cluster = Cluster::start();
    cluster.add_replica(2);
    let proxy = Proxy::with_config(&cluster, "cluster: {read_from: replica}");
    let mut client = proxy.client();
    client.pipeline([load(INCREMENT), load(READ)]);
    for count in 1..20 {
        assert_eq!(client.call(evalsha(INCREMENT, "1 a")), count);
        let read = format!("EVALSHA_RO {} 1 a", digest(READ));
        let written = count.to_string();
        eventually("the write can be read", || client.ok(&*read) == written);
    }
}

#[test]
fn a_forgotten_script_does_not_run_after_a_later_write_in_its_slot() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert_eq!(client.call(eval(INCREMENT, "1 a")), 1);
    assert_eq!(client.call(evalsha(INCREMENT, "1 a")), 2);
    cluster.on_every_node("SCRIPT FLUSH");
    let replies = client.pipeline([evalsha(INCREMENT, "1 a"), "SET {a}done 1".into()]);
    assert!(replies[0].error().starts_with("NOSCRIPT"), "{replies:?}");
    assert_eq!(client.call("GET a"), "2");
}

#[test]
fn a_flush_through_one_proxy_holds_for_another() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| Proxy::start(&cluster));
    for database in [0, 1] {
        let mut client = client_in(&second, database);
        client.ok(load(INCREMENT));
        assert_eq!(client.call(evalsha(INCREMENT, "1 a")), 1);
        first.client().ok("SCRIPT FLUSH");
        client.ok(load(READ));
        assert!(client.call(evalsha(INCREMENT, "1 a")).error().starts_with("NOSCRIPT"));
        let exists = Command::new("SCRIPT EXISTS").args([INCREMENT, READ].map(digest));
        assert_eq!(client.call(exists).items(), [0, 1]);
        assert_eq!(client.call(evalsha(READ, "1 a")), "1");
        assert_eq!(client.call("DBSIZE"), 1);
    }
}
