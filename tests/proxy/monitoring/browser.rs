//! A headless Chromium that shows one proxy's status page, driven by its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process;
use std::time::Instant;

use serde_json::{Value as Json, json};
use slotmux::demo::Process;
use tempfile::TempDir;

use crate::support::*;

pub struct Page {
    pipe: BufReader<UnixStream>,
    /// Null until the tab is attached.
    session: Json,
    _browser: Process,
    _profile: TempDir,
}

impl Page {
    pub fn of(proxy: &Proxy) -> Self {
        let (profile, (pipe, theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        pipe.set_read_timeout(Some(PATIENCE)).unwrap();
        // Chromium reads commands from descriptor 3, and answers on 4.
        let mut chromium = process::Command::new("sh");
        chromium.args(["-c", "exec chromium \"$@\" 3<&1 4>&1 >/dev/null 2>&1", "chromium"]);
        chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
        chromium.args(["--disable-background-networking", "--disable-component-update"]);
        chromium.args(["--disable-sync", "--remote-debugging-pipe"]);
        chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // SAFETY: geteuid has no preconditions.
        if unsafe { libc::geteuid() } == 0 {
            chromium.arg("--no-sandbox");
        }
        chromium.arg(format!("--user-data-dir={}", profile.path().display()));
        chromium.arg("about:blank").stdout(OwnedFd::from(theirs));
        let (pipe, _browser) = (BufReader::new(pipe), Process::spawn(chromium).unwrap());
        let mut page = Self { pipe, session: Json::Null, _browser, _profile: profile };

        let tab = page.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        page.session = page.call("Target.attachToTarget", attach)["sessionId"].take();
        page.set_width(1280);
        page.call("Page.navigate", json!({"url": format!("http://{}/", proxy.admin_address())}));
        page
    }

    pub fn set_width(&mut self, width: u32) {
        let screen =
            json!({"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Json {
        let question = json!({"expression": script, "returnByValue": true});
        let mut answer = self.call("Runtime.evaluate", question);
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    /// The text of all elements that match, one on each line.
    pub fn text(&mut self, selector: &str) -> String {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        self.eval(&format!("{all}.map(it => it.textContent).join('\\n')")).as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, text: &str) {
        let began = Instant::now();
        eventually(&format!("{selector} has {text:?}"), || {
            if began.elapsed() > PATIENCE.mul_f32(0.99) {
                eprintln!("{}", self.eval("document.body.innerText"));
            }
            self.text(selector).contains(text)
        });
    }

    /// Waits for a state, `good`, `warn` or `bad`, and for a cause of that level.
    #[track_caller]
    pub fn wait_for_cause(&mut self, level: &str, text: &str) {
        self.wait_for(&format!("body:has(#state .{level}) #causes .{level}"), text);
    }

    fn call(&mut self, method: &str, params: Json) -> Json {
        let mut message = json!({"id": 1, "method": method, "params": params});
        if !self.session.is_null() {
            message["sessionId"] = self.session.clone();
        }
        self.pipe.get_mut().write_all(format!("{message}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).unwrap();
            assert!(bytes.pop().is_some(), "chromium has ended, or is not installed");
            let mut answer: Json = serde_json::from_slice(&bytes).unwrap();
            // The others are events.
            if answer["id"] == 1 {
                assert!(answer["error"].is_null(), "{message}: {answer}");
                return answer["result"].take();
            }
        }
    }
}
