//! Module commands, with a stand-in for the well-known modules.

use std::{fs, process};

use crate::support::*;

struct Module(tempfile::TempDir);

impl Module {
    fn build() -> Self {
        let module = Self(tempfile::tempdir().unwrap());
        let source = module.0.path().join("mine.c");
        fs::write(&source, include_str!("stand_in_module.c")).unwrap();
        let mut compiler = process::Command::new("cc");
        run_program(compiler.args(["-shared", "-fPIC", "-o", &module.path()]).arg(source), b"");
        module
    }

    fn path(&self) -> String {
        self.0.path().join("mine.so").to_str().unwrap().into()
    }
}

fn cluster_with(server_args: [&str; 2]) -> Cluster {
    let server_args = server_args.map(String::from).into();
    Cluster::with_plan(ClusterPlan { server_args, ..ClusterPlan::default() })
}

#[test]
fn a_module_that_is_loaded_later_has_its_commands_routed() {
    let (module, cluster) = (Module::build(), cluster_with(["--enable-module-command", "yes"]));
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    assert!(client.call("MINE.SIZE x a").error().starts_with("ERR unknown command"));

    cluster.on_every_node(["MODULE", "LOAD", &module.path()]);
    assert_eq!(client.pipeline(["MINE.SIZE b a", "MINE.SIZE a b", "MINE.SIZE a c"]), [3; 3]);
    assert_eq!([0, 1, 2].map(|node| cluster.calls_on(node, "mine.size")), [1; 3]);
}

#[test]
fn commands_that_declare_too_few_keys_reach_all_of_them() {
    let module = Module::build();
    let args = ["--loadmodule", &module.path()];
    let cluster = cluster_with(args);
    let mut both = Differential::new(Proxy::start(&cluster), cluster);
    both.oracle = Server::start(&args).unwrap();
    let mut pair = both.connect(Protocol::Resp2);
    for db in [0, 1] {
        pair.check_script(&format!(
            "SELECT {db}
             JSON.MSET a $ {db}1 b $ {db}2 c $ {db}3 {{a}}2 $ {db}4
             JSON.MGET a b missing c {{a}}2 a $
             JSON.MGET a {{a}}2 $
             TS.MADD a * 1 b * 2 a * 3 c * 4
             CMS.MERGE sum 3 a b c
             GET sum
             MULTI
             JSON.MGET c {{a}}2 a $
             TS.MADD b * 1 a * 1
             EXEC"
        ));
        pair.check([
            "EVAL",
            "return redis.call('json.mget', KEYS[1], KEYS[2], '$')",
            "2",
            "a",
            "{a}2",
        ]);
    }

    pair.check("SELECT 0");
    let mut migration = both.cluster.begin_migration(slot_of("a"), 0);
    migration.migrate_keys(["{a}2"]);
    pair.check("JSON.MGET a {a}2 $");
    pair.check("JSON.MGET {a}2 a b $");
    migration.finish();
}

#[test]
fn commands_on_all_keys_are_refused_unless_the_module_covers_the_cluster() {
    let module = Module::build();
    let cluster = cluster_with(["--loadmodule", &module.path()]);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for command in ["FT.SEARCH index *", "TS.MRANGE - + FILTER a=b", "MINE.COUNT"] {
        assert!(client.call(command).error().contains("keyspace.module_commands"), "{command}");
        let replies = client.pipeline(["MULTI", "SET a 1", command, "EXEC"]);
        assert!(replies[3].error().starts_with("EXECABORT"));
    }
    assert_eq!(client.call("MINE.ARGUMENTS x"), 2);

    let shared = Proxy::with_config(&cluster, "keyspace: {module_commands: ['FT.*']}");
    assert!(shared.client().call("FT.SEARCH index *").error().contains("keyspace.databases: 1"));
    let single =
        Proxy::with_config(&cluster, "keyspace: {module_commands: ['FT.*'], databases: 1}");
    assert!(!single.client().call("FT.SEARCH index *").is_error());
    assert_eq!(cluster.calls("ft.search"), 1);
}
