//! Scripts and functions on keys of any slots.

use super::*;

#[test]
fn undeclared_keys_are_found_however_they_are_built() {
    compare_atomic(|pair| {
        pair.check_script("RPUSH wait 1 2 3 \n HSET job:1 next 2 \n HSET job:2 next 3 \n SET id 3");
        for (script, rest) in [
            (TRANSFER, "2 a b 5"),
            (
                "local id = redis.call('incr', KEYS[1]) redis.call('hset', ARGV[1] .. id, 'n', id / 3) return id",
                "1 id job:",
            ),
            (
                "local at, seen = '1', {} while at do seen[#seen + 1] = at at = redis.call('hget', 'job:' .. at, 'next') end return seen",
                "0",
            ),
            (
                "local call = redis.call for _, id in ipairs(call('lrange', KEYS[1], 0, -1)) do call('hincrby', 'job:' .. id, 'tries', 1) end",
                "1 wait",
            ),
            (
                "local job = cmsgpack.unpack(cmsgpack.pack({to = 'c'})) return redis.call('set', job.to, cjson.encode(job), 'px', 100000)",
                "0",
            ),
            (
                "redis.call('append', 'c', '!') return {redis.call('pttl', 'c') > 0, #redis.call('time')}",
                "0",
            ),
            (
                "redis.call('zadd', 'z', 0.1, 'm') return redis.call('zunionstore', KEYS[1], 2, 'z', 'none', 'weights', 3, 1)",
                "1 y",
            ),
            (
                "return {redis.call('rpoplpush', 'wait', 'active'), redis.call('lmpop', 2, 'none', 'wait', 'left')}",
                "0",
            ),
            (
                "redis.call('xadd', 's', 'maxlen', '~', 9, '5-*', 'f', 'v') return redis.call('xread', 'streams', 's', 't', 0, 0)",
                "0",
            ),
            (
                "redis.setresp(3) return {redis.call('zscore', 'z', 'm'), redis.call('get', 'none') == nil, false}",
                "0",
            ),
            (
                "redis.call('select', 4) redis.call('set', KEYS[1], 'x') return {redis.call('move', KEYS[1], 5), redis.call('dbsize')}",
                "1 a",
            ),
            (
                "return _G.redis.call('get', _G.KEYS[1]) .. loadstring('return redis.call(\"get\", \"b\")')()",
                "1 a",
            ),
            (
                "local code = 'return redis.call(\"incr\", KEYS[1] .. 2)' \
                 pcall(function() load(function() local piece = code code = nil return piece end)() end) \
                 pcall(function() getfenv(0).redis.call('incr', 'b') end)",
                "1 a",
            ),
            ("ARGV[1] = 'b' return redis.call('incr', ARGV[1])", "1 f {f}2"),
            ("return redis.call('sort', KEYS[1], 'by', 'job:*->tries')", "1 wait"),
            ("return redis.call('sort', 'active', 'get', 'job:*->tries')", "0"),
            ("redis.call('zadd', 'q', 1, 'a', 2, 'b') return redis.pcall('bzpopmin', 'q', 0)", "0"),
            (
                "redis.call('sadd', 'p', 1) return {redis.call('spop', 'p', 3), redis.call('spop', 'p'), redis.pcall('spop', 'z')}",
                "0",
            ),
            ("return redis.call('get', KEYS[1]) -- no line follows", "1 a"),
        ] {
            pair.check(eval(script, rest));
        }
    });
}

#[test]
fn errors_are_the_server_s_and_earlier_writes_stay() {
    compare_atomic(|pair| {
        pair.check("SET text x");
        for script in [
            "redis.call('incr', KEYS[1])\nredis.call('incr', KEYS[2])\nredis.call('incr', 'text')",
            "redis.call('incr', KEYS[1])\nlocal function f()\nreturn redis.call('lpop', 'text')\nend\nreturn f()",
            "redis.call('incr', KEYS[2])\nerror('mine')",
            "redis.call('incr', KEYS[2])\nerror({err = 'MINE too'})",
            "redis.call('incr', KEYS[1])\nreturn KEYS[9] .. 'x'",
            "redis.call('incr', KEYS[1]) return missing",
            "redis.call('incr', KEYS[1]) return redis.error_reply('MOVED 1 127.0.0.1:1')",
            "redis.call('incr', KEYS[1]) return {err = 'NOSCRIPT No matching script. Please use EVAL.'}",
            "return {pcall(redis.call, 'lpop', 'text')}",
            "redis.call('nonsense', KEYS[1])",
            "redis.call('get', KEYS[1], KEYS[2])",
            "redis.call('get', {})",
            "redis.call('xgroup', 'createconsumer', KEYS[1] .. 'x', 'g', 'c')",
            "return redis.call('get', KEYS[1]) +",
            "return 1 end local function balanced()",
            "#!lua flags=no-writes\nredis.call('get', KEYS[1])\nredis.call('del', KEYS[2])",
            "#!lua\nredis.call('incr', KEYS[1])\nredis.call('lpop', KEYS[1])",
            "#!lua flags=nonsense\nreturn 1",
        ] {
            pair.check(eval(script, "2 a b"));
            pair.check(eval(script, "2 {c}1 {c}2"));
            pair.check(Command::new("EVAL_RO").arg(script).args(["2", "a", "b"]));
        }
        pair.check_script(
            "EVAL x 3 a b \n EVAL x -1 a \n EVALSHA ffffffffffffffffffffffffffffffffffffffff 2 a b",
        );
    });
}

#[test]
fn keys_and_scan_see_every_shard_and_the_script_s_own_writes() {
    compare_atomic(|pair| {
        pair.check(
            Command::new("MSET").args((0..60).flat_map(|it| [format!("k:{it}"), it.to_string()])),
        );
        let list = "redis.call('del', 'k:1') redis.call('set', 'k:new', 1) \
            local keys = redis.call('keys', KEYS[1]) table.sort(keys) return keys";
        pair.check(eval(list, "1 k:*"));
        let clear = "local cursor, count = '0', 0 repeat \
            local page = redis.call('scan', cursor, 'match', ARGV[1], 'count', 7) cursor = page[1] \
            for _, key in ipairs(page[2]) do count = count + redis.call('del', key) end \
            until cursor == '0' return count";
        assert_eq!(pair.check(eval(clear, "0 k:?[0-4]")), 25);
    });
}

#[test]
fn random_commands_take_the_effect_that_the_script_saw() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok(Command::new("SADD a").args((0..200).map(|it| format!("m{it}"))));
    let script = "local member = redis.call('spop', KEYS[1]) \
        return {member, redis.call('xadd', KEYS[2], 'MAXLEN', 5, '*', 'm', member)}";
    for left in (190..200).rev() {
        let [member, id] = &client.ok(eval(script, "2 a b")).texts()[..] else { panic!() };
        assert_eq!(client.call(format!("SISMEMBER a {member}")), 0);
        assert_eq!(client.call("SCARD a"), left);
        assert_eq!(
            client.call(format!("XRANGE b {id} {id}")).items()[0].items()[1].texts()[1],
            *member
        );
    }
}

#[test]
fn a_message_is_published_once_however_often_its_script_runs() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let (mut client, mut subscriber) = (proxy.client(), proxy.client());
    subscriber.ok("SUBSCRIBE news");
    client.ok("MSET a b b c c d");
    let script = "local get = function(key) return redis.call('get', key) or 'none' end \
        return redis.call('publish', 'news', get(get(get(KEYS[1]))))";
    assert_eq!(client.call(eval(script, "1 a")), 1);
    client.ok("PUBLISH news end");
    assert_eq!([(); 2].map(|()| subscriber.push().texts()[2].clone()), ["d", "end"]);
    proxy.wait_for_metric("slotmux_atomic_slow_scripts_total", &[], 1);
    assert!(proxy.log().contains("to make it much faster"));
}

#[test]
fn messages_arrive_in_the_order_of_their_scripts() {
    let cluster = Cluster::start();
    let proxies: [_; 2] = fleet(&cluster);
    let mut subscriber = proxies[0].client();
    subscriber.ok("SUBSCRIBE news");
    let script =
        "redis.call('incr', KEYS[1]) redis.call('publish', 'news', redis.call('incr', ARGV[1]))";
    // On copies, and in place.
    for (keys, counter) in [(["b", "c", "b", "d"], "a"), (["{a}1", "{a}2", "{a}1", "{a}3"], "{a}n")]
    {
        std::thread::scope(|scope| {
            for (number, key) in keys.into_iter().enumerate() {
                let (mut client, call) =
                    (proxies[number % 2].client(), eval(script, "1").args([key, counter]));
                scope.spawn(move || (0..40).for_each(|_| drop(client.ok(&call))));
            }
        });
        (1..=160).for_each(|number| assert_eq!(subscriber.push().texts()[2], number.to_string()));
    }
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_scan_of_a_copy_misses_no_member_wherever_it_goes_on() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok(Command::new("SADD a").args((0..1000).map(|it| format!("m{it}"))));
    for homes in [["b", "c"], ["b", ""], ["", "c"]] {
        let (mut cursor, mut seen) = ("0".to_string(), std::collections::HashSet::new());
        for page in 0.. {
            let reply = match homes[page.min(1)] {
                "" => client.ok(format!("SSCAN a {cursor} COUNT 300")),
                home => client.ok(eval(
                    "return redis.call('sscan', 'a', ARGV[1], 'count', 300)",
                    &format!("1 {home} {cursor}"),
                )),
            };
            seen.extend(reply.items()[1].texts());
            cursor = reply.items()[0].text();
            if cursor == "0" {
                break;
            }
        }
        assert_eq!(seen.len(), 1000, "{homes:?}");
    }
}

#[test]
fn a_loop_that_changes_what_it_scans_reads_it_once() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    let script = "local cursor, seen = '0', 0 repeat \
        local page = redis.call(ARGV[1], KEYS[1], ARGV[3] or cursor, 'count', 10) cursor = page[1] \
        for i = 1, #page[2], 2 do seen = seen + redis.call(ARGV[2], KEYS[1], page[2][i]) * page[2][i + 1] end \
        until cursor == '0' return seen";
    for (fill, rest) in [("HSET", "hscan hdel"), ("HSET", "hscan hdel 0"), ("ZADD", "zscan zrem")] {
        client.ok(Command::new(fill)
            .arg("a")
            .args((0..1000).flat_map(|it| [it; 2]).map(|it| it.to_string())));
        let scans = || cluster.calls("hscan") + cluster.calls("zscan");
        let before = scans();
        assert_eq!(client.call(eval(script, &format!("2 a b {rest}"))), 999 * 1000 / 2);
        assert!(scans() - before < 400, "{rest}: {}", scans() - before);
        assert_eq!(client.call("EXISTS a"), 0);
    }
}

#[test]
fn a_page_of_a_scan_shows_the_script_s_own_writes() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok(Command::new("HSET a").args((0..600).flat_map(|it| [it.to_string(), "old".into()])));
    let script = "local cursor = redis.call('hscan', KEYS[1], 0)[1] \
        for i = 0, 599, 2 do redis.call('hset', KEYS[1], i, 'new') redis.call('hdel', KEYS[1], i + 1) end \
        return redis.call('hscan', KEYS[1], cursor)[2]";
    let page = client.ok(eval(script, "2 a b")).texts();
    assert!(page.len() >= 20, "{page:?}");
    assert!(
        page.chunks(2).all(|it| it[0].parse::<u32>().unwrap() % 2 == 0 && it[1] == "new"),
        "{page:?}"
    );
}

#[test]
fn a_repeated_run_makes_the_same_random_choices() {
    let cluster = Cluster::start();
    let [proxy] = fleet(&cluster);
    let mut client = proxy.client();
    client.ok(Command::new("SADD a").args((0..300).map(|it| it.to_string())));
    client
        .ok(Command::new("MSET").args((0..300).flat_map(|it| [format!("item:{it}"), "x".into()])));
    let script = "local count = redis.call('exists', 'item:' .. math.random(0, 299)) \
        for _, id in ipairs(redis.call('spop', KEYS[1], 20)) do count = count + redis.call('del', 'item:' .. id) end \
        return count";
    assert_eq!(client.call(eval(script, "1 a")), 21);
    assert_eq!(client.call("SCARD a"), 280);
    assert!(proxy.metric("slotmux_atomic_reruns_total", &[("reason", "keys")]) <= 2.0);
}

#[test]
fn a_script_whose_names_have_its_hash_tag_copies_nothing() {
    let both = Differential::with_config("keyspace: {atomic: all, gather_limit: 4kb}");
    let script = "local id = redis.call('rpop', KEYS[1]) redis.call('hset', ARGV[1] .. id, 'state', 'active') \
        return redis.pcall('lpush', KEYS[1] .. ':active', id)";
    both.compare(|pair| {
        for db in [1, 0] {
            pair.check(format!("SELECT {db}"));
            pair.check(Command::new("RPUSH {q}").args((0..3000).map(|it| format!("{it}x"))));
            assert_eq!(pair.check(eval(script, "1 {q} {q}:job:")), 1);
            pair.check("SET {q}:job:2998x text");
            assert!(pair.check(eval(script, "1 {q} {q}:job:")).is_error());
            pair.check_data();
        }
    });
    assert_eq!(both.proxy.metric("slotmux_atomic_transactions_total", &[]), 0.0);
}

#[test]
fn a_script_that_one_proxy_has_loaded_runs_through_another() {
    let cluster = Cluster::start();
    let [first, second] = fleet(&cluster);
    let digest = first.client().ok(["SCRIPT", "LOAD", TRANSFER]).text();
    let mut client = second.client();
    assert_eq!(client.call(format!("SCRIPT EXISTS {digest}")).items()[0], 1);
    let replies = client.pipeline(["MULTI", &format!("EVALSHA {digest} 2 a b 4"), "GET a", "EXEC"]);
    assert!(replies[3].items()[0] == 4 && replies[3].items()[1] == "-4", "{replies:?}");
}

#[test]
fn functions_reach_any_key() {
    let library = "#!lua name=bank\n\
        local function add(key, amount) return redis.call('incrby', key, amount) end\n\
        redis.register_function('pay', function(keys, args)\n\
          add(keys[1], -args[1])\n\
          return add(args[2], args[1])\n\
        end)\n\
        redis.register_function{function_name = 'look', flags = {'no-writes'},\n\
          callback = function(keys) return redis.call('mget', unpack(keys)) end}";
    compare_atomic(|pair| {
        pair.check(["FUNCTION", "LOAD", "REPLACE", library]);
        pair.check_script(
            "FCALL pay 1 a 5 b \n FCALL_RO look 2 a b \n FCALL_RO pay 1 a 5 b \n RPUSH c x
             FCALL pay 1 a 1 c \n FCALL pay 1 a \n FCALL none 2 a b",
        );
    });
}

#[test]
fn what_cannot_be_atomic_is_refused_before_any_write() {
    let cluster = Cluster::start();
    let settings = "keyspace: {atomic: [{prefixes: [a, b]}], gather_limit: 4kb}";
    let proxy = Proxy::with_config(&cluster, settings);
    let mut client = proxy.client();
    client.ok(Command::new("SADD big").args((0..3000).map(|it| format!("{it}x"))));
    for (script, reason) in [
        ("redis.call('incr', 'c')", "keyspace.atomic does not cover"),
        ("pcall(redis.call, 'flushall')", "cannot call 'flushall'"),
        ("redis.pcall('get', '__slotmux:x')", "reserved"),
        ("redis.call('scard', 'big')", "keyspace.gather_limit"),
    ] {
        let reply = client.call(eval(&format!("redis.call('incr', KEYS[1]) {script}"), "2 a b"));
        assert!(reply.error().contains(reason), "{reply:?}");
    }
    assert!(client.call("RENAME big c").error().contains("does not cover"));
    let watched = client.pipeline(["WATCH c", "MULTI", "INCR a", "EXEC"]);
    assert!(watched[3].error().contains("does not cover"));
    assert_eq!(client.call("EXISTS a b c"), 0);
    // A large key that is only declared is no obstacle, and other keys are served as before.
    assert_eq!(client.call(eval("return redis.call('incr', KEYS[1])", "2 a big")), 1);
    assert!(client.call(eval(TRANSFER, "2 c d 1")).error().starts_with("CROSSSLOT"));
    assert_nothing_is_left(&cluster);
}

#[test]
fn a_script_can_do_no_more_than_its_user() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER app on >secret ~a ~b ~__slotmux:across:* +@all -lpush");
    let proxy = Proxy::with_config(&cluster, &format!("{ALL}\nclients: {{auth: cluster}}"));
    let mut client = proxy.client();
    client.ok("AUTH app secret");
    assert_eq!(client.call(eval(TRANSFER, "2 a b 1")), 1);
    for command in
        ["GET c".into(), "MSET a 1 c 1".into(), eval("return redis.call('get', 'c')", "1 a")]
    {
        assert!(client.call(&command).error().starts_with("NOPERM"), "{command:?}");
    }
    assert!(
        client
            .call(eval("redis.call('del', KEYS[1]) redis.call('lpush', KEYS[1], 1)", "1 b"))
            .is_error()
    );
    assert_eq!(client.call("EXISTS a b"), 1);
    cluster.on_every_node("ACL DELUSER app");
}

#[test]
fn a_script_that_only_seems_to_stay_in_its_slot_reaches_other_shards() {
    compare_atomic(|pair| {
        pair.check("GEOADD b 1 1 m");
        for (script, rest) in [
            ("redis.pcall('zunionstore', KEYS[1], #ARGV, ARGV[1])", "1 a b"),
            ("redis.pcall('georadius', KEYS[1], 1, 1, 5, 'km', ARGV[1], ARGV[2])", "1 b store c"),
            ("if tostring(ARGV[2]) == 'nil' then redis.call('incr', ARGV[1]) end", "1 b d"),
            (
                "local function change(...) local keys = ... keys[1] = ARGV[1] end \
                 change(KEYS) redis.call('incr', KEYS[1])",
                "1 b e",
            ),
        ] {
            pair.check(eval(script, rest));
        }
        pair.check_data();
    });
}
