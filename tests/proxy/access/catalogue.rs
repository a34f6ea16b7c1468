//! Every command that a server lists is served or refused on purpose.

use std::{fs, process};

use slotmux::command::{CommandTable, Kind};
use slotmux::resp::Reply;

use crate::support::*;

const COMPATIBILITY: &str = include_str!("../../../docs/compatibility.md");

fn table_of(cluster: &Cluster) -> CommandTable {
    let mut socket = std::net::TcpStream::connect(cluster.address(0)).unwrap();
    std::io::Write::write_all(&mut socket, b"COMMAND\r\nQUIT\r\n").unwrap();
    let mut replies = Vec::new();
    std::io::Read::read_to_end(&mut socket, &mut replies).unwrap();
    let mut table = CommandTable::default();
    table.learn(&Reply::from_raw(replies.strip_suffix(b"+OK\r\n").unwrap().to_vec()));
    table
}

#[test]
fn no_command_is_left_undecided_or_refused_in_silence() {
    let table = table_of(&Cluster::start());
    assert!(table.all().len() > 300);
    let commands = || table.all().iter().filter(|command| !command.flags.container);
    let undecided: Vec<_> =
        commands().filter(|it| it.kind == Kind::Unlisted).map(|it| &it.name).collect();
    assert!(undecided.is_empty(), "add these to src/command/special.rs: {undecided:?}");

    let is_documented = |name: &str| {
        let name = name.to_uppercase().replace('|', " ");
        let family = name.split(' ').next().unwrap();
        [name.as_str(), family].iter().any(|name| COMPATIBILITY.contains(&format!("`{name}`")))
    };
    let refused = commands().filter(|command| matches!(command.kind, Kind::Refused(_)));
    let undocumented: Vec<_> =
        refused.map(|it| &it.name).filter(|name| !is_documented(name)).collect();
    assert!(undocumented.is_empty(), "add these to docs/compatibility.md: {undocumented:?}");
}

/// A module with one command, `MINE.SIZE unused key`, whose key is not its first argument.
const MODULE: &str = r#"
static int (*reply)(void *, long long);

static int size(void *context, void **args, int count) { return reply(context, count); }

int RedisModule_OnLoad(void *context) {
    int (*find)(const char *, void *) = *(void **)context;
    void (*name)(void *, const char *, int, int);
    int (*create)(void *, const char *, void *, const char *, int, int, int);
    find("RedisModule_SetModuleAttribs", &name);
    find("RedisModule_CreateCommand", &create);
    find("RedisModule_ReplyWithLongLong", &reply);
    name(context, "mine", 1, 1);
    return create(context, "mine.size", size, "readonly", 2, 2, 1);
}
"#;

#[test]
fn a_module_that_is_loaded_later_has_its_commands_routed() {
    let directory = tempfile::tempdir().unwrap();
    let (source, library) = (directory.path().join("mine.c"), directory.path().join("mine.so"));
    fs::write(&source, MODULE).unwrap();
    let compiler = process::Command::new("cc")
        .args(["-shared", "-fPIC", "-o"])
        .args([&library, &source])
        .status();
    assert!(compiler.unwrap().success());
    let server_args = vec!["--enable-module-command".into(), "yes".into()];
    let cluster = Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() });
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert!(client.call("MINE.SIZE x a").error().starts_with("ERR unknown command"));

    cluster.on_every_node(["MODULE", "LOAD", library.to_str().unwrap()]);
    assert_eq!(client.pipeline(["MINE.SIZE b a", "MINE.SIZE a b", "MINE.SIZE a c"]), [3; 3]);
    assert_eq!([0, 1, 2].map(|node| cluster.calls_on(node, "mine.size")), [1; 3]);
}
