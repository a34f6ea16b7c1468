//! The previous release beside this one, as in a rolling upgrade.

use crate::support::*;

#[test]
#[ignore = "needs the previous release"]
fn each_release_reads_what_the_other_wrote() {
    let cluster = Cluster::start();
    let config = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}";
    let old = Launcher::released().seed(cluster.address(0)).config(config).start();
    let new = Proxy::with_config(&cluster, config);
    for (value, writer, reader) in [("old", &old, &new), ("new", &new, &old)] {
        for db in [0, 1] {
            let (mut writer, mut reader) = (writer.client(), reader.client());
            writer.ok(format!("SELECT {db}"));
            reader.ok(format!("SELECT {db}"));
            writer.ok(format!("MSET a {value}{db} job:1 {value}{db}"));
            let expected = format!("{value}{db}");
            assert_eq!(reader.ok("MGET a job:1").texts(), [expected.as_str(); 2]);

            let body = format!("return redis.call('GET', KEYS[1]) -- {expected}");
            let digest = writer.ok(Command::new("SCRIPT LOAD").arg(body)).text();
            assert_eq!(reader.ok(format!("EVALSHA {digest} 1 job:1")).text(), expected);
        }
    }
}
