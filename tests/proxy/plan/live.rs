//! Planning from a running server.

use std::time::Duration;

use super::*;

const UNDECLARED: &str = "return redis.call('incr', KEYS[1] .. ':count')";

/// Returns the replies. `run` varies the ids.
fn application(mut client: Client, run: usize) -> Vec<Value> {
    let mut commands = Vec::new();
    for id in (0..40).map(|number| run * 1000 + number) {
        commands.extend([
            eval(UNDECLARED, &format!("1 app:user:{id}")),
            eval("return redis.call('incr', ARGV[1])", &format!("0 app:seen:{id}")),
            format!("SET app:cache:{id} hunter2").into(),
            format!("WATCH app:stock:{id}").into(),
            "MULTI".into(),
            format!("DECR app:stock:{id}").into(),
            "RPUSH app:orders hunter2".into(),
            "EXEC".into(),
        ]);
    }
    commands.extend(["SELECT 17".into(), format!("MSETNX api@{run}000 1 api@{run}001 2").into()]);
    client.pipeline(commands)
}

#[test]
fn the_settings_serve_another_run_and_leave_the_rest_spread() {
    let server = Server::start(&["--databases", "20"]).unwrap();
    let planning = Planning::start(&server, &[]);
    application(Client::of_server(&server), 1);
    let plan = planning.interrupt();
    let settings = plan.stdout();
    let mut pins = pins_in(&settings);
    pins.sort_by_key(|pin| pin.split_once(',').unwrap().1);
    let expected = [
        r#"database: 17, prefixes: ["api@"]}"#,
        r#"groups: ["app:seen:*"]}"#,
        r#"groups: ["app:user:*:"]}"#,
        r#"prefixes: ["app:orders","app:stock:"]}"#,
    ];
    assert_eq!(Vec::from_iter(pins.iter().map(|pin| pin.split_once(", ").unwrap().1)), expected);
    assert_says(&settings, "# WATCH with EXEC used keys such as app:orders and app:stock:");
    assert_says(&plan.log(), "MONITOR slows a server down");
    assert_says(&plan.log(), "Code that did not run");
    assert!(!plan.output().contains("hunter2"));

    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &settings);
    Client::of_server(&server).ok("FLUSHALL");
    assert_eq!(application(proxy.client(), 2), application(Client::of_server(&server), 2));
}

#[test]
fn the_report_names_commands_clients_and_keys() {
    let server = Server::start(&[]).unwrap();
    let (mut client, mut other) = (Client::of_server(&server), Client::of_server(&server));
    client.ok("SETRANGE old 500000 x");
    let planning = Planning::start(&server, &["--json"]);
    client.pipeline(["CLIENT SETNAME web", "MULTI", "INCR a", "INCR b"]);
    other.pipeline(["SWAPDB 1 2", "SUNION s t", "SUNION {s}1 {s}2", "MSETNX job:1 1 job:2 2"]);
    other.ok(eval("return redis.call('dbsize')", "0"));
    client.ok("EXEC");
    client.pipeline(["GET famous"; 100]);
    let plan = planning.json();

    let (web, other) =
        (format!("{} (web)", client.local_address()), other.local_address().to_string());
    let findings = plan["findings"].as_array().unwrap().iter().map(|it| {
        [&it["verdict"], &it["command"], &it["clients"][0]].map(|it| it.as_str().unwrap()).join(" ")
    });
    let expected = [
        format!("refused dbsize {other}"),
        format!("refused swapdb {other}"),
        format!("refused_without_pins msetnx {other}"),
        format!("emulated sunion {other}"),
        format!("not_atomic exec {web}"),
    ];
    assert_eq!(Vec::from_iter(findings), expected);
    assert_eq!(plan["findings"][3]["count"], 1);
    assert_eq!(
        (&plan["hot_keys"][0]["key"], &plan["large_keys"][0]["key"]),
        (&"famous".into(), &"old".into())
    );
    let shares = &plan["pins"][0]["on_one_shard"];
    assert_eq!((&shares["keys"], &shares["traffic"]), (&0.4.into(), &0.0185.into()));
    assert!(shares["bytes"].as_f64().unwrap() < 0.01);
}

#[test]
fn keys_that_a_script_builds_join_its_transaction_and_its_other_calls() {
    let run = |mut client: Client| {
        let decodes = "return redis.call('incr', cjson.decode(ARGV[1]).key)";
        client.pipeline([
            eval(decodes, r#"0 {"key":"one:1"}"#),
            eval(decodes, r#"0 {"key":"two:1"}"#),
            "SELECT 1".into(),
            "WATCH version:1".into(),
            "MULTI".into(),
            eval("return redis.call('incr', 'count:' .. ARGV[1])", "0 1"),
            "EXEC".into(),
        ])
    };
    let server = Server::start(&[]).unwrap();
    let planning = Planning::start(&server, &[]);
    let expected = run(Client::of_server(&server));
    let cluster = Cluster::start();
    assert_eq!(
        run(Proxy::with_config(&cluster, &planning.interrupt().stdout()).client()),
        expected
    );
}

#[test]
fn it_ends_by_itself_and_takes_a_password_that_it_never_shows() {
    let server = Server::start(&["--requirepass", "hunter2"]).unwrap();
    let (address, file) = (server.address().to_string(), server.directory().join("password"));
    std::fs::write(&file, "hunter2\n").unwrap();
    Client::of_server(&server).ok("ACL SETUSER limited on >hunter4 +@all -monitor");
    for (args, code, expected) in [
        (&[&*format!("redis://:hunter2@{address}")][..], 0, "pins: []"),
        (&[&address, "--source-password-file", file.to_str().unwrap()], 0, "no command was seen"),
        (&[&format!("redis://:hunter3@{address}")], 1, "other credentials"),
        (&[&format!("redis://limited:hunter4@{address}")], 1, "it refused MONITOR (NOPERM"),
    ] {
        let run = Launcher::new().args(["plan", "--seconds", "0.2"]).args(args).run();
        assert_eq!(run.wait_for_exit().code(), Some(code));
        assert_says(&run.output(), expected);
        assert!(!run.output().contains("hunter"));
    }
}

#[test]
fn a_tls_source_is_verified_and_followed() {
    let source = TlsServer::start();
    let refused = Launcher::new().args(["plan", &source.url]).run();
    assert_eq!(refused.wait_for_exit().code(), Some(1));
    assert_says(&refused.output(), "certificate");

    let planning = Planning::of(&source.url, &["--source-ca-file", &source.certificate]);
    Client::of_server(&source.server).ok(eval("return 1", "2 job:1 job:2"));
    assert_says(&pins_in(&planning.interrupt().stdout()).concat(), "job:");
}

#[test]
fn a_lost_server_leaves_a_partial_plan_and_a_failure() {
    let server = Server::start(&[]).unwrap();
    let Planning(run) = Planning::start(&server, &[]);
    Client::of_server(&server).ok("MSETNX job:1 1 job:2 2");
    eventually("the progress shows", || run.log().contains(": 1 commands"));
    server.kill();
    assert_eq!(run.wait_for_exit().code(), Some(1));
    assert_eq!(pins_in(&run.stdout()), [r#"{name: job, prefixes: ["job:"]}"#]);
    assert_says(&run.log(), "the server closed the connection");
}

#[test]
fn a_monitor_that_falls_behind_is_given_up_before_the_server_evicts() {
    let server =
        Server::start(&["--maxmemory", "30mb", "--maxmemory-policy", "allkeys-lru"]).unwrap();
    let mut client = Client::of_server(&server);
    client.pipeline((0..1000).map(|number| format!("SET key:{number} x")));
    let relay = Relay::to(server.address());
    let Planning(run) = Planning::of(&relay.address().to_string(), &[]);
    relay.stall_if(|traffic| traffic.contains("flood"));
    let flood = format!("ECHO {}", "flood".repeat(20_000));
    eventually("plan gives up", || {
        client.ok(&*flood);
        std::thread::sleep(Duration::from_millis(10));
        client.ok("CLIENT LIST").text().lines().all(|it| !it.contains("flags=O"))
            || !run.is_running()
    });
    assert_eq!(run.wait_for_exit().code(), Some(1));
    assert_says(&run.log(), "bytes of output waiting");
    assert_eq!(client.call("DBSIZE"), 1000);
}
