//! Real libraries at their default settings, with real worker processes, on a real cluster.
//!
//! The programs in `tests/applications` check their own results. These tests run them with the
//! settings in `config`, and check that no error reply went unnoticed.

mod atomic;
mod planned;
pub mod program;

use self::program::Program;
use crate::support::*;

/// Runs a program to its end.
fn run(file: &str, config: &str) {
    let cluster = Cluster::start();
    let proxy = start_proxy(&cluster, config);
    Program::start(file, &format!("redis://{}", proxy.address())).finish();
    assert_no_unexpected_error(&proxy, &cluster);
}

/// Keeps a program's jobs flowing while the slot of `pin` migrates and its master fails over.
fn run_disturbed(file: &str, config: &str, url_path: &str, pin: &str) {
    let (mut cluster, slot) = (Cluster::start(), slot_of(pin));
    let (source, target) = (cluster.owner(slot), (cluster.owner(slot) + 1) % 3);
    let replica = cluster.add_replica(target);
    let proxy = start_proxy(&cluster, config);
    let program = Program::start(file, &format!("redis://{}{url_path}", proxy.address()));
    program.wait_for_a_new_round();

    let mut migration = cluster.begin_migration(slot, target);
    let keys = cluster.client(source).ok(format!("CLUSTER GETKEYSINSLOT {slot} 1000"));
    migration.migrate_keys(keys.items().iter().step_by(2).map(Value::bytes));
    eventually("the program meets the migration", || {
        proxy.metric("slotmux_redirects_total", &[]) > 0.0
    });
    migration.finish();
    program.wait_for_a_new_round();

    cluster.failover(replica);
    program.wait_for_a_new_round();
    program.finish();
    assert_no_unexpected_error(&proxy, &cluster);
}

fn start_proxy(cluster: &Cluster, config: &str) -> Proxy {
    let path = format!("{}/config/{config}.yaml", env!("CARGO_MANIFEST_DIR"));
    Proxy::launcher(cluster).args(["--config", &path]).workers(2).start()
}

/// Libraries swallow errors: Celery, for one, exits with 0 when its clean-up script fails.
fn assert_no_unexpected_error(proxy: &Proxy, cluster: &Cluster) {
    let page = proxy.http_get("/metrics").body;
    let series = page.lines().filter_map(|line| line.strip_prefix("slotmux_errors_total{command="));
    let counts: Vec<_> = series.map(|series| series.split_once("} ").unwrap()).collect();
    assert!(!counts.is_empty(), "{page}");
    for (command, errors) in counts {
        let expected = match command.trim_matches('"') {
            // Libraries try a digest first, and load the script on NOSCRIPT.
            "evalsha" => proxy.metric("slotmux_unknown_scripts_total", &[]),
            // They probe for CLIENT MAINT_NOTIFICATIONS, which no open-source server has.
            "unknown" => continue,
            _ => 0.0,
        };
        assert!(errors.parse::<f64>().unwrap() <= expected, "{errors} errors for {command}");
    }
    // Errors within EXEC's reply show on the nodes only. Scripts travel there as EVAL.
    for node in cluster.running_nodes() {
        let statistics = cluster.client(node).ok("INFO commandstats errorstats");
        let eval = statistics.field("cmdstat_eval");
        assert!(eval.as_ref().is_none_or(|it| it.contains("failed_calls=0")), "{eval:?}");
        assert_eq!(statistics.field("errorstat_WRONGTYPE"), None);
    }
    assert_eq!(proxy.metric("slotmux_cross_slot_refusals_total", &[]), 0.0);
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn redis_py() {
    run("redis_py_app.py", "slotmux");
}

fn run_through_sentinel(file: &str) {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {sentinel: main, password: secret}");
    Program::start(file, &format!("redis://:secret@{}", proxy.address())).finish();
    assert_eq!(cluster.client_for("found").call("GET found"), "yes");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn redis_py_through_sentinel() {
    run_through_sentinel("sentinel_app.py");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn ioredis_through_sentinel() {
    run_through_sentinel("sentinel_app.js");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn socket_io_over_two_proxies() {
    let cluster = Cluster::start();
    let proxies = [(); 2].map(|()| Proxy::start(&cluster));
    let urls = proxies.each_ref().map(|proxy| format!("redis://{}", proxy.address()));
    Program::start("socket_io_app.js", &urls.join(" ")).finish();
    proxies.iter().for_each(|proxy| assert_no_unexpected_error(proxy, &cluster));
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn django_cache() {
    run("django_app.py", "slotmux");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn limits() {
    run("limits_app.py", "limits");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn rq() {
    run_disturbed("rq_app.py", "rq", "", "rq");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn celery() {
    run_disturbed("celery_app.py", "celery", "", "celery");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn ioredis() {
    run("ioredis_app.js", "slotmux");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn node_redis() {
    run("node_redis_app.js", "slotmux");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn bullmq() {
    run_disturbed("bullmq_app.js", "bullmq", "", "bull");
}

#[test]
#[ignore = "needs Node.js and npm packages; `make test-all` installs the packages"]
fn thirty_bullmq_queues_land_on_all_masters() {
    let cluster = Cluster::start();
    let proxy = start_proxy(&cluster, "bullmq-queues");
    Program::start("bullmq_queues_app.js", &format!("redis://{}", proxy.address())).finish();
    assert_no_unexpected_error(&proxy, &cluster);
    let queues =
        cluster.masters().into_iter().map(|it| cluster.client(it).ok("KEYS *:meta").items().len());
    let queues = Vec::from_iter(queues);
    assert!(queues.iter().sum::<usize>() == 30 && !queues.contains(&0), "{queues:?}");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn dramatiq() {
    run("dramatiq_app.py", "dramatiq");
}

#[test]
#[ignore = "needs Python packages; `make test-all` installs them"]
fn django_channels() {
    run("channels_app.py", "channels");
}

#[test]
#[ignore = "needs Debian's php-cli, php-redis and php-laravel-framework"]
fn laravel_queue() {
    run("laravel_queue_app.php", "laravel");
}

#[test]
#[ignore = "needs Debian's ruby-sidekiq"]
fn sidekiq() {
    run_disturbed("sidekiq_app.rb", "sidekiq", "/3", "sidekiq");
}

#[test]
#[ignore = "needs Debian's ruby-sidekiq"]
fn sidekiq_without_a_pin() {
    run("sidekiq_app.rb", "slotmux");
}

#[test]
#[ignore = "needs Debian's php-cli and php-redis"]
fn php_sessions() {
    run("php_sessions_app.php", "slotmux");
}
