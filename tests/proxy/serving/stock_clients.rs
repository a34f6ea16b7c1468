//! Unmodified clients see no error while `redis-cli --cluster reshard` moves slots.

use std::{env, process, thread};

use crate::support::*;

/// Repeats `round` for as long as the resharding lasts, and returns the number of rounds.
fn repeat_while_resharding(cluster: &Cluster, mut round: impl FnMut()) -> usize {
    let mut reshard = redis_cli(cluster.address(0));
    reshard
        .args(["--cluster", "reshard", &cluster.address(0).to_string(), "--cluster-yes"])
        .args(["--cluster-from", "all", "--cluster-to", &cluster.node_id(0)])
        .args(["--cluster-slots", "400"]);
    let slots_before = cluster.slots_of(0).len();
    // The first round creates the keys that are to be moved.
    round();
    let mut rounds = 1;
    thread::scope(|scope| {
        let resharding = scope.spawn(|| run_program(&mut reshard, b""));
        while rounds == 1 || !resharding.is_finished() {
            round();
            rounds += 1;
        }
    });
    assert!(cluster.slots_of(0).len() > slots_before);
    rounds
}

fn start() -> (Proxy, Cluster) {
    // A cluster of its own, as the pool cannot see what another program does to one.
    let cluster = Cluster::with_plan(ClusterPlan::default());
    (Proxy::start(&cluster), cluster)
}

#[test]
fn redis_cli_commands_and_scans() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let cli = |args: &str| run_program(redis_cli(proxy.address()).args(args.split(' ')), b"");
    assert_eq!(cli("MSET a 1 b 2 c 3"), "OK\n");
    assert_eq!(cli("-3 MGET c b a"), "3\n2\n1\n");
    assert_eq!(cli("--scan").lines().count(), 3);
    assert!(cli("--bigkeys").contains("Sampled 3 keys"));
}

#[test]
fn redis_cli_while_resharding() {
    let (proxy, cluster) = start();
    let script: String = (0..1000).map(|n| format!("INCR counter:{n}\n")).collect();
    let mut count = 0;
    repeat_while_resharding(&cluster, || {
        count += 1;
        let output = run_program(&mut redis_cli(proxy.address()), script.as_bytes());
        assert_eq!(output, format!("{count}\n").repeat(1000));
    });
}

#[test]
fn redis_cli_pipe_while_resharding() {
    let (proxy, cluster) = start();
    let keys: Vec<String> = (0..10_000).map(|n| format!("counter:{n}")).collect();
    let input: Vec<u8> =
        keys.iter().flat_map(|key| Command::from(["INCR", key]).encode()).collect();
    let rounds = repeat_while_resharding(&cluster, || {
        let output = run_program(redis_cli(proxy.address()).arg("--pipe"), &input);
        assert!(output.contains("errors: 0, replies: 10000"), "{output}");
    });
    let counters = proxy.client().call(Command::new("MGET").args(&keys));
    for (key, counter) in keys.iter().zip(counters.items()) {
        assert_eq!(*counter, rounds.to_string(), "{key}");
    }
}

#[test]
fn redis_benchmark_while_resharding() {
    let (proxy, cluster) = start();
    repeat_while_resharding(&cluster, || {
        let mut benchmark = redis_benchmark(proxy.address());
        benchmark.args("-q -n 2000 -c 10 -P 8 -r 20000 -t ping,set,get,incr,hset,mset".split(' '));
        let output = run_program(&mut benchmark, b"").to_lowercase();
        assert!(output.contains("mset"), "{output}");
        assert!(!output.contains("error") && !output.contains("warning"), "{output}");
    });
}

#[test]
#[ignore = "needs redis-py; `make test-all` installs it"]
fn redis_py_while_resharding() {
    let (proxy, cluster) = start();
    let python = env::var_os("SLOTMUX_TEST_PYTHON").unwrap_or("python3".into());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/proxy/serving/redis_py_round.py");
    let mut round = process::Command::new(python);
    round.args([script, &proxy.address().port().to_string()]);
    let rounds = repeat_while_resharding(&cluster, || drop(run_program(&mut round, b"")));
    assert_eq!(proxy.client().call("GET rounds"), rounds.to_string());
}
