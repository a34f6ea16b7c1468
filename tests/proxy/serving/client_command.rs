//! CLIENT is about the proxy's own clients, on whichever worker they are.

use crate::support::*;

fn listed_ids(client: &mut Client, command: &str) -> Vec<i64> {
    let list = client.ok(command).text();
    let id_of = |line: &str| line.split(' ').next()?.strip_prefix("id=")?.parse().ok();
    let mut ids: Vec<i64> = list.lines().map(|line| id_of(line).unwrap()).collect();
    ids.sort();
    ids
}

#[test]
fn names_and_mistakes() {
    compare(|pair| {
        pair.check_script("CLIENT GETNAME \n CLIENT SETNAME worker \n client getname");
        pair.check(["CLIENT", "SETNAME", "two words"]);
        pair.check("CLIENT GETNAME");
        pair.check(["CLIENT", "SETNAME", ""]);
        pair.check_script(
            "CLIENT GETNAME
             CLIENT
             CLIENT NONSENSE
             CLIENT SETNAME
             CLIENT ID now
             CLIENT REPLY MAYBE
             CLIENT LIST TYPE nonsense
             CLIENT LIST TYPE pubsub
             CLIENT KILL 127.0.0.1:1
             CLIENT KILL ID 999999
             CLIENT KILL ID 0
             CLIENT KILL NONSENSE 1",
        );
        // Valkey 9 calls it a syntax error.
        assert_eq!(pair.proxied.call("CLIENT LIST ID first").error(), "ERR Invalid client ID");
    });
}

#[test]
fn a_name_belongs_to_one_client() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut named = proxy.client();
    named.ok("CLIENT SETNAME worker");
    assert!(proxy.client().call("CLIENT GETNAME").is_nil());
    assert_eq!(named.call("CLIENT GETNAME"), "worker");
}

#[test]
fn info_describes_the_connection() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    for (protocol, version) in Protocol::BOTH.into_iter().zip(["2", "3"]) {
        let mut client = proxy.client().speaking(protocol);
        client.ok("CLIENT SETNAME worker");
        client.ok("CLIENT SETINFO LIB-NAME handmade");
        client.ok("CLIENT SETINFO lib-ver 1.2");
        assert!(client.call("CLIENT SETINFO COLOUR red").is_error());
        let info = client.call("CLIENT INFO");
        for (name, expected) in [
            ("id", client.call("CLIENT ID").integer().to_string().as_str()),
            ("addr", &client.local_address().to_string()),
            ("laddr", &proxy.address().to_string()),
            ("name", "worker"),
            ("db", "0"),
            ("resp", version),
            ("lib-name", "handmade"),
            ("lib-ver", "1.2"),
        ] {
            assert_eq!(info.field(name).as_deref(), Some(expected), "{name} in {info:?}");
        }
    }
}

#[test]
fn list_shows_the_clients_of_every_worker() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(3).start();
    let (mut clients, mut ids) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        let mut client = proxy.client();
        ids.push(client.call("CLIENT ID").integer());
        clients.push(client);
    }
    assert!(ids.is_sorted_by(|earlier, later| earlier < later), "{ids:?}");
    assert_eq!(listed_ids(&mut clients[0], "CLIENT LIST"), ids);
    assert_eq!(listed_ids(&mut clients[0], "CLIENT LIST TYPE normal"), ids);
    let chosen = format!("CLIENT LIST ID {} {}", ids[1], ids[2]);
    assert_eq!(listed_ids(&mut clients[0], &chosen), ids[1..3]);

    clients[1].ok("CLIENT SETNAME second");
    assert!(clients[0].call("CLIENT LIST").text().contains(" name=second "));
    clients.truncate(1);
    eventually("those who left are gone", || {
        listed_ids(&mut clients[0], "CLIENT LIST") == ids[..1]
    });
}

#[test]
fn kill_closes_the_chosen_clients_only() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let [mut killer, mut by_id, mut by_address, mut old_form, mut last] = [(); 5].map(|()| {
        let mut client = proxy.client();
        client.ok("PING");
        client
    });
    let id = by_id.call("CLIENT ID").integer();
    assert_eq!(killer.call(format!("CLIENT KILL ID {id}")), 1);
    assert_eq!(killer.call(format!("CLIENT KILL ADDR {}", by_address.local_address())), 1);
    assert_eq!(killer.call(format!("CLIENT KILL {}", old_form.local_address())), "OK");
    for victim in [&mut by_id, &mut by_address, &mut old_form] {
        assert!(victim.replies_until_closed().is_empty());
    }
    assert_eq!(last.call("PING"), "PONG");

    assert_eq!(killer.call("CLIENT KILL TYPE normal"), 1, "the caller is skipped");
    assert!(last.replies_until_closed().is_empty());
    killer.send("CLIENT KILL TYPE normal SKIPME no");
    assert_eq!(killer.replies_until_closed(), [1]);
}

#[test]
fn reply_off_and_skip_silence_replies_but_run_the_commands() {
    compare(|pair| {
        let skip = b"CLIENT REPLY SKIP\r\nINCR a\r\nINCR a\r\n";
        assert_eq!(pair.check_raw(skip, 1), [2]);
        let off = b"GET a\r\nCLIENT REPLY OFF\r\nMSET a 5 b 6\r\nNONSENSE\r\nPING\r\nDBSIZE\r\n\
                    CLIENT REPLY SKIP\r\nINCR c\r\nINCR c\r\nCLIENT REPLY ON\r\nMGET a b c\r\n";
        assert_eq!(pair.check_raw(off, 3)[2].texts(), ["5", "6", "2"]);
        pair.check_raw(b"CLIENT REPLY OFF\r\nRESET\r\nECHO heard\r\n", 2);
        pair.check_raw(b"CLIENT REPLY SKIP\r\nRESET\r\nECHO heard\r\n", 1);
    });
}
