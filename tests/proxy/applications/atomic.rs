//! Each program runs with `keyspace.atomic: all` and no pin, so its scripts and transactions span slots.

use super::program::Program;
use crate::support::*;

fn run_atomic(file: &str) {
    let cluster = Cluster::start();
    let (settings, credentials) = match file.starts_with("sentinel") {
        true => ("clients: {sentinel: main, password: secret}", ":secret@"),
        false => ("", ""),
    };
    let settings = format!("keyspace: {{atomic: all}}\n{settings}");
    let start = |_| Proxy::launcher(&cluster).config(&settings).workers(2).start();
    let proxies = Vec::from_iter((0..if file.starts_with("socket_io") { 2 } else { 1 }).map(start));
    proxies.iter().for_each(|proxy| proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1));
    let urls = proxies.iter().map(|proxy| format!("redis://{credentials}{}", proxy.address()));
    Program::start(file, &Vec::from_iter(urls).join(" ")).finish();
    proxies.iter().for_each(|proxy| super::assert_no_unexpected_error(proxy, &cluster));
}

macro_rules! atomic {
    ($($name:ident: $file:literal),* $(,)?) => {$(
        #[test]
        #[ignore = "needs the programs and packages that .ci/run installs"]
        fn $name() {
            run_atomic($file);
        }
    )*};
}

atomic! {
    bullmq: "bullmq_app.js",
    bullmq_queues: "bullmq_queues_app.js",
    celery: "celery_app.py",
    channels: "channels_app.py",
    django: "django_app.py",
    dramatiq: "dramatiq_app.py",
    ioredis: "ioredis_app.js",
    ioredis_through_sentinel: "sentinel_app.js",
    laravel_queue: "laravel_queue_app.php",
    limits: "limits_app.py",
    node_redis: "node_redis_app.js",
    php_sessions: "php_sessions_app.php",
    redis_py: "redis_py_app.py",
    redis_py_through_sentinel: "sentinel_app.py",
    rq: "rq_app.py",
    sidekiq: "sidekiq_app.rb",
    socket_io: "socket_io_app.js",
}
