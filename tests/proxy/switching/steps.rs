//! Holds a switch at one of its steps, by freezing proxies and denying commands.

use serde_json::Value as Json;

use super::*;
use crate::migrating::stored_names;

pub const LAST_SLOT: u16 = 16383;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Step {
    Copying,
    /// One proxy has yet to answer the call.
    Armed,
    /// One proxy has yet to pause.
    Paused,
    /// The record says so in the first of its places only.
    Committed,
    Tidying,
}

impl Step {
    pub const ALL: [Self; 5] =
        [Self::Copying, Self::Armed, Self::Paused, Self::Committed, Self::Tidying];
}

impl Stage {
    fn own_hash(&self, name: &str) -> Vec<(Value, Value)> {
        let mut master = self.cluster.client(self.cluster.owner(0));
        let keys = master.ok(format!("KEYS __slotmux:keyspace:*{name}")).texts();
        let key = keys.iter().find(|key| slot_of(key) == 0);
        let hash = key.map(|key| master.call(["HGETALL", key])).filter(|it| !it.is_error());
        hash.map(|it| it.pairs()).unwrap_or_default()
    }

    /// The `record`, the `notice` or the `request`.
    pub fn board(&self, field: &str) -> Json {
        let text = self.own_hash("switch").into_iter().find(|it| it.0 == field);
        text.map_or(Json::Null, |it| serde_json::from_slice(it.1.bytes()).unwrap())
    }

    #[track_caller]
    pub fn wait_for_answers(&self, answer: &str, count: usize) {
        eventually(&format!("{count} proxies are {answer}"), || {
            let answers = self.own_hash(&format!("answers:{}", self.board("notice")["call"]));
            answers.iter().filter(|it| it.1.text().contains(answer)).count() >= count
        });
    }

    /// On every node, and on the standalone server.
    fn set_right(&self, right: &str) {
        self.cluster.on_every_node(["ACL", "SETUSER", "default", right]);
        Client::of_server(&self.source).ok(["ACL", "SETUSER", "default", right]);
    }
}

/// Three proxies that go round: into the cluster, to other pins, out, and in again.
pub struct Tour {
    pub stage: Stage,
    /// The first is never frozen to hold a step.
    pub proxies: [Proxy; 3],
    switches: usize,
}

/// The two processes of a switch.
pub struct Run {
    pub follower: Slotmux,
    pub switch: Slotmux,
}

impl Tour {
    /// Makes so many switches first.
    pub fn new(stage: Stage, switches: usize) -> Self {
        let proxies = [(); 3].map(|()| stage.proxy(PINS));
        proxies[0].client().pipeline((0..600).map(|number| format!("SET job:{number}:filler x")));
        let mut tour = Self { stage, proxies, switches: 0 };
        for _ in 0..switches {
            let run = tour.start(&[]);
            tour.complete(run);
        }
        tour
    }

    fn destination(&self) -> (&'static str, Vec<String>) {
        let (one, other) =
            if self.switches % 6 < 3 { (PINS, OTHER_PINS) } else { (OTHER_PINS, PINS) };
        let with_server = |name: &str| vec![name.into(), self.stage.address(), "--replace".into()];
        match self.switches % 3 {
            0 if self.switches == 0 => (one, vec!["import".into(), self.stage.address()]),
            0 => (one, with_server("import")),
            1 => (other, vec!["remap".into()]),
            _ => (other, with_server("export")),
        }
    }

    pub fn route(&self) -> String {
        self.destination().1.remove(0)
    }

    pub fn start_follower(&self, more: &[&str]) -> Slotmux {
        let (settings, args) = self.destination();
        let args = Vec::from_iter(args.iter().map(String::as_str).chain(more.iter().copied()));
        let before = self.stage.board("notice")["id"].clone();
        let follower = self.stage.start_follower(settings, &args);
        eventually("the follower runs", || {
            let id = &self.stage.board("notice")["id"];
            assert!(follower.is_running(), "{}", follower.output());
            !id.is_null() && *id != before
        });
        follower
    }

    fn start(&self, follower_args: &[&str]) -> Run {
        let follower = self.start_follower(follower_args);
        Run { follower, switch: self.stage.start_switch(&[]) }
    }

    /// Starts the next switch, which stays at `step` until [`Self::release`].
    pub fn hold_at(&self, step: Step) -> Run {
        let (stage, [_, second, third]) = (&self.stage, &self.proxies);
        if step == Step::Copying {
            let before = stage.board("request")["id"].clone();
            let run = self.start(&["--rate", "5000"]);
            eventually("the switch is requested", || stage.board("request")["id"] != before);
            return run;
        }
        let follower = self.start_follower(&[]);
        second.signal(libc::SIGSTOP);
        let run = Run { follower, switch: stage.start_switch(&[]) };
        stage.wait_for_answers("armed", 2);
        if step >= Step::Paused {
            third.signal(libc::SIGSTOP);
            second.signal(libc::SIGCONT);
            stage.wait_for_answers("paused", 2);
        }
        if step == Step::Committed {
            stage.cluster.client(stage.cluster.owner(LAST_SLOT)).ok("ACL SETUSER default -eval");
            third.signal(libc::SIGCONT);
            // An overloaded machine can use up the pause, and the step then has the other outcome.
            eventually("it has an outcome", || stage.board("record")["phase"] != "preparing");
        } else if step == Step::Tidying {
            stage.set_right("-unlink");
            third.signal(libc::SIGCONT);
            assert!(run.switch.wait_for_exit().success(), "{}", run.switch.output());
        }
        run
    }

    pub fn release(&self) {
        self.proxies[1..].iter().for_each(|proxy| proxy.signal(libc::SIGCONT));
        self.stage.set_right("+@all");
    }

    fn has_switched(&self) -> bool {
        let record = wait_for("the attempt has ended", || {
            Some(self.stage.board("record")).filter(|it| it["phase"] == "final")
        });
        record["decisions"]["following"].is_null()
    }

    /// Runs again whatever has to be, until the switch is made and tidied up after. Returns what each
    /// `slotmux switch` that failed has said.
    pub fn complete(&mut self, Run { mut follower, mut switch }: Run) -> Vec<String> {
        let mut failures = Vec::new();
        loop {
            let (code, has_switched) = (switch.wait_for_exit().code(), self.has_switched());
            let output = switch.output();
            assert!(has_switched || code != Some(0), "{output}");
            assert!(!has_switched || !output.contains("called off"), "{output}");
            failures.extend((code == Some(1)).then_some(output));
            if has_switched {
                break;
            }
            assert!(failures.len() < 4, "{failures:#?}");
            if !follower.is_running() {
                follower = self.start_follower(&[]);
            }
            switch = self.stage.start_switch(&[]);
        }
        follower.wait_for_exit();
        if !self.stage.board("record")["decisions"]["untidy"].is_null() {
            self.stage.start_switch(&[]).wait_for_exit();
        }
        let (names, left) = (stored_names(&self.stage.cluster), self.former_pin());
        let is_left = |name: &&String| name.contains(":copied:") || name.contains(left);
        assert_eq!(names.iter().find(is_left), None);
        self.switches += 1;
        failures
    }

    /// A part of the stored names of the other layout.
    fn former_pin(&self) -> &'static str {
        if self.destination().0 == PINS { "{q}" } else { "{jobs}" }
    }
}
