//! Shows a follower's progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::Instant;

use crate::fleet::Progress;

const LINE_PERIOD: Duration = Duration::from_secs(10);

pub struct Display {
    bar: ProgressBar,
    /// What to say while there is nothing to copy but changes.
    in_step: &'static str,
    /// The stage and the problem of the latest line, and its time.
    last: Option<((String, Option<String>), Instant)>,
}

impl Display {
    pub fn of_follower() -> Self {
        Self::new("In step and ready for `slotmux switch`")
    }

    pub fn of_switch() -> Self {
        Self::new("The copy is in step, and the switch is under way")
    }

    fn new(in_step: &'static str) -> Self {
        let style =
            ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
        Self {
            bar: ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear),
            in_step,
            last: None,
        }
    }

    pub fn show(&mut self, progress: &Progress) {
        let (line, state) =
            (describe(progress, self.in_step), (progress.stage.clone(), progress.problem.clone()));
        self.bar.set_length(progress.keys_total);
        self.bar.set_position(progress.keys_done);
        self.bar.set_message(line.clone());
        let is_due = |(last, at): &(_, Instant)| {
            *last != state || self.bar.is_hidden() && at.elapsed() > LINE_PERIOD
        };
        if self.last.as_ref().is_none_or(is_due) {
            self.bar.suspend(|| eprintln!("{line}"));
            self.last = Some((state, Instant::now()));
        }
    }
}

fn describe(progress: &Progress, in_step: &str) -> String {
    let Progress { stage, keys_done, keys_total, keys_per_second, keys_behind, lag_ms, .. } =
        progress;
    let lag = format!("lag {lag_ms} ms, {keys_behind} keys behind");
    let mut line = match progress.seconds_left {
        _ if stage == "following" => format!("{in_step}: {lag}"),
        _ if *keys_total == 0 => format!("{stage}: {lag}"),
        Some(left) => {
            let left = humantime::format_duration(Duration::from_secs(left));
            format!(
                "{stage}: {keys_done} of {keys_total} keys, {keys_per_second} a second, {left} left; {lag}"
            )
        }
        None => format!("{stage}: {keys_done} of {keys_total} keys; {lag}"),
    };
    line[..1].make_ascii_uppercase();
    if progress.keys_left_out > 0 {
        line += &format!("; at least {} keys cannot be copied", progress.keys_left_out);
    }
    progress.problem.iter().fold(line, |line, problem| format!("{line}; waiting: {problem}"))
}
