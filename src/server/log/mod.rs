//! The log on standard error: one line for each event, as text or JSON.

mod flood;

use std::convert::Infallible;
use std::fmt::{self, Display, Write};
use std::{io, panic, process};

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::SetGlobalDefaultError;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry, reload};

use self::flood::FloodFilter;
use crate::config::{LogFormat, LogSettings};

pub struct Log {
    level: reload::Handle<LevelFilter, Registry>,
    floods: FloodFilter,
}

impl Log {
    /// From here on, a panic is logged and ends the process.
    pub fn start(settings: &LogSettings) -> Result<Self, SetGlobalDefaultError> {
        let (filter, level) = reload::Layer::new(LevelFilter::from_level(settings.level));
        let floods = FloodFilter::default();
        // Reporting a closed standard error on standard error would panic.
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
        let lines = lines.with_writer(io::stderr).with_target(false);
        let lines = match settings.format {
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
            LogFormat::Text => {
                let fields = debug_fn(|line, field, value| match field.name() {
                    "message" => write!(line, "{}", OneLine(format_args!("{value:?}"))),
                    name => write!(line, "{name}={}", OneLine(format_args!("{value:?}"))),
                });
                lines.fmt_fields(fields.delimited(" ")).boxed()
            }
        };
        let subscriber = Registry::default().with(filter).with(floods.clone()).with(lines);
        tracing::subscriber::set_global_default(subscriber)?;
        abort_on_panic(settings.format);
        Ok(Self { level, floods })
    }

    pub fn set_level(&self, level: Level) {
        self.level.reload(level).expect("the global subscriber is never dropped");
    }

    pub fn summarise_floods(&self) {
        self.floods.end_period();
    }

    pub async fn summarise_floods_regularly(&self) -> Infallible {
        loop {
            tokio::time::sleep(flood::PERIOD).await;
            self.summarise_floods();
        }
    }
}

/// The runtime would only end the task. If clients share that task, they would hang behind a proxy
/// that looks healthy, while one that has ended is restarted.
fn abort_on_panic(format: LogFormat) {
    let print_with_backtrace = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        match format {
            LogFormat::Text => print_with_backtrace(panic),
            LogFormat::Json => tracing::error!(target: flood::UNFILTERED, "{panic}"),
        }
        process::abort();
    }));
}

/// Shows text with its control characters escaped, so that what a client or a node wrote can
/// neither start a line nor steer a terminal.
pub struct OneLine<T>(pub T);

impl<T: Display> Display for OneLine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|letter| match letter {
            '"' | '\'' | '\\' => f.write_char(letter),
            _ => letter.escape_debug().fmt(f),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::OneLine;

    #[test]
    fn what_could_forge_a_line_is_escaped_and_other_text_is_not() {
        let forged = OneLine("a\r\nINFO \x1b[2J\u{85}\u{2028}\u{202e}").to_string();
        assert_eq!(forged, r"a\r\nINFO \u{1b}[2J\u{85}\u{2028}\u{202e}");
        let plain = r#"the key "größe" isn't 鍵"#;
        assert_eq!(OneLine(plain).to_string(), plain);
    }
}
