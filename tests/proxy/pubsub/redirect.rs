//! CLIENT TRACKING with REDIRECT and NOLOOP.

use super::*;

const CHANNEL: &str = "__redis__:invalidate";

/// With two workers, connections that are made one after the other are on different ones.
fn on_two_workers() -> Differential {
    let cluster = Cluster::start();
    Differential::new(Proxy::launcher(&cluster).workers(2).start(), cluster)
}

/// Returns the target's id on the proxy.
fn redirect(reader: &mut Pair, target: &mut Pair, options: &str) -> i64 {
    let turn_on = |reader: &mut Client, target: &mut Client| {
        let id = target.ok("CLIENT ID").integer();
        reader.ok(format!("CLIENT TRACKING ON REDIRECT {id} {options}").trim_end());
        assert_eq!(reader.ok("CLIENT GETREDIR"), id);
        id
    };
    turn_on(&mut reader.oracle, &mut target.oracle);
    turn_on(&mut reader.proxied, &mut target.proxied)
}

fn check_state(reader: &mut Pair) {
    let state = |client: &mut Client| {
        let (info, line) = (client.ok("CLIENT TRACKINGINFO"), client.ok("CLIENT INFO").text());
        assert!(line.contains(&format!(" redir={} ", info.get("redirect").integer())), "{line}");
        let flags = line.split(' ').find(|field| field.starts_with("flags=")).map(String::from);
        (info.get("flags"), info.get("prefixes"), flags)
    };
    assert_eq!(state(&mut reader.proxied), state(&mut reader.oracle));
}

#[test]
fn bad_redirections_get_the_servers_errors() {
    compare_script(
        "CLIENT TRACKING ON REDIRECT \n CLIENT TRACKING ON REDIRECT x \n CLIENT TRACKING ON REDIRECT 0
         CLIENT TRACKING ON REDIRECT -1 \n CLIENT TRACKING OFF REDIRECT 987654321 \n CLIENT GETREDIR
         CLIENT TRACKING ON NOLOOP \n CLIENT TRACKINGINFO \n CLIENT TRACKING ON \n CLIENT TRACKINGINFO",
    );
}

#[test]
fn each_mode_redirects_between_any_protocols_and_workers() {
    let both = on_two_workers();
    let mut writer = both.connect(Protocol::Resp2);
    let protocols = Protocol::BOTH.map(|it| Protocol::BOTH.map(|other| (it, other)));
    for (db, (of_reader, of_target)) in protocols.into_iter().flatten().enumerate() {
        writer.check(format!("SELECT {db}"));
        for options in ["", "OPTIN", "OPTOUT NOLOOP", "BCAST PREFIX c: NOLOOP"] {
            let (mut reader, mut target) = (both.connect(of_reader), both.connect(of_target));
            redirect(&mut reader, &mut target, options);
            check_state(&mut reader);
            check_frames(&mut target, ["SUBSCRIBE", CHANNEL], 1);
            reader.check(format!("SELECT {db}"));
            for key in ["c:{a}", "c:{b}"] {
                reader.check_pipeline(["CLIENT CACHING YES", &format!("GET {key}")]);
                writer.check_script(&format!("SET unread 1 \n SET {key} 1"));
                target.check_push();
            }
            reader.check("CLIENT TRACKING OFF");
            check_frames(&mut target, "UNSUBSCRIBE", 1);
        }
    }
}

#[test]
fn a_flush_and_a_lost_connection_reach_a_resp2_target() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut target) = (proxy.client(), proxy.client());
    reader.ok(format!("CLIENT TRACKING ON REDIRECT {}", target.ok("CLIENT ID").integer()));
    subscribe(&mut target, &format!("SUBSCRIBE {CHANNEL}"));
    reader.ok("GET a");
    cluster.client(2).ok("FLUSHALL");
    assert_eq!(next_line(&mut target), format!("message {CHANNEL} nil"));

    reader.ok("GET a");
    let clients = cluster.client(2).ok("CLIENT LIST").text();
    let receiver =
        clients.split(' ').filter_map(|it| it.strip_prefix("redir=")).find(|id| *id != "-1");
    cluster.client(2).ok(["CLIENT", "KILL", "ID", receiver.unwrap()]);
    assert_eq!(next_line(&mut target), format!("message {CHANNEL} nil"));
    reader.ok("GET a");
    cluster.client(2).ok("SET a 1");
    assert_eq!(next_line(&mut target), format!("message {CHANNEL} a"));
}

#[test]
fn a_target_that_has_gone_is_reported() {
    let both = on_two_workers();
    let (mut reader, mut target) = (both.connect(Protocol::Resp3), both.connect(Protocol::Resp2));
    let id = redirect(&mut reader, &mut target, "");
    drop(target);
    for client in [&mut reader.oracle, &mut reader.proxied] {
        let id = client.ok("CLIENT GETREDIR").integer();
        eventually("it has gone", || client.ok(format!("CLIENT LIST ID {id}")).text().is_empty());
    }
    reader.check_script("GET a \n SET a 1");
    assert_eq!(next_line(&mut reader.proxied), format!("tracking-redir-broken {id}"));
    check_state(&mut reader);
}

#[test]
fn a_redirected_invalidation_waits_for_the_reply_that_it_invalidates() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(0);
    let proxy = Proxy::start(&cluster);
    let (mut reader, mut target) = (proxy.client(), proxy.client().speaking(Protocol::Resp3));
    reader.ok(format!("CLIENT TRACKING ON REDIRECT {}", target.ok("CLIENT ID").integer()));
    reader.ok("GET b");
    relay.stall();
    reader.send_all(["GET b", "GET a"]);
    eventually("the key has been read", || cluster.calls_on(2, "get") == 1);
    cluster.client(2).ok("SET a 1");
    assert!(target.is_silent_for(Duration::from_millis(200)));
    relay.resume();
    assert!(reader.replies(2)[1].is_nil());
    assert_eq!(next_line(&mut target), "invalidate a");
}
