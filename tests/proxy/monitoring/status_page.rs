//! The status page in a real browser.

use std::process;

use tempfile::TempDir;

use super::load::{HOT_KEY, with_loaded_proxy};
use crate::support::*;

/// The page's markup after its script has refreshed it a few times.
fn rendered(proxy: &Proxy) -> String {
    let profile = TempDir::new().unwrap();
    let mut chromium = process::Command::new("chromium");
    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
    chromium.args(["--disable-background-networking", "--disable-component-update"]);
    chromium.args(["--disable-sync", "--virtual-time-budget=5000", "--dump-dom"]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    // SAFETY: geteuid has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    run_program(chromium.arg(format!("http://{}/", proxy.admin_address())), b"")
}

/// The markup from an element to the end of its section.
fn part<'a>(page: &'a str, id: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!("id=\"{id}\"")).expect(id);
    rest.split("</section>").next().unwrap()
}

#[test]
#[ignore = "needs chromium"]
fn the_page_shows_the_cluster_and_keeps_a_key_name_as_text() {
    with_loaded_proxy(|cluster, proxy| {
        let page = wait_for("the page shows the hot key's copies", || {
            let page = rendered(proxy);
            assert!(page.contains(">Serving<"), "{page}");
            part(&page, "hot-keys").contains("class=\"nodes\"").then_some(page)
        });
        let as_text = HOT_KEY.as_bytes().escape_ascii().to_string();
        let as_text = as_text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        assert!(part(&page, "hot-keys").contains(&format!("<code>{as_text}</code>")), "{page}");
        assert!(!page.contains("<img") && page.contains("<title>slotmux status</title>"), "{page}");

        assert_eq!(part(&page, "slot-map").matches("<path").count(), 3, "{page}");
        for node in cluster.running_nodes() {
            assert!(part(&page, "shards").contains(&cluster.address(node).to_string()), "{page}");
        }
        for (id, text) in [
            ("large-replies", "<code>large</code>"),
            ("cross-slot", "SUNION"),
            ("cross-slot", "MSETNX"),
            ("events", "the cluster is up"),
        ] {
            assert!(part(&page, id).contains(text), "{text} in {page}");
        }
        assert!(!page.contains("NaN") && !page.contains("undefined"), "{page}");
    });
}

#[test]
#[ignore = "needs chromium"]
fn the_page_says_why_the_cluster_is_out_of_reach() {
    let closed = Port::reserve().unwrap();
    let proxy = Launcher::new().seed(closed.address()).spawn();
    eventually("the proxy has tried", || proxy.http_get("/readyz").body.contains("cannot reach"));
    let page = rendered(&proxy);
    assert!(part(&page, "state").contains("badge bad\">cannot reach the cluster"), "{page}");
}

#[test]
fn the_page_may_load_nothing_from_elsewhere() {
    let cluster = Cluster::start();
    let page = Proxy::start(&cluster).http_get("/");
    assert!(page.head.contains("content-security-policy: default-src 'none';"), "{}", page.head);
    assert!(!page.body.contains("//"), "{}", page.body);
}
