//! From a standalone server into the cluster.

use super::*;

fn source(args: &[&str]) -> (Server, Client, String) {
    let server = Server::start(args).unwrap();
    let (client, address) = (Client::of_server(&server), server.address().to_string());
    (server, client, address)
}

#[test]
fn all_databases_arrive_under_their_stored_names_and_a_repeat_changes_nothing() {
    let cluster = Cluster::start();
    let (_server, mut client, address) = source(&[]);
    for db in ["0", "1", "2"] {
        client.ok(["SELECT", db]);
        client.pipeline(samples());
    }
    client.ok("SELECT 15");
    client.pipeline((0..2500).map(|n| format!("SET key:{n} {n}")));
    let changes = |client: &mut Client| client.ok("INFO").field("rdb_changes_since_last_save");
    let (before, total) = (changes(&mut client), 3 * SAMPLE_KEYS + 2500);

    let plan = run(&cluster, PINS, &["import", &address], 0);
    assert_says(&plan, &format!("Would copy: {total} keys"));
    assert_eq!(stored_names(&cluster), [""; 0]);

    let import = || run(&cluster, PINS, &["import", &address, "--apply"], 0);
    assert_eq!(import(), format!("Copied: {total} keys\n"));
    assert_eq!(import(), format!("Already there with the same value: {total} keys\n"));
    assert_eq!(stored_names(&cluster).len(), total);
    assert_eq!(changes(&mut client), before);

    let proxy = Proxy::with_config(&cluster, PINS);
    let mut client = proxy.client();
    for db in ["0", "1", "2"] {
        client.ok(["SELECT", db]);
        assert_has_samples(&mut client);
    }
    assert_eq!(client.pipeline(["SELECT 15", "GET key:2499"])[1], "2499");
}

#[test]
fn keys_that_cannot_be_copied_are_named_and_the_rest_are_copied() {
    let cluster = Cluster::start();
    cluster.on_every_node("CONFIG SET proto-max-bulk-len 1mb");
    cluster.client_for("a").ok("SET a theirs");
    let (_server, mut client, address) = source(&["--rdbcompression", "no"]);
    client.pipeline(["SET a ours", "SET b 1", "SET x__slotmux:y 1", "SETRANGE large 2000000 x"]);

    let output = run(&cluster, NO_PINS, &["import", &address, "--apply"], 1);
    for line in [
        "Copied: 1 key\n",
        "both kept: 1 key\n  \"a\" in database 0",
        "reserved: 1 key\n  \"x__slotmux:y\"",
        "proto-max-bulk-len: 1 key\n  \"large\"",
    ] {
        assert_says(&output, line);
    }
    assert_eq!(cluster.client_for("a").call("GET a"), "theirs");
    assert_eq!(stored_names(&cluster), ["a", "b"]);
}

#[test]
fn a_database_that_the_proxy_lacks_stops_it_before_it_starts() {
    let cluster = Cluster::start();
    let (_server, mut client, address) = source(&[]);
    client.pipeline(["SET a 1", "SELECT 9", "SET b 1"]);
    let settings = "keyspace: {databases: 4}";
    assert_says(&run(&cluster, settings, &["import", &address, "--apply"], 1), "database 9");
    assert_eq!(stored_names(&cluster), [""; 0]);

    run(&cluster, settings, &["import", &address, "--apply", "--database", "0"], 0);
    assert_eq!(stored_names(&cluster), ["a"]);
}

#[test]
fn the_documented_rights_are_enough_and_the_record_of_a_switch_is_passed_over() {
    let cluster = Cluster::start();
    let (_server, mut client, address) = source(&[]);
    client.pipeline(samples());
    client.pipeline(["SELECT 15", "HSET __slotmux:keyspace:{05cc}switch serial 1"]);
    client.ok("ACL SETUSER reader on >pw ~* +hello +info +select +scan +dump +pttl");
    cluster.on_every_node(
        "ACL SETUSER writer on >pw ~* +hello +ping +info +command +cluster|info +cluster|nodes \
         +cluster|slots +cluster|myid +exists +restore +eval +dump +type +unlink +hgetall +hget \
         +hlen +scard +sintercard +dbsize +scan +pttl +time +zrange",
    );
    let settings = |pins| {
        format!(
            "{{keyspace: {{databases: 4, pins: {pins}}}, cluster: {{username: writer, password: pw}}}}"
        )
    };
    let url = format!("redis://reader:pw@{address}");
    for result in ["Copied", "Already there with the same value"] {
        let output = run(&cluster, &settings("[]"), &["import", &url, "--apply"], 0);
        assert_eq!(output, format!("{result}: {SAMPLE_KEYS} keys\n"));
    }
    let pinned = settings("[{name: jobs, prefixes: ['job:']}]");
    let output = run(&cluster, &pinned, &["remap", "--apply"], 0);
    assert_eq!(output, format!("Moved: {SAMPLE_KEYS} keys\n"));
    assert_has_samples(&mut Proxy::with_config(&cluster, PINS).client());
}

#[test]
fn the_password_comes_from_the_url_or_a_file_and_is_never_shown() {
    let cluster = Cluster::start();
    let (server, mut client, address) = source(&["--requirepass", "hunter2"]);
    client.ok("SET a 1");
    let file = server.directory().join("password");
    std::fs::write(&file, "hunter2\n").unwrap();
    let url = |password| format!("redis://:{password}@{address}");
    for (args, code, expected) in [
        (&[&*url("hunter2")][..], 0, "Would copy: 1 key"),
        (&[&address, "--source-password-file", file.to_str().unwrap()], 0, "Would copy: 1 key"),
        (&[&url("hunter3")], 1, "other credentials"),
        (&[&address], 1, "other credentials"),
        (&[&url("hunter2/x")], 1, "percent-encoded"),
    ] {
        let output = run(&cluster, NO_PINS, &[&["import"], args].concat(), code);
        assert_says(&output, expected);
        assert!(!output.contains("hunter"), "{output}");
    }
}

#[test]
fn a_tls_source_is_verified_against_the_given_certificates() {
    let (cluster, source) = (Cluster::start(), TlsServer::start());
    Client::of_server(&source.server).ok("SET a 1");

    let (url, cert) = (&source.url, &source.certificate);
    assert_says(&run(&cluster, NO_PINS, &["import", url, "--apply"], 1), "certificate");
    run(&cluster, NO_PINS, &["import", url, "--apply", "--source-ca-file", cert], 0);
    assert_eq!(stored_names(&cluster), ["a"]);
}

#[test]
fn an_unsuitable_source_is_explained() {
    let cluster = Cluster::start();
    let (_server, mut client, without_dump) = source(&["--rename-command", "DUMP", ""]);
    client.ok("SET a 1");
    let closed = Port::reserve().unwrap();
    for (address, expected) in [
        (cluster.address(1).to_string(), "expected a standalone server"),
        (closed.address().to_string(), "refused"),
        (without_dump, "unknown command 'DUMP'"),
    ] {
        let output = run(&cluster, NO_PINS, &["import", &address, "--apply"], 1);
        assert_says(&output, "cannot read the source");
        assert_says(&output, expected);
    }
}
