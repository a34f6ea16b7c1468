//! What reaches standard error.

use super::*;

#[test]
fn a_healthy_run_logs_only_its_start_and_its_end() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "{cluster: {refresh: 10ms}, clients: {max: 100}}");
    for _ in 0..20 {
        proxy.client().pipeline(["MSET a x b 2 c 3", "INCR a", "nonsense"]);
    }
    eventually("the topology has been read again", || {
        proxy.metric("slotmux_topology_refreshes_total", &[]) >= 3.0
    });
    proxy.signal(libc::SIGTERM);
    proxy.wait_for_exit();
    let log = proxy.log();
    let expected = [&proxy.address().to_string(), "the cluster is up", "stopping", "stopped"];
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    assert!(log.lines().zip(expected).all(|(line, text)| line.contains(text)), "{log}");
}

#[test]
fn text_from_outside_stays_on_its_line_in_either_format() {
    let dead = Port::reserve().unwrap();
    for format in ["text", "json"] {
        let launcher = Launcher::new().seed(dead.address()).env("SLOTMUX_LOG_FORMAT", format);
        let proxy = launcher.config("").spawn();
        reload(&proxy, r#"clients: {password_file: "a\nforged \"\e[2J"}"#);
        let line = logged(&proxy, "forged");
        assert!(line.contains("keeping the old settings") && !line.contains('\x1b'), "{line}");
        if format == "json" {
            let event: serde_json::Value = serde_json::from_str(&line).unwrap();
            assert_eq!(event["level"], "ERROR");
            assert!(event["message"].as_str().unwrap().contains("a\nforged \"\x1b[2J"));
            assert!(event["timestamp"].is_string());
        }
    }
}

#[test]
fn a_flood_is_summarised_with_its_count_and_hides_nothing_else() {
    let dead = Port::reserve().unwrap();
    let proxy = Launcher::new().seed(dead.address()).config("clients: {max: 1}").spawn();
    let holder = proxy.client();
    for _ in 0..200 {
        assert!(proxy.client().reply().is_error());
    }
    reload(&proxy, "drain: never");
    logged(&proxy, "keeping the old settings");
    drop(holder);
    proxy.signal(libc::SIGTERM);
    proxy.wait_for_exit();

    let log = proxy.log();
    let lines = || log.lines().filter(|line| line.contains("clients.max is reached"));
    let stands_for = |line: &str| match line.split_once("left out ") {
        Some((_, rest)) => rest.split(' ').next().unwrap().parse().unwrap(),
        None => 1,
    };
    assert_eq!(lines().map(stands_for).sum::<u32>(), 200);
    assert!(lines().count() < 30, "{log}");
}
