//! Cluster users gain nothing from subscriptions that are shared.

use super::*;

fn with_users() -> (Cluster, Proxy) {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER ann on >secret +@all ~* &*");
    cluster.on_every_node("ACL SETUSER bob on >secret +@all ~* resetchannels &news.* &weather");
    let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
    (cluster, proxy)
}

fn log_in(proxy: &Proxy, user: &str) -> Client {
    let mut client = proxy.client();
    client.ok(["AUTH", user, "secret"]);
    client
}

#[test]
fn a_user_cannot_join_what_another_has_subscribed_to() {
    let (_cluster, proxy) = with_users();
    let (mut ann, mut bob) = (log_in(&proxy, "ann"), log_in(&proxy, "bob"));
    for command in [
        "SUBSCRIBE news.1 private",
        "PSUBSCRIBE *",
        "SSUBSCRIBE private",
        "SUBSCRIBE __keyspace@0__:a",
    ] {
        subscribe(&mut ann, command);
        assert!(bob.call(command).error().starts_with("NOPERM"), "{command}");
    }
    assert!(bob.call("PUBLISH private x").error().starts_with("NOPERM"));
    let mut hasty = log_in(&proxy, "bob");
    hasty.send_all(["SUBSCRIBE private", "UNSUBSCRIBE private"]);
    assert!(hasty.replies_until_closed()[0].error().starts_with("NOPERM"));

    subscribe(&mut bob, "PSUBSCRIBE news.*");
    let mut publisher = log_in(&proxy, "ann");
    publisher.pipeline(["PUBLISH private x", "PUBLISH news.1 y"]);
    assert_eq!(next_line(&mut bob), "pmessage news.* news.1 y");
}

#[test]
fn a_subscriber_is_dropped_with_its_channel_or_its_user() {
    let (cluster, proxy) = with_users();
    let (mut news, mut weather) = (log_in(&proxy, "bob"), log_in(&proxy, "bob"));
    subscribe(&mut news, "SUBSCRIBE news.1 news.2");
    subscribe(&mut weather, "SUBSCRIBE weather");

    cluster.on_every_node("ACL SETUSER bob resetchannels &news.1 &weather");
    assert!(news.replies_until_closed().is_empty());
    assert_eq!(log_in(&proxy, "ann").ok("PUBLISH weather fine"), 1);
    assert_eq!(next_line(&mut weather), "message weather fine");

    cluster.on_every_node("ACL DELUSER bob");
    assert!(weather.replies_until_closed().is_empty());
}

#[test]
fn what_the_proxys_own_user_is_denied_is_an_error_and_not_silence() {
    let cluster = Cluster::start();
    cluster.on_every_node(
        "ACL SETUSER proxy on >secret +@all -client|tracking ~* resetchannels &open",
    );
    let proxy = Proxy::with_config(&cluster, "cluster: {username: proxy, password: secret}");
    let mut client = proxy.client().speaking(Protocol::Resp3);
    for command in
        ["SUBSCRIBE open closed", "SUBSCRIBE __keyspace@0__:a", "CLIENT TRACKING ON BCAST"]
    {
        assert!(client.call(command).error().contains("NOPERM"), "{command}");
    }
    assert!(client.call("CLIENT TRACKING ON").error().contains("refuses CLIENT TRACKING"));
    client.send("SUBSCRIBE open");
    assert_eq!(next_line(&mut client), "subscribe open 1");
}
