//! `clients.max`, the limit on open files, protected mode, and the choice of a worker.

use super::*;

const FULL: &str = "ERR max number of clients reached";

#[test]
fn a_client_past_the_maximum_is_refused_as_a_server_refuses_it() {
    let (cluster, server) = (Cluster::start(), Server::start(&["--maxclients", "3"]).unwrap());
    let proxy = Proxy::launcher(&cluster).config("clients: {max: 3}").workers(2).start();
    let admitted = |address| {
        wait_for("a client is admitted", || {
            let mut client = Client::connect(address);
            client.try_call("PING").is_ok_and(|reply| reply == "PONG").then_some(client)
        })
    };
    let [refusal, expected] = [proxy.address(), server.address()].map(|address| {
        let mut clients: Vec<_> = (0..3).map(|_| admitted(address)).collect();
        let refusal = Client::connect(address).replies_until_closed();
        clients.pop();
        admitted(address);
        refusal
    });
    assert_eq!(refusal, expected);
    assert_eq!(refusal[0].error(), FULL);
    assert!(proxy.metric(REFUSED, &[("reason", "max_clients")]) >= 1.0);
    assert_eq!(proxy.metric("slotmux_connections_accepted_total", &[]), 4.0);
    logged(&proxy, "clients.max is reached");
}

#[test]
fn clients_leave_descriptors_for_the_nodes() {
    let (cluster, port) = (Cluster::start(), Port::reserve().unwrap());
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"ulimit -Sn 64 && ulimit -Hn 200 && exec "$@""#, "sh"]);
    shell.args([env!("CARGO_BIN_EXE_slotmux"), "--admin", "off", "--workers", "1"]);
    shell.args(["--seed", &cluster.address(0).to_string()]);
    shell.args(["--listen", &port.address().to_string()]).stderr(log.reopen().unwrap());
    let _proxy = slotmux::demo::Process::spawn(shell).unwrap();
    let warning = "the limit of 200 open files leaves room for 150 clients";
    eventually("the log warns", || fs::read_to_string(&log).unwrap().contains(warning));

    let mut clients: Vec<_> = (0..150).map(|_| Client::connect(port.address())).collect();
    assert_eq!(Client::connect(port.address()).reply().error(), FULL);
    assert_eq!(clients[149].call("MSET a 1 b 2 c 3"), "OK");
}

#[cfg(target_os = "linux")]
mod linux {
    use std::time::Duration;

    use super::*;

    fn stranger(proxy: &Proxy) -> Client {
        Client::over(connect_as_stranger(proxy.address()), |socket| socket)
    }

    fn set_descriptor_limit(proxy: &Proxy, soft: u64) {
        let limits = libc::rlimit { rlim_cur: soft, rlim_max: 1000 };
        let (pid, old) = (proxy.pid().cast_signed(), std::ptr::null_mut());
        // SAFETY: the first pointer is to a live `rlimit`, and the second may be null.
        assert_eq!(unsafe { libc::prlimit(pid, libc::RLIMIT_NOFILE, &limits, old) }, 0);
    }

    /// In clock ticks, of which a second has 100.
    fn processor_time(proxy: &Proxy) -> u64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", proxy.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    #[test]
    fn without_descriptors_clients_are_refused_and_nothing_spins() {
        let cluster = Cluster::start();
        let proxy = Proxy::with_config(&cluster, "cluster: {refresh: 1h, health_poll: 0s}");
        let mut veteran = proxy.client();
        veteran.ok("MSET a 1 b 2 c 3");

        set_descriptor_limit(&proxy, 64);
        let mut crowd: Vec<_> = (0..80).map(|_| proxy.client()).collect();
        let replies: Vec<_> = crowd.iter_mut().map(|client| client.call("PING")).collect();
        let refusals: Vec<_> = replies.iter().filter(|reply| reply.is_error()).collect();
        assert!(refusals.len() >= 16 && refusals.iter().all(|reply| reply.error() == FULL));
        let before = processor_time(&proxy);
        assert!(veteran.is_silent_for(Duration::from_secs(1)));
        assert!(processor_time(&proxy) - before < 20);
        assert_eq!(veteran.call("INCR a"), 2);

        set_descriptor_limit(&proxy, 1000);
        assert_eq!(proxy.client().call("INCR a"), 3);
        assert_eq!(proxy.metric(REFUSED, &[("reason", "descriptors")]), refusals.len() as f64);
        logged(&proxy, "too many open files");
    }

    #[test]
    fn protected_mode_explains_itself_and_runs_nothing() {
        let cluster = Cluster::start();
        let proxy = Proxy::start(&cluster);
        let mut stranger = stranger(&proxy);
        stranger.send("SET a 1");
        let [refusal] = &stranger.replies_until_closed()[..] else { panic!("expected one reply") };
        assert!(refusal.error().starts_with("DENIED slotmux is running in protected mode"));
        assert!(refusal.error().contains("clients.password"));
        assert!(proxy.client().call("GET a").is_nil());
        assert_eq!(proxy.metric(REFUSED, &[("reason", "protected_mode")]), 1.0);
    }

    #[test]
    fn a_password_or_the_switch_lets_other_hosts_in() {
        let cluster = Cluster::start();
        let proxy = Proxy::with_config(&cluster, "clients: {protected_mode: false}");
        assert_eq!(stranger(&proxy).call("INCR a"), 1);
        reload(&proxy, "clients: {password: secret}");
        let replies = stranger(&proxy).pipeline(["INCR a", "AUTH secret", "INCR a"]);
        assert!(replies[0].error().starts_with("NOAUTH"));
        assert_eq!(replies[2], 2);

        let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
        assert_eq!(stranger(&proxy).call("QUIT"), "OK");
    }
}

#[test]
fn a_second_client_goes_to_the_idle_worker() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut monitor = cluster.client_for("a");
    monitor.ok("MONITOR");
    let mut clients = [proxy.client(), proxy.client()];
    // Each worker has its own connection to the node.
    let [first, second] = clients.each_mut().map(|client| {
        client.ok("LLEN a");
        let seen = |line: String| line.contains("LLEN").then_some(line);
        let line = wait_for("the node has seen the read", || seen(monitor.reply().text()));
        line.split(['[', ']']).nth(1).unwrap().to_owned()
    });
    assert_ne!(first, second);
}
