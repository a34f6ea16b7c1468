//! Keeps a log statement that runs again and again from drowning the others.
//!
//! A statement may write [`LINES_PER_PERIOD`] lines in a period. The rest are counted, and one line
//! at the period's end gives their number and the last of them. A statement that overflowed gets
//! only such summaries until a period passes without it.

use std::fmt::{Debug, Write};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

pub const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 10;
/// The target of events that always pass, as the summaries must.
pub const UNFILTERED: &str = module_path!();

#[derive(Clone, Default)]
pub struct FloodFilter {
    statements: Arc<DashMap<Identifier, Statement>>,
}

struct Statement {
    level: Level,
    written: u32,
    left_out: u64,
    last: String,
}

impl FloodFilter {
    pub fn end_period(&self) {
        let mut summaries = Vec::new();
        self.statements.retain(|_, Statement { level, left_out, last, .. }| {
            let overflowed = *left_out > 0;
            if overflowed {
                summaries.push((*level, std::mem::take(left_out), std::mem::take(last)));
            }
            overflowed
        });
        for (level, left_out, last) in summaries {
            let summary = format!("left out {left_out} similar lines; the last was: {last}");
            match level {
                Level::ERROR => tracing::error!("{summary}"),
                Level::WARN => tracing::warn!("{summary}"),
                _ => tracing::info!("{summary}"),
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for FloodFilter {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let (source, level) = (event.metadata(), *event.metadata().level());
        // Whoever asks for `debug` wants every line.
        if level > Level::INFO || source.target() == UNFILTERED {
            return true;
        }

        let first = || Statement { level, written: 0, left_out: 0, last: String::new() };
        let mut statement = self.statements.entry(source.callsite()).or_insert_with(first);
        if statement.written < LINES_PER_PERIOD {
            statement.written += 1;
            return true;
        }
        statement.left_out += 1;
        statement.last.clear();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(statement.last, "{value:?}"),
                name => write!(statement.last, " {name}={value:?}"),
            };
        });
        false
    }
}
