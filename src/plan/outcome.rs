//! The plan: the settings that the traffic needs, and what it would meet under them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::findings::{Finding, Verdict, two_keys};
use super::samples::{MOST_NAMED, SAMPLE_SIZE, SampledKey, keep_largest};
use super::shares::{self, Shares, rounded};
use super::survey::Survey;
use super::traffic::Traffic;
use crate::advice::{Anchor, Bystanders, Tie, common_length, solve};
use crate::command::KeyLayout;
use crate::config::KeyspaceSettings;
use crate::keyspace::{Names, Pin, readable};

/// Of all uses of keys.
const HOT_SHARE: f64 = 0.01;
const LEAST_HOT_USES: f64 = 20.0;
/// A key with this share of the uses counts as a crowd, which no pin takes in without need.
const CROWD_SHARE: f64 = 0.05;

#[derive(Serialize)]
pub struct Plan {
    pub commands: u64,
    pub seconds: f64,
    /// The value for `keyspace.databases`, if the default is too low.
    pub databases: Option<u32>,
    pub pins: Vec<PlannedPin>,
    /// Pins that would put too much on one shard, and whose keys `keyspace.atomic` serves instead.
    pub atomic: Vec<PlannedPin>,
    pub findings: Vec<Finding>,
    pub hot_keys: Vec<HotKey>,
    pub large_keys: Vec<LargeKey>,
    pub unreadable_count: u64,
    pub unreadable_lines: Vec<u64>,
    pub unknowns: Vec<String>,
    pub cut_short: Option<String>,
}

#[derive(Serialize)]
pub struct PlannedPin {
    #[serde(flatten, serialize_with = "as_in_settings")]
    pub pin: Pin,
    pub reason: String,
    pub covers: Shares,
    pub on_one_shard: Shares,
}

#[derive(Serialize)]
pub struct HotKey {
    pub database: u32,
    pub key: String,
    pub share: f64,
    pub per_second: Option<f64>,
}

#[derive(Serialize)]
pub struct LargeKey {
    pub database: u32,
    pub key: String,
    pub bytes: u64,
}

impl Plan {
    pub(super) fn new(
        mut traffic: Traffic,
        survey: Option<Survey>,
        cut_short: Option<String>,
    ) -> Self {
        traffic.finish();
        let (seen, uses) = (traffic.samples.keys(), traffic.samples.uses());
        let stored = survey.as_ref().map_or(&[][..], |survey| &survey.keys);
        let share = |key: &SampledKey| key.weight / traffic.samples.use_count as f64;
        let hot = Vec::from_iter(
            uses.iter().take_while(|it| share(it) >= HOT_SHARE && it.weight >= LEAST_HOT_USES),
        );
        let crowds = Vec::from_iter(hot.iter().copied().filter(|key| share(key) >= CROWD_SHARE));
        let names = choose_pins(&traffic, &[&seen, stored], &crowds);

        let keys = if stored.is_empty() { &seen } else { stored };
        let pins = names.pins().iter().map(|pin| {
            let [covers, on_one_shard] = shares::of_pin(&names, pin, keys, &uses);
            PlannedPin {
                pin: pin.clone(),
                reason: reason(&traffic, &names, pin),
                covers,
                on_one_shard,
            }
        });
        let (atomic, pins) = pins.partition(|it| {
            it.on_one_shard.is_heavy()
                && super::atomic::suits(&traffic, &names, &it.pin, keys, &uses)
        });
        let seconds = traffic
            .listened
            .or(traffic.span.map(|(first, last)| (last - first).max(0.0)))
            .unwrap_or(0.0);
        let hot_keys = hot.iter().take(MOST_NAMED).map(|key| HotKey {
            database: key.db,
            key: readable(&key.name),
            share: rounded(share(key)),
            per_second: (seconds > 0.0).then(|| (key.weight / seconds).round()),
        });
        let mut large = [stored, &traffic.samples.largest].concat();
        keep_largest(&mut large);
        let large_keys = large.iter().map(|key| LargeKey {
            database: key.db,
            key: readable(&key.name),
            bytes: key.bytes,
        });
        let last_database = stored.iter().map(|key| key.db).fold(traffic.last_database, u32::max);
        Self {
            commands: traffic.commands,
            seconds: rounded(seconds),
            databases: (last_database >= KeyspaceSettings::default().databases)
                .then_some(last_database + 1),
            pins,
            atomic,
            hot_keys: hot_keys.collect(),
            large_keys: large_keys.collect(),
            unreadable_count: traffic.unreadable,
            unreadable_lines: traffic.unreadable_lines.clone(),
            unknowns: unknowns(&traffic, survey.as_ref()),
            cut_short,
            findings: findings(traffic, &names),
        }
    }
}

fn choose_pins(traffic: &Traffic, samples: &[&[SampledKey]], crowds: &[&SampledKey]) -> Names {
    let (mut pins, mut taken) = (Vec::new(), Vec::new());
    for db in BTreeSet::from_iter(traffic.tied.iter().map(|(_, tie, _)| tie.db)) {
        let keys = samples.iter().copied().flatten().filter(|key| key.db == db);
        let keys = BTreeSet::from_iter(keys.map(|key| &key.name)).into_iter();
        let crowds =
            crowds.iter().filter(|key| key.db == db).flat_map(|key| [&key.name; Bystanders::CROWD]);
        let bystanders = Bystanders::among(
            keys.chain(crowds).cloned().collect(),
            db,
            &traffic.tied,
            &traffic.loose,
        );
        pins.extend(solve(db, &traffic.tied, &Names::default(), &bystanders, &mut taken));
    }
    Names::new(pins).expect("the solver's rules do not overlap")
}

fn reason(traffic: &Traffic, names: &Names, pin: &Pin) -> String {
    let is_covered =
        |tie: &Tie| tie.members.iter().any(|it| names.pin_of(tie.db, &it.name) == Some(pin));
    let ties = Vec::from_iter(traffic.tied.iter().filter(|(_, tie, _)| is_covered(tie)));
    let commands =
        BTreeSet::from_iter(ties.iter().map(|((command, _), ..)| command.to_uppercase()));
    let commands = Vec::from_iter(commands).join(", ").replace("EXEC", "WATCH with EXEC");
    let calls: u64 = ties.iter().map(|(.., tally)| tally.count).sum();
    // Keys that differ early show best why the pin is as wide as it is.
    let likeness =
        |keys: &[String]| common_length(keys[0].as_bytes(), keys[keys.len() - 1].as_bytes());
    let examples = ties.iter().map(|(_, tie, _)| (tie.holds_by_itself(), two_keys(tie)));
    let example =
        examples.min_by_key(|(holds, keys)| (*holds, keys.len() < 2, likeness(keys), keys.clone()));
    let need = match &example.unwrap_or_default().1[..] {
        [one, other] => format!("used keys such as {one} and {other} together"),
        keys => format!("used {} without declaring it", keys.concat()),
    };
    format!("{commands} {need} ({calls} {})", if calls == 1 { "call" } else { "calls" })
}

fn findings(mut traffic: Traffic, names: &Names) -> Vec<Finding> {
    let is_sort = |name| traffic.table.named(name).is_some_and(|it| it.keys == KeyLayout::Sort);
    let mut ties = Vec::from_iter(traffic.tied.iter().chain(traffic.loose.iter()));
    ties.sort_by_key(|(label, tie, _)| (*label, *tie));
    for (&(command, verdict), tie, tally) in ties {
        let is_mapped =
            || tie.db != 0 || tie.members.iter().any(|it| names.pin_of(0, &it.name).is_some());
        let reason = match verdict {
            Verdict::RefusedWithoutPins if tie.holds_by_itself() => continue,
            Verdict::RefusedWithoutPins if tie.anchor != Anchor::DeclaredKey => {
                "the script declares no key"
            }
            Verdict::RefusedWithoutPins if is_sort(command) => {
                "its patterns form other keys; they also need Redis 8 or Valkey 9, as a cluster of Redis 7 refuses them"
            }
            Verdict::RefusedWithoutPins => "its keys are in several slots",
            Verdict::Refused
                if is_mapped() || tie.anchor != Anchor::DeclaredKey && !names.is_identity(0) =>
            {
                "a function must declare its keys, and cannot use pinned ones or a numbered database; use EVAL"
            }
            Verdict::Refused if !tie.holds_by_itself() && !tie.members.is_empty() => {
                "a function's keys need one hash tag, and one must be declared; or use EVAL"
            }
            _ if tie.holds_under(names) => continue,
            Verdict::Emulated => "it runs in steps, with the same result but not atomically",
            _ => "it is split by slot, and only each part is atomic",
        };
        traffic.findings.add((verdict, command, reason), tie, tally);
    }
    traffic.findings.into_list()
}

fn unknowns(traffic: &Traffic, survey: Option<&Survey>) -> Vec<String> {
    let mut unknowns = vec![
        "Code that did not run, such as a nightly job or the handling of a failure, may need more.".to_owned(),
        "MONITOR does not show administrative commands such as CONFIG, which may need clients.allow_admin.".into(),
        "Whether a transaction without WATCH must be atomic. If so, pin its keys or cover them with keyspace.atomic.".into(),
        "The commands of a watched transaction that was aborted each time.".into(),
    ];
    unknowns.push(match survey {
        Some(Survey { keys, total }) if (keys.len() as u64) < *total => {
            format!("Shares of keys and bytes, and large keys, are from a sample of {} of the {total} keys.", keys.len())
        }
        Some(_) => "Shares of keys and bytes are those at the end, and can differ at other times.".into(),
        None => format!("The stored data. Shares are from up to {SAMPLE_SIZE} keys in the traffic, and sizes from the largest write to each."),
    });
    if traffic.commands == 0 {
        unknowns.insert(0, "Anything about the application: no command was seen.".into());
    }
    if !traffic.unknown_commands.is_empty() {
        let names = Vec::from_iter(traffic.unknown_commands.iter().map(String::as_str));
        unknowns.push(format!("The keys of these commands: {}.", names.join(", ")));
    }
    if traffic.untracked > 0 {
        unknowns.push(format!(
            "The keys of {} scripts or transactions, which there was no memory for.",
            traffic.untracked
        ));
    }
    unknowns
}

fn as_in_settings<S: serde::Serializer>(pin: &Pin, serializer: S) -> Result<S::Ok, S::Error> {
    let prefixes = Vec::from_iter(pin.prefixes.iter().map(|it| String::from_utf8_lossy(it)));
    let groups = Vec::from_iter(pin.groups.iter().map(ToString::to_string));
    serde_json::json!({"name": pin.name, "database": pin.database, "prefixes": prefixes, "groups": groups}).serialize(serializer)
}
