//! Each program runs on a standalone server under `slotmux plan`, and then through the proxy with
//! the printed settings alone.

use super::assert_no_unexpected_error;
use super::program::Program;
use crate::plan::Planning;
use crate::support::*;

fn run_planned(file: &str) {
    let run = |address| {
        let url = format!("redis://{address}");
        let urls = if file.starts_with("socket_io") { format!("{url} {url}") } else { url };
        Program::start(file, &urls).finish();
    };
    let server = Server::start(&[]).unwrap();
    let planning = Planning::start(&server, &["--json"]);
    run(server.address());
    let plan = planning.json();
    println!("{plan:#}");
    let is_whole =
        |pin: &serde_json::Value| pin["prefixes"][0].is_null() && pin["groups"][0].is_null();
    assert!(!plan["pins"].as_array().unwrap().iter().any(is_whole));

    let cluster = Cluster::start();
    let proxy =
        Proxy::launcher(&cluster).config(plan["settings"].as_str().unwrap()).workers(2).start();
    run(proxy.address());
    assert_no_unexpected_error(&proxy, &cluster);
}

macro_rules! planned {
    ($($name:ident: $extension:literal),* $(,)?) => {$(
        #[test]
        #[ignore = "needs the programs and packages that .ci/run installs"]
        fn $name() {
            run_planned(concat!(stringify!($name), "_app.", $extension));
        }
    )*};
}

planned! {
    bullmq: "js", bullmq_queues: "js", celery: "py", channels: "py", django: "py", dramatiq: "py",
    ioredis: "js", laravel_queue: "php", limits: "py", node_redis: "js", php_sessions: "php",
    redis_py: "py", rq: "py", sidekiq: "rb", socket_io: "js",
}
