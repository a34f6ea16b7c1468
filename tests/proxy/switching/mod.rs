//! `--source`, `--follow` and `slotmux switch`.

mod applications;
mod atomic;
mod faults;
mod flushes;
mod latecomers;
mod refusals;
mod round_trip;
mod sessions;
mod steps;
mod writers;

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

    fn with_replicas() -> Self {
        let node_timeout = std::time::Duration::from_secs(2);
        let plan = ClusterPlan { replicas_per_master: 1, node_timeout, ..ClusterPlan::default() };
        Self { source: Server::start(&[]).unwrap(), cluster: Cluster::with_plan(plan) }
    }

    fn address(&self) -> String {
        self.source.address().to_string()
    }

    /// A proxy with two workers, which serves from the source until the switch.
    fn proxy(&self, settings: &str) -> Proxy {
        let launcher = Proxy::launcher(&self.cluster).args(["--source", &self.address()]);
        launcher.config(format!("{QUICK}{settings}")).workers(2).start()
    }

    /// A proxy without a source.
    fn cluster_proxy(&self, settings: &str) -> Proxy {
        Proxy::launcher(&self.cluster).config(format!("{QUICK}{settings}")).workers(2).start()
    }

    fn tool(&self, settings: &str, args: &[&str]) -> Slotmux {
        Launcher::new().args(args).seed(self.cluster.address(0)).config(settings).run()
    }

    fn start_follower(&self, settings: &str, args: &[&str]) -> Slotmux {
        self.tool(settings, &[args, &["--apply", "--follow"]].concat())
    }

    fn import(&self, settings: &str) -> Slotmux {
        self.follow(settings, &["import", &self.address()])
    }

    fn export(&self) -> Slotmux {
        self.follow("", &["export", &self.address(), "--replace"])
    }

    /// Into the cluster with [`PINS`], on to [`OTHER_PINS`], and out again. `around` gets each switch.
    fn go_round(&self, mut around: impl FnMut(&dyn Fn())) {
        around(&|| drop(self.switch_with(self.import(PINS))));
        around(&|| drop(self.switch_with(self.follow(OTHER_PINS, &["remap"]))));
        around(&|| drop(self.switch_with(self.export())));
    }

    fn start_switch(&self, args: &[&str]) -> Slotmux {
        let is_limited = args.contains(&"--max-pause");
        let limit: &[_] = if is_limited { &[] } else { &["--max-pause", "10s"] };
        self.tool("", &[&["switch"], limit, args].concat())
    }

    /// Starts a follower, and waits until its copy is in step.
    fn follow(&self, settings: &str, args: &[&str]) -> Slotmux {
        let follower = self.start_follower(settings, args);
        eventually("the copy is in step", || {
            assert!(follower.is_running(), "{}", follower.output());
            follower.output().contains("In step")
        });
        follower
    }

    /// Runs `slotmux switch`, which must end with this exit code, and returns its output.
    #[track_caller]
    fn switch(&self, args: &[&str], code: i32) -> String {
        let run = self.start_switch(args);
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
