//! What became of each key, and how that is shown.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Keys that are named for each result.
const EXAMPLES: usize = 20;
const LONGEST_NAME_SHOWN: usize = 200;

#[derive(Clone)]
pub struct Key {
    pub db: u32,
    /// What clients call it.
    pub name: Bytes,
    /// What it is called where it is now.
    pub source: Bytes,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.name[..self.name.len().min(LONGEST_NAME_SHOWN)];
        let cut = if shown.len() < self.name.len() { "..." } else { "" };
        write!(f, "\"{}\"{cut} in database {}", shown.escape_ascii(), self.db)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyResult {
    WouldMove,
    WouldCopy,
    /// In a dry run, which cannot compare values.
    NameTaken,
    Moved,
    Copied,
    AlreadyThere,
    Gone,
    Conflict,
    Changed,
    NoDatabase,
    Reserved,
    TooLarge,
    Unreadable,
}

impl KeyResult {
    /// Whether the key stays out of clients' sight until somebody acts.
    pub(super) fn is_problem(self) -> bool {
        self >= Self::Conflict
    }

    fn describe(self, is_export: bool) -> &'static str {
        match self {
            Self::NoDatabase if is_export => "Left, as the target lacks their database",
            Self::TooLarge if is_export => {
                "Left, as the value is over the target's proto-max-bulk-len"
            }
            Self::Unreadable if is_export => {
                "Left, as the target lacks the value's type, module or field expiry"
            }
            Self::WouldMove => "Would move",
            Self::WouldCopy => "Would copy",
            Self::NameTaken => "Name in use, so a conflict unless the values are the same",
            Self::Moved => "Moved",
            Self::Copied => "Copied",
            Self::AlreadyThere => "Already there with the same value",
            Self::Gone => "Expired or deleted meanwhile",
            Self::Conflict => "Conflict with another value under the same name, both kept",
            Self::Changed => "Written to while being moved, both values kept",
            Self::NoDatabase => "Left, as keyspace.databases does not include their database",
            Self::Reserved => "Left, as names that contain __slotmux: are reserved",
            Self::TooLarge => "Left, as the value is over the cluster's proto-max-bulk-len",
            Self::Unreadable => "Left, as the cluster lacks the value's type or module",
        }
    }
}

#[derive(Default)]
struct Group {
    count: u64,
    examples: Vec<String>,
}

/// The outcome of a run that reached its end.
pub struct Report {
    pub(super) is_export: bool,
    is_dry_run: bool,
    results: BTreeMap<KeyResult, Group>,
    /// Tells of keys that the run could not even list.
    pub(super) out_of_reach: Option<String>,
}

impl Report {
    pub(super) fn new(is_dry_run: bool) -> Self {
        Self { is_export: false, is_dry_run, results: BTreeMap::new(), out_of_reach: None }
    }

    pub(super) fn record(&mut self, key: &Key, result: KeyResult) {
        let group = self.results.entry(result).or_default();
        group.count += 1;
        if (self.is_dry_run || result.is_problem()) && group.examples.len() < EXAMPLES {
            group.examples.push(key.to_string());
        }
    }

    pub(super) fn joined(mut self, other: Self) -> Self {
        for (result, Group { count, examples }) in other.results {
            let group = self.results.entry(result).or_default();
            group.count += count;
            group.examples.extend(examples);
            group.examples.truncate(EXAMPLES);
        }
        self
    }

    /// Whether no key was left behind.
    pub fn is_clean(&self) -> bool {
        self.out_of_reach.is_none() && !self.results.keys().any(|result| result.is_problem())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.out_of_reach.iter().try_for_each(|keys| writeln!(f, "Left, as {keys}."))?;
        if self.results.is_empty() {
            return if self.is_clean() { writeln!(f, "Nothing to do.") } else { Ok(()) };
        }
        for (result, Group { count, examples }) in &self.results {
            writeln!(f, "{}: {}", result.describe(self.is_export), keys(*count))?;
            examples.iter().try_for_each(|example| writeln!(f, "  {example}"))?;
            if (1..*count).contains(&(examples.len() as u64)) {
                writeln!(f, "  and {} more", count - examples.len() as u64)?;
            }
        }
        if self.is_dry_run {
            writeln!(f, "This was a dry run, which changed nothing. Add --apply to carry it out.")?;
        }
        Ok(())
    }
}

pub fn keys(count: u64) -> String {
    format!("{count} {}", if count == 1 { "key" } else { "keys" })
}

/// Drawn on standard error if that is a terminal, and cleared when dropped.
pub fn progress_bar(keys: u64) -> ProgressBar {
    let template = "{wide_bar} {human_pos}/{human_len} keys, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(keys).with_style(style).with_finish(ProgressFinish::AndClear)
}
