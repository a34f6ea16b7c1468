//! Real job queues, with one proxy each, through three switches.

use super::writers::Writers;
use super::*;
use crate::applications::program::Program;

#[test]
#[ignore = "needs Node.js, npm packages and Debian's ruby-sidekiq; `make test-all` installs the packages"]
fn bullmq_and_sidekiq_run_every_job_once() {
    let pins = |suffix| {
        format!(
            "keyspace: {{pins: [{{name: bull{suffix}, prefixes: ['bull:']}}, \
             {{name: sidekiq{suffix}, database: 3}}]}}"
        )
    };
    let stage = Stage::new();
    let proxies = [(); 2].map(|()| stage.proxy(&pins("")));
    let [first, second] = &proxies;
    let programs = [
        Program::start("bullmq_app.js", &format!("redis://{}", first.address())),
        Program::start("sidekiq_app.rb", &format!("redis://{}/3", second.address())),
    ];
    let (mut subscriber, mut waiter) = (second.client(), second.client());
    subscriber.ok("SUBSCRIBE news");
    waiter.send("BLPOP last 0");
    let writers = Writers::start(&proxies);
    let go_on = |news: &str| {
        programs.iter().for_each(Program::wait_for_a_new_round);
        first.client().ok(["PUBLISH", "news", news]);
    };
    go_on("server");
    stage.switch_with(stage.import(&pins("")));
    go_on("cluster");
    stage.switch_with(stage.follow(&pins("2"), &["remap"]));
    go_on("pins");
    stage.switch_with(stage.export());
    go_on("back");

    programs.into_iter().for_each(Program::finish);
    writers.finish_without_errors(&proxies);
    for news in ["server", "cluster", "pins", "back"] {
        assert_eq!(subscriber.reply().texts(), ["message", "news", news]);
    }
    first.client().ok("RPUSH last x");
    assert_eq!(waiter.reply().texts(), ["last", "x"]);
    for proxy in &proxies {
        // Libraries probe for unknown commands, and try a digest before they load its script.
        let errors = |labels| proxy.metric("slotmux_errors_total", labels);
        let unknown_scripts = proxy.metric("slotmux_unknown_scripts_total", &[]);
        assert!(errors(&[]) <= errors(&[("command", "unknown")]) + unknown_scripts);
        assert_eq!(proxy.metric("slotmux_clients_dropped_total", &[]), 0.0);
    }
}
