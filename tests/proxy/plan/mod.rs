//! `slotmux plan`, and the advice that a proxy gives by the same logic.

mod advice;
mod capture;
mod live;

use crate::scripts::eval;
use crate::support::*;

/// A `slotmux plan` that listens.
pub struct Planning(Slotmux);

impl Planning {
    pub fn start(server: &Server, args: &[&str]) -> Self {
        Self::of(&server.address().to_string(), args)
    }

    fn of(source: &str, args: &[&str]) -> Self {
        let run = Launcher::new().args(["plan", source]).args(args).run();
        eventually("plan listens", || run.log().contains("Listening"));
        Self(run)
    }

    fn interrupt(self) -> Slotmux {
        self.0.signal(libc::SIGINT);
        assert_eq!(self.0.wait_for_exit().code(), Some(0));
        self.0
    }

    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.interrupt().stdout()).unwrap()
    }
}

/// The entries of a settings file, without their comments.
fn pins_in(settings: &str) -> Vec<&str> {
    settings.lines().filter_map(|line| line.strip_prefix("    - ")).collect()
}
