//! Planning from saved output of `redis-cli monitor`.

use super::*;

const CAPTURE: &str = r#"OK
1700000000.000001 [0 10.0.0.7:5000] "watch" "cart:1"
1700000000.000002 [0 [::1]:6000] "multi"
1700000000.000003 [0 10.0.0.7:5000] "multi"
1700000000.000004 [0 [::1]:6000] "incr" "free:1"
1700000000.000004 [0 [::1]:6000] "incr" "other:1"
1700000000.000005 [0 [::1]:6000] "exec"
1700000000.000006 [0 10.0.0.7:5000] "set" "cart:2" "hunter2"
1700000000.000007 [0 10.0.0.7:5000] "exec"
1700000001.000000 [3 unix:/run/redis.sock] "evalsha" "00" "1" "\xe5\x95\x86:\"q\":17:wait"
1700000001.000001 [3 lua] "rpush" "\xe5\x95\x86:\"q\":17:active" "hunter2"
"#;

fn plan(capture: impl AsRef<[u8]>, code: i32) -> Slotmux {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, capture).unwrap();
    let run = Launcher::new().args(["plan", "--capture"]).args([file.path()]).run();
    assert_eq!(run.wait_for_exit().code(), Some(code));
    run
}

#[test]
fn many_accounts_get_atomic_and_a_queue_that_all_jobs_pass_keeps_its_pin() {
    let script = |first: &str, second: &str| {
        format!(
            r#"1700000000.0 [0 10.0.0.7:5000] "evalsha" "00" "2" "{first}" "{second}"
1700000000.0 [0 lua] "incr" "{first}"
1700000000.0 [0 lua] "incr" "{second}"
"#
        )
    };
    let mut random = fastrand::Rng::with_seed(1);
    let mut account = || format!("account:{}", random.u32(1000..2000));
    let transfers = String::from_iter((0..2000).map(|_| script(&account(), &account())));
    let jobs = String::from_iter((0..2000).map(|id| script("rq:queue", &format!("rq:job:{id}"))));
    let run = plan(transfers + &jobs, 0);
    assert_says(&run.stdout(), "  atomic:\n    # EVALSHA used keys such as account:");
    let entries = [r#"{prefixes: ["account:"]}"#, r#"{name: rq, prefixes: ["rq:"]}"#];
    assert_eq!(pins_in(&run.stdout()), entries);
    assert_says(&run.log(), r#"in its place, {prefixes: ["rq:"]} in keyspace.atomic"#);

    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, &run.stdout());
    proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
    assert_eq!(proxy.client().ok("MSETNX account:1 1 account:2 2"), 1);
}

#[test]
fn a_capture_reads_the_same_however_it_was_saved() {
    let clean = plan(CAPTURE, 0);
    let pins = [
        r#"{name: cart, prefixes: ["cart:"]}"#,
        r#"{name: db3, database: 3, groups: ["商:\"q\":*:"]}"#,
    ];
    assert_eq!(pins_in(&clean.stdout()), pins);
    assert_says(&clean.log(), "from [::1]:6000");
    Proxy::with_config(&Cluster::start(), &clean.stdout());

    let windows = format!("\u{feff}{}", CAPTURE.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [windows.as_bytes(), &utf16, CAPTURE.trim_end().as_bytes()] {
        assert_eq!(plan(saved, 0).output(), clean.output());
    }
}

#[test]
fn lines_that_cannot_be_read_are_counted_and_named_but_not_shown() {
    let run = plan(
        format!("hunter2\n{CAPTURE}1700000002.0 [0 10.0.0.7:5000] \"set\" \"a\" \"hunter2"),
        0,
    );
    assert_says(&run.log(), "Could not read 2 lines: line 1, line 13.");
    assert_eq!(pins_in(&run.stdout()).len(), 2);
    assert!(!run.output().contains("hunter2"));
    assert_says(&plan("a\nb\n", 1).log(), "no line of it is a command");
}

#[test]
fn a_key_cannot_break_out_of_its_comment() {
    let run = plan(r#"1.0 [0 a:1] "msetnx" "k:\nworkers: x\xe2\x80\xa8\xff" "1" "k:\r*" "2""#, 0);
    assert_eq!(pins_in(&run.stdout()), [r#"{name: k, prefixes: ["k:"]}"#]);
    Proxy::with_config(&Cluster::start(), &run.stdout());
}
