//! Plans from a running server, and shows the progress.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::lines::Lines;
use super::listener::{Event, listen};
use super::outcome::Plan;
use super::survey;
use super::traffic::Traffic;
use crate::migrate::{Error, SourceAccess, unreadable};

pub fn watch(url: &str, access: &SourceAccess, duration: Option<Duration>) -> Result<Plan, Error> {
    let (sender, events) = mpsc::channel();
    thread::scope(|scope| {
        let listener = scope.spawn(|| block_on(listen(url, access, duration, sender))?);
        let traffic = follow(&events, duration);
        let cut_short = listener.join().map_err(|_| unreadable("the reading failed"))??;
        let cut_short = cut_short.map(|why| format!("the plan covers less than was asked: {why}"));
        let used = traffic.samples.uses();
        let survey = async { survey::take(access.connect(url, None).await.ok()?, &used).await };
        Ok(Plan::new(traffic, block_on(survey)?, cut_short))
    })
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    crate::net::block_on(work).map_err(unreadable)
}

fn follow(events: &Receiver<Event>, duration: Option<Duration>) -> Traffic {
    let Ok(Event::Listening(commands, is_guarded)) = events.recv() else {
        return Traffic::new(None);
    };
    say(
        "MONITOR slows a server down, to half of its peak rate or less. Prefer a time when it has room.\n",
    );
    if !is_guarded {
        say(
            "The server refuses CLIENT LIST ID, so its buffer for this connection cannot be watched.\n",
        );
    }
    let until =
        duration.map_or("until".into(), |it| format!("for {} s, or until", it.as_secs_f64()));
    say(&format!("Listening {until} Ctrl-C.\n"));

    let (mut traffic, mut lines) = (Traffic::new(Some(&commands)), Lines::default());
    let (start, is_terminal) = (Instant::now(), io::stderr().is_terminal());
    let mut next_progress = Duration::from_secs(1);
    loop {
        match events.recv_timeout(next_progress.saturating_sub(start.elapsed())) {
            Ok(Event::Output(bytes, _room)) => {
                lines.feed(&bytes, &mut |line| traffic.observe(line))
            }
            Err(RecvTimeoutError::Disconnected) => break,
            _ => {}
        }
        if start.elapsed() >= next_progress {
            let (seconds, commands) = (start.elapsed().as_secs(), traffic.commands);
            say(&format!(
                "{seconds} s: {commands} commands{}",
                if is_terminal { '\r' } else { '\n' }
            ));
            next_progress =
                Duration::from_secs(seconds + if is_terminal { 1 } else { seconds.min(60) });
        }
    }
    traffic.listened = Some(start.elapsed().as_secs_f64());
    traffic
}

/// Nobody may be reading.
fn say(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
