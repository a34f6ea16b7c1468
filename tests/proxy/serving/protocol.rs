//! Framing: RESP2, RESP3, inline commands, pipelines and malformed input.

use std::thread;

use crate::support::*;

const MIB: usize = 1 << 20;

#[test]
fn keys_and_values_are_binary_safe() {
    let every_byte: Vec<u8> = (0..=255).collect();
    let samples: [&[u8]; 6] =
        [b"", b"\r\n", b"\0", b"*1\r\n$4\r\nPING\r\n", b"-MOVED 1 :1\r\n", &every_byte];
    compare(|pair| {
        for sample in samples {
            pair.check([b"SET", sample, sample]);
            pair.check([b"GET", sample]);
            pair.check([b"ECHO", sample]);
        }
        pair.check(Command::new("MGET").args(samples));
    });
}

#[test]
fn inline_commands_are_split_as_a_server_splits_them() {
    compare(|pair| {
        for line in [
            "PING\r\n",
            "ping\n",
            "  SET   a \t 1  \r\n",
            "SET b \"two words\"\r\n",
            "SET c 'it\\'s'\r\n",
            "SET \"\" ''\r\n",
            "SET \"d e\" \"\\x00\\xff\\r\\n\\t\\\"\\\\\\q\\xZZ\"\r\n",
            "SET f '\\n'\r\n",
            "SET g pre\"fix ed\"\r\n",
            "MGET a b c \"\" \"d e\" f g\r\n",
            "GET\r\n",
            "nonsense 'with args'\r\n",
        ] {
            pair.check_raw(line.as_bytes(), 1);
        }
    });
}

#[test]
fn empty_requests_get_no_reply() {
    compare(|pair| {
        assert_eq!(pair.check_raw(b"\r\n\n   \r\n*0\r\n*-1\r\nECHO after\r\n", 1)[0], "after");
    });
}

#[test]
fn a_pipeline_cut_at_any_byte_gets_the_same_replies() {
    let bytes = [
        &Command::from(["SET", "a", "one\r\ntwo"]).encode()[..],
        b"SET b \"in line\"\r\n",
        &Command::new("MGET a b c").encode(),
        b"*0\r\n\r\n",
        &Command::from(["ECHO", ""]).encode(),
        &Command::new("DEL a b").encode(),
    ]
    .concat();
    let both = Differential::start();
    let expected = both.connect(Protocol::Resp2).check_raw(&bytes, 5);

    let (mut client, mut bystander) = (both.proxy.client(), both.proxy.client());
    let mut send_in_pieces = |pieces: Vec<&[u8]>| {
        for piece in pieces {
            client.send_raw(piece);
            // By the time the only worker has answered this, it has read the piece on its own.
            assert_eq!(bystander.call("PING"), "PONG");
        }
        client.replies(5)
    };
    for cut in 1..bytes.len() {
        let replies = send_in_pieces(vec![&bytes[..cut], &bytes[cut..]]);
        assert_eq!(replies, expected, "cut at byte {cut}");
    }
    assert_eq!(send_in_pieces(bytes.chunks(1).collect()), expected);
}

#[test]
fn malformed_frames_get_the_servers_error_and_close_the_connection() {
    let endless = |start: &str| start.to_owned() + &"1".repeat(64 * 1024 + 1);
    let both = Differential::start();
    for frame in [
        "*many\r\n".to_owned(),
        "*\r\n".to_owned(),
        "*+1\r\n".to_owned(),
        "*01\r\n".to_owned(),
        "*3000000000\r\n".to_owned(),
        "*99999999999999999999999\r\n".to_owned(),
        "*1\r\n+PING\r\n".to_owned(),
        "*2\r\n$3\r\nGET\r\n:1\r\n".to_owned(),
        "*1\r\n$long\r\n".to_owned(),
        "*1\r\n$-1\r\n".to_owned(),
        format!("*1\r\n${}\r\n", 512 * MIB + 1),
        "SET a \"unclosed\r\n".to_owned(),
        "SET a 'unclosed\r\n".to_owned(),
        endless("GET "),
        endless("*"),
    ] {
        let mut pair = both.connect(Protocol::Resp2);
        // The request before the bad one is still run and answered.
        let replies = pair.check_raw(format!("INCR a\r\n{frame}").as_bytes(), 2);
        assert!(replies[1].error().starts_with("ERR Protocol error"));
        assert!(pair.proxied.replies_until_closed().is_empty());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_announced_length_allocates_nothing() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    proxy.client().ok("GET a");
    // The virtual size, as memory that is reserved and never touched is not resident.
    let before = proxy.memory("VmSize");
    let mut clients = Vec::new();
    for header in ["*2\r\n$3\r\nGET\r\n$536870912\r\nx", "*100000000\r\n$4\r\nMGET\r\n"].repeat(10)
    {
        let mut client = proxy.client();
        client.send_raw(format!("PING\r\n{header}").as_bytes());
        assert_eq!(client.reply(), "PONG");
        clients.push(client);
    }
    proxy.client().ok("GET a");
    let growth = proxy.memory("VmSize").saturating_sub(before);
    assert!(growth < 400 * MIB as u64, "grew by {growth} bytes");
}

#[test]
fn large_values_keep_their_place_among_small_ones() {
    let value: Vec<u8> = (0..=250).cycle().take(20 * MIB + 1).collect();
    compare(|pair| {
        pair.check_pipeline([
            Command::new("SET b small"),
            Command::new("SET a").arg(&value),
            Command::new("GET b"),
            Command::new("GET a"),
            Command::new("MGET b a c"),
            Command::new("PING"),
        ]);
    });
}

#[test]
#[ignore = "needs about 4 GB of memory"]
fn a_value_of_512_mb_goes_in_and_comes_back() {
    let cluster = Cluster::start();
    let proxy = Proxy::with_config(&cluster, "cluster: {timeout: 60s}");
    let mut client = proxy.client();
    let chunk: Vec<u8> = (0..=250).cycle().take(MIB).collect();
    client.send_raw(format!("*3\r\n$3\r\nSET\r\n$1\r\na\r\n${}\r\n", 512 * MIB).as_bytes());
    (0..512).for_each(|_| client.send_raw(&chunk));
    client.send_raw(b"\r\n");
    assert_eq!(client.reply(), "OK");

    let value = client.call("GET a");
    assert_eq!(value.bytes().len(), 512 * MIB);
    assert!(value.bytes().chunks(MIB).all(|part| part == chunk));
    assert_eq!(client.call("DEL a"), 1);
}

#[test]
fn a_long_pipeline_over_all_masters_is_answered_in_order() {
    compare(|pair| {
        pair.check_pipeline((0..20_000).map(|n| match n % 4 {
            0 => format!("INCRBY key:{} {n}", n % 97),
            1 => format!("ECHO {n}"),
            2 => format!("MGET key:{} key:{}", n % 97, n % 89),
            _ => format!("GET key:{}", n % 89),
        }));
    });
}

#[test]
fn clients_of_both_protocols_each_get_their_own_replies() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    thread::scope(|scope| {
        for id in 0..16 {
            let protocol = Protocol::BOTH[id / 2 % 2];
            let mut client = proxy.client().speaking(protocol);
            scope.spawn(move || {
                for round in 0..200 {
                    let (key, value) = (format!("{id}:{round}"), format!("{round} of {id}"));
                    let replies = client.pipeline([
                        vec!["GET", &key],
                        vec!["SET", &key, &value],
                        vec!["GET", &key],
                    ]);
                    let nil = match protocol {
                        Protocol::Resp2 => Value::NullBulk,
                        Protocol::Resp3 => Value::Null,
                    };
                    assert_eq!(replies[0], nil);
                    assert_eq!(replies[2], value);
                }
            });
        }
    });
}

#[test]
fn replies_to_a_client_that_left_reach_nobody_else() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut stayer = proxy.client();
    stayer.ok("MSET a theirs {a}2 mine");
    for _ in 0..50 {
        proxy.client().send_all(["GET a"; 200]);
        assert_eq!(stayer.call("GET {a}2"), "mine");
    }
}

#[test]
fn an_unfinished_request_does_not_run() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.send_raw(b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$5\r\nhal");
    client.finish_sending();
    assert!(client.replies_until_closed().is_empty());
    assert!(proxy.client().call("GET a").is_nil());
}
