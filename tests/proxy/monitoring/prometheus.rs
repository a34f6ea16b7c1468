//! The metrics, against the manual, the dashboards, the alert rules and a real Prometheus.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, process};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value as Json, json};
use slotmux::demo::Process;
use tempfile::TempDir;

use super::load::with_loaded_proxy;
use crate::support::*;

const DASHBOARDS: [&str; 3] = ["proxy", "hot-keys", "cluster"];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

fn dashboard(name: &str) -> Json {
    serde_json::from_str(&read(&format!("dashboards/{name}.json"))).unwrap()
}

fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn words_starting_with(prefix: &str, text: &str) -> BTreeSet<String> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with(prefix)).map(String::from).collect()
}

/// The names of the metrics in a text. A histogram's buckets count as the histogram.
fn metrics_in(text: &str) -> BTreeSet<String> {
    let names = words_starting_with("slotmux_", text).into_iter();
    names.map(|name| name.trim_end_matches("_bucket").to_owned()).collect()
}

#[test]
fn the_manual_lists_every_metric_and_the_alerts_use_no_other() {
    with_loaded_proxy(|_, proxy| {
        let manual = metrics_in(&read("docs/operations.md"));
        let served = wait_for("the replica's lag is known", || {
            let page = proxy.http_get("/metrics").body;
            let types: Vec<_> = page.lines().filter(|line| line.starts_with("# TYPE")).collect();
            page.contains("replication_lag_bytes").then(|| metrics_in(&types.join("\n")))
        });
        let none = Vec::<&String>::new();
        assert_eq!(Vec::from_iter(served.difference(&manual)), none, "not in docs/operations.md");
        assert_eq!(Vec::from_iter(manual.difference(&served)), none, "documented but not served");
        let alerts = metrics_in(&read("dashboards/alerts.yaml"));
        assert_eq!(Vec::from_iter(alerts.difference(&served)), none, "alerts use these");
    });
}

#[test]
fn every_alert_has_a_unit_test_and_is_in_the_manual() {
    let alerts = |path| words_starting_with("Slotmux", &read(path));
    assert_eq!(alerts("dashboards/alerts.yaml"), alerts("dashboards/alerts_test.yaml"));
    assert_eq!(alerts("dashboards/alerts.yaml"), alerts("docs/operations.md"));
}

#[test]
fn every_panel_follows_the_data_source_and_instance_variables() {
    for dashboard in DASHBOARDS.map(dashboard) {
        let variables = items(&dashboard["templating"]["list"]).iter().map(|it| &it["name"]);
        assert_eq!(Vec::from_iter(variables), ["datasource", "job", "instance"]);
        for panel in items(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row") {
            assert_eq!(panel["datasource"]["uid"], "${datasource}", "{panel}");
            assert!(!items(&panel["targets"]).is_empty(), "{panel}");
            for target in items(&panel["targets"]) {
                assert!(target["expr"].as_str().unwrap().contains("$instance"), "{panel}");
            }
        }
    }
}

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_pass_their_unit_tests() {
    let mut promtool = process::Command::new("promtool");
    promtool.args(["test", "rules"]).arg(in_repository("dashboards/alerts_test.yaml"));
    assert!(run_program(&mut promtool, b"").contains("SUCCESS"));
}

#[test]
#[ignore = "needs prometheus and promtool"]
fn the_metrics_are_conventional_and_every_panel_has_data() {
    with_loaded_proxy(|_, proxy| {
        let prometheus = Prometheus::scraping(proxy);
        for dashboard in DASHBOARDS.map(dashboard) {
            for target in items(&dashboard["panels"]).iter().flat_map(|it| items(&it["targets"])) {
                let query = (target["expr"].as_str().unwrap())
                    .replace("$job", "proxies")
                    .replace("$instance", &proxy.admin_address().to_string())
                    .replace("$__rate_interval", "1m");
                eventually(&format!("{query} has data"), || prometheus.has_data(&query));
            }
        }
        let mut promtool = process::Command::new("promtool");
        let page = proxy.http_get("/metrics").body;
        assert_eq!(run_program(promtool.args(["check", "metrics"]), page.as_bytes()), "");
    });
}

struct Prometheus {
    _process: Process,
    port: Port,
    _directory: TempDir,
}

impl Prometheus {
    fn scraping(proxy: &Proxy) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), Port::reserve().unwrap());
        let settings = json!({
            "global": {"scrape_interval": "1s"},
            "rule_files": [in_repository("dashboards/alerts.yaml")],
            "scrape_configs": [
                {"job_name": "proxies", "static_configs": [{"targets": [proxy.admin_address()]}]},
            ],
        });
        fs::write(directory.path().join("prometheus.yml"), settings.to_string()).unwrap();
        let mut command = process::Command::new("prometheus");
        command.current_dir(&directory).arg(format!("--web.listen-address={}", port.address()));
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=error",
        ]);
        Self { _process: Process::spawn(command).expect("prometheus"), port, _directory: directory }
    }

    /// Whether the query gives at least one number. An invalid one panics.
    fn has_data(&self, query: &str) -> bool {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        match http_get(self.port.address(), &path) {
            // It is still starting.
            Err(_) | Ok(HttpResponse { status: 503, .. }) => false,
            Ok(response) => {
                assert_eq!(response.status, 200, "{query}: {}", response.body);
                let answer: Json = serde_json::from_str(&response.body).unwrap();
                items(&answer["data"]["result"]).iter().any(|series| series["value"][1] != "NaN")
            }
        }
    }
}
