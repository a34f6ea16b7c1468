//! A script's report is written by code that shares its interpreter, so it can say anything.

use super::*;

struct Scene {
    proxy: Proxy,
    cluster: Cluster,
}

impl Scene {
    /// With the users `app`, who has these rules, and `admin`.
    fn start(rules: &str) -> Self {
        let cluster = Cluster::start();
        cluster.on_every_node(format!(
            "ACL SETUSER app reset on >secret ~__slotmux:across:* +@all {rules}"
        ));
        cluster.on_every_node("ACL SETUSER admin reset on >secret ~* &* +@all");
        let proxy = Proxy::with_config(&cluster, &format!("{ALL}\nclients: {{auth: cluster}}"));
        proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
        Self { proxy, cluster }
    }

    fn client(&self, user: &str) -> Client {
        let mut client = self.proxy.client();
        client.ok(["AUTH", user, "secret"]);
        client
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        self.cluster.on_every_node("ACL DELUSER app admin");
    }
}

/// Text that ends the function around it, and answers in place of the runner. A server would
/// refuse to load it, which a user who may not load scripts keeps the proxy from finding out.
fn forged(touched: &str, questions: &str, messages: &str) -> Command {
    let report =
        format!("{{0, {{{touched}}}, {{{questions}}}, {{}}, {{{messages}}}, '', 0, 0, {{1}}}}");
    eval(&format!("end do return {report} end local function rest()"), "1 a")
}

#[test]
fn a_forged_report_does_no_more_than_its_user_may() {
    let scene = Scene::start("~a %R~b &own -lpush -keys -scan");
    let (mut client, mut admin) = (scene.client("app"), scene.client("admin"));
    admin.ok("MSET b kept c kept");
    // The text is judged by a server first, unless the proxy's user may not ask for that.
    assert_says(client.call(forged("", "", "")).error(), "compiling");
    scene.cluster.on_every_node("ACL SETUSER default -script|load");
    assert_eq!(client.call(forged("{'0:a', {{'set', 'a', 'own'}}, '', '0'}", "", "")), 1);
    for (touched, questions, messages) in [
        ("{'0:c', 0, '', '0'}", "", ""),
        ("{'0:b', 1, '', '0'}", "", ""),
        ("{'1:a', {{'set', 'a', '1'}}, '', '0'}", "", ""),
        ("{'99:a', 0, '', '0'}", "", ""),
        ("{'0:__slotmux:atomic:{a}', 1, '', '0'}", "", ""),
        ("{'0:a', {{'set', 'c', '1'}}, '', '0'}", "", ""),
        ("{'0:a', {{'del', 'a'}, {'lpush', 'a', '1'}}, '', '0'}", "", ""),
        ("{'0:a', {{'rename', 'a', 'c'}}, '', '0'}", "", ""),
        ("{'0:a', {{'flushall'}}, '', '0'}", "", ""),
        ("{'0:a', {{'eval', 'return 1', '1', 'a'}}, '', '0'}", "", ""),
        ("{'0:a', {{'del', 'a'}, {'set', 'a'}}, '', '0'}", "", ""),
        ("{'0:a', {{}}, '', '0'}", "", ""),
        ("", "'keys 0 *'", ""),
        ("", "'nonsense'", ""),
        ("", "", "{'publish', 'other', '1'}"),
        ("", "", "{'publish'}"),
        ("", "", "{'del', 'c'}"),
    ] {
        let reply = client.call(forged(touched, questions, messages));
        assert!(reply.is_error(), "{touched}{questions}{messages}: {reply:?}");
    }
    scene.cluster.on_every_node("ACL SETUSER default +@all");
    assert_eq!(admin.call("MGET a b c").texts(), ["own", "kept", "kept"]);
    assert_nothing_is_left(&scene.cluster);
}

#[test]
fn a_value_under_the_name_of_a_copy_is_not_taken_for_one() {
    let scene = Scene::start("~a");
    let (mut admin, mut node) = (scene.client("admin"), scene.cluster.client_for("b"));
    node.ok("AUTH app secret");
    admin.ok("SET b own");
    for name in ["b", "missing", "listed"] {
        let copy =
            slotmux::keyspace::own_key(slot_of("b"), "across", format!("copy:0:{name}").as_bytes());
        node.ok(Command::new("SET").arg(copy).arg("planted"));
    }
    let script = "return {redis.call('get', KEYS[1]), redis.call('get', 'missing') or 'none', unpack(redis.call('keys', '*'))}";
    assert_eq!(admin.call(eval(script, "1 b")).texts(), ["own", "none", "b"]);
}

#[test]
fn commands_that_no_node_sees_can_be_denied_too() {
    let scene = Scene::start("~* -select -move -dbsize -randomkey -keys");
    let mut client = scene.client("app");
    client.ok("SET a 1");
    for call in ["'select', 1", "'move', 'a', 1", "'dbsize'", "'randomkey'", "'keys', '*'"] {
        assert!(
            client.call(eval(&format!("return redis.call({call})"), "1 a")).is_error(),
            "{call}"
        );
    }
    assert_eq!(client.ok(eval("return redis.call('scan', 0)", "1 a")).items()[1].texts(), ["a"]);
}

#[test]
#[ignore = "needs Valkey 9.1"]
fn a_script_keeps_to_the_databases_of_its_user_on_valkey_9() {
    let scene = Scene::start("~* db=0,1");
    let mut client = scene.client("app");
    for call in ["'incr', 'a'", "'dbsize'"] {
        let script = format!("redis.call('select', ARGV[1]) return redis.call({call})");
        assert_eq!(client.call(eval(&script, "0 1")), 1);
        assert!(client.call(eval(&script, "0 2")).is_error(), "{call}");
    }
}
