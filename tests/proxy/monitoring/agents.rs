//! What monitoring agents ask for.

use crate::support::*;

/// Takes well over ARGV[1] milliseconds. A script cannot watch the clock, which stands still.
const SLOW: &str = "for i = 1, ARGV[1] * 1e6 do end";

fn section(client: &mut Client, name: &str) -> Vec<String> {
    client.ok(["INFO", name]).text().lines().skip(1).map(Into::into).collect()
}

#[test]
fn errorstats_are_the_errors_that_clients_got() {
    let both = Differential::with_config("clients: {allow_admin: true}");
    let mut pair = both.connect(Protocol::Resp2);
    pair.check_script("SET a text \n NONSENSE \n CONFIG RESETSTAT \n INFO errorstats");
    both.cluster.move_slot(slot_of("a"), 0);
    pair.check_script("GET a \n INCR a \n LPUSH a x \n SADD a x \n GET \n INFO errorstats");
    assert_eq!(pair.proxied.ok("INFO stats").field("total_error_replies").as_deref(), Some("4"));

    let client = &mut pair.proxied;
    let fail = |code: String| Command::new("EVAL").args(["return {err=ARGV[1]}", "0", &code]);
    client.pipeline((0..300).map(|n| fail(format!("CODE{n} text"))));
    client.call(fail("a:b=c,# text".into()));
    let lines = section(client, "errorstats");
    assert_eq!(lines.len(), 129);
    assert!(lines.contains(&"errorstat_OTHER:count=174".into()), "{lines:?}");
    assert!(lines.contains(&"errorstat_ERR:count=3".into()), "{lines:?}");
}

#[test]
fn histograms_and_percentiles_are_of_clients_requests() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "clients: {allow_admin: true}");
    for protocol in [Protocol::Resp2, Protocol::Resp3] {
        let mut client = proxy.client().speaking(protocol);
        client.ok("CONFIG RESETSTAT");
        assert_eq!(client.ok("LATENCY HISTOGRAM mget").pairs(), []);
        client.pipeline(["MGET a b c"; 5]);
        client.ok(["EVAL", SLOW, "1", "a", "10"]);
        let reply = client.ok("LATENCY HISTOGRAM MGET config nonsense");
        assert_eq!(matches!(reply, Value::Map(_)), protocol == Protocol::Resp3);
        let names = Vec::from_iter(reply.pairs().into_iter().map(|(name, _)| name));
        assert_eq!(names, ["config|resetstat", "mget"]);
        assert_eq!(reply.get("mget").get("calls"), 5);
        assert_eq!(reply.get("mget").get("histogram_usec").pairs().last().unwrap().1, 5);

        let eval = client.ok("INFO latencystats").field("latency_percentiles_usec_eval").unwrap();
        let median = eval.strip_prefix("p50=").unwrap().split(',').next().unwrap();
        assert!(median.parse::<f64>().unwrap() > 4_000.0, "{eval}");
        let mget = client.ok("INFO commandstats").field("cmdstat_mget").unwrap();
        assert!(mget.starts_with("calls=5,"), "{mget}");
    }
    proxy.wait_for_metric("slotmux_requests_total", &[("command", "mget")], 10);
}

#[test]
fn latency_events_are_those_of_all_masters() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    let proxy = Proxy::with_config(&cluster, "clients: {allow_admin: true}");
    let mut client = proxy.client();
    assert_eq!(client.ok("LATENCY LATEST").items().len(), 0);
    assert!(client.call("LATENCY GRAPH command").error().starts_with("ERR No samples"));
    client.ok("CONFIG SET latency-monitor-threshold 2");
    client.ok(["EVAL", SLOW, "1", "b", "20"]);
    client.ok(["EVAL", SLOW, "1", "c", "10"]);
    client.ok("CONFIG SET latency-monitor-threshold 0");
    let spikes = [0, 1, 2].map(|node| cluster.client(node).ok("LATENCY HISTORY command"));
    let longest = spikes.iter().flat_map(Value::items).map(|it| it.items()[1].integer()).max();
    for protocol in [Protocol::Resp2, Protocol::Resp3] {
        let mut client = proxy.client().speaking(protocol);
        let latest = client.ok("LATENCY LATEST");
        let rows = Vec::from_iter(latest.items().iter().filter(|row| row.items()[0] == "command"));
        assert_eq!(rows.len(), 1);
        assert_eq!(Some(rows[0].items()[3].integer()), longest);
        let history = client.ok("LATENCY HISTORY command");
        assert_eq!(history.items().iter().map(|it| it.items()[1].integer()).max(), longest);
        assert!(client.ok("LATENCY GRAPH command").text().starts_with("command - high"));
        assert!(client.ok("LATENCY DOCTOR").text().contains("command"));
    }
    assert_eq!(client.call("LATENCY RESET command nonsense"), 1);
    assert_eq!(client.ok("LATENCY HISTORY command").items().len(), 0);
}

#[test]
fn memory_stats_are_summed_in_a_servers_shape() {
    compare(|pair| {
        pair.check_script("SETRANGE a 5000000 x \n SETRANGE b 5000000 x \n SETRANGE c 5000000 x");
        let [actual, expected] =
            [&mut pair.proxied, &mut pair.oracle].map(|it| it.ok("MEMORY STATS"));
        assert!(actual.get("total.allocated").integer() > 15_000_000);
        for (name, value) in expected.pairs() {
            let kind = std::mem::discriminant(&actual.get(&name.text()));
            assert_eq!(kind, std::mem::discriminant(&value), "{name:?}");
        }
    });
}

#[test]
#[ignore = "needs Valkey 8.1"]
fn the_command_log_of_slow_commands_is_the_slowlog_on_valkey_9() {
    Differential::with_config("clients: {slowlog_threshold: 5ms}").compare(|pair| {
        pair.check_script(
            "COMMANDLOG LEN large-request \n COMMANDLOG LEN other \n COMMANDLOG GET -2 slow",
        );
        let client = &mut pair.proxied;
        client.ok(["EVAL", SLOW, "1", "a", "10"]);
        assert!(client.ok("COMMANDLOG LEN slow").integer() > 0);
        let has_script =
            |log: Value| log.items().iter().any(|it| it.items()[3].items()[0] == "EVAL");
        assert!(has_script(client.ok("COMMANDLOG GET -1 SLOW")));
        assert_eq!(client.call("COMMANDLOG RESET slow"), "OK");
        assert!(!has_script(client.ok("SLOWLOG GET")));
    });
}
