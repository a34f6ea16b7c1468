//! `--source`, `--follow` and `slotmux switch`.

mod round_trip;

use crate::support::*;

/// Proxies look for a follower once in this period.
const QUICK: &str = "cluster: {refresh: 500ms}\n";
const PINS: &str = "keyspace: {pins: [{name: jobs, prefixes: ['job:']}]}";
const OTHER_PINS: &str =
    "keyspace: {pins: [{name: work, groups: ['job:*:']}, {name: q, database: 2}]}";

/// A standalone server and the cluster that it moves to.
struct Stage {
    source: Server,
    cluster: Cluster,
}

impl Stage {
    fn new() -> Self {
        Self { source: Server::start(&[]).unwrap(), cluster: Cluster::start() }
    }

    fn address(&self) -> String {
        self.source.address().to_string()
    }

    /// A proxy with two workers, which serves from the source until the switch.
    fn proxy(&self, settings: &str) -> Proxy {
        let launcher = Proxy::launcher(&self.cluster).args(["--source", &self.address()]);
        launcher.config(format!("{QUICK}{settings}")).workers(2).start()
    }

    fn tool(&self, settings: &str, args: &[&str]) -> Slotmux {
        Launcher::new().args(args).seed(self.cluster.address(0)).config(settings).run()
    }

    /// Starts a follower, and waits until its copy is in step.
    fn follow(&self, settings: &str, args: &[&str]) -> Slotmux {
        let follower = self.tool(settings, &[args, &["--apply", "--follow"]].concat());
        eventually("the copy is in step", || {
            assert!(follower.is_running(), "{}", follower.output());
            follower.output().contains("In step")
        });
        follower
    }

    /// Runs `slotmux switch`, which must end with this exit code, and returns its output.
    #[track_caller]
    fn switch(&self, args: &[&str], code: i32) -> String {
        let run = self.tool("", &[&["switch", "--max-pause", "10s"], args].concat());
        assert_eq!(run.wait_for_exit().code(), Some(code), "{}", run.output());
        run.output()
    }

    #[track_caller]
    fn switch_with(&self, follower: Slotmux) -> String {
        let output = self.switch(&[], 0);
        assert_eq!(follower.wait_for_exit().code(), Some(0), "{}", follower.output());
        output
    }
}
