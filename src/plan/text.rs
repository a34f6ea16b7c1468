//! A plan as a settings file, as a report for people, and as JSON.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanBytes;

use super::findings::{Finding, Verdict};
use super::outcome::{Plan, PlannedPin};
use super::shares::Shares;
use crate::advice::{AtomicEntry, Entry};

pub struct SettingsFile<'a>(pub &'a Plan);

impl Display for SettingsFile<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Plan { commands, databases, pins, atomic, .. } = self.0;
        writeln!(
            out,
            "# From `slotmux plan`, after {commands} commands: slotmux --config THIS --seed HOST:PORT"
        )?;
        writeln!(out, "keyspace:")?;
        if let Some(databases) = databases {
            writeln!(out, "  # Database {} is in use.\n  databases: {databases}", databases - 1)?;
        }
        if !atomic.is_empty() {
            writeln!(out, "  # A pin would put too much on one shard.\n  atomic:")?;
        }
        for it in atomic {
            writeln!(out, "    # {}.\n    - {}", it.reason, AtomicEntry(&it.pin))?;
        }
        if pins.is_empty() && !atomic.is_empty() {
            return writeln!(out, "  pins: []");
        } else if pins.is_empty() {
            return writeln!(
                out,
                "  # No script or watched transaction spanned slots.\n  pins: []"
            );
        }
        writeln!(out, "  pins:")?;
        pins.iter()
            .try_for_each(|it| writeln!(out, "    # {}.\n    - {}", it.reason, Entry(&it.pin)))
    }
}

pub fn json(plan: &Plan) -> serde_json::Value {
    let mut json = serde_json::json!(plan);
    json["settings"] = SettingsFile(plan).to_string().into();
    json
}

pub struct Report<'a>(pub &'a Plan);

impl Display for Report<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let plan = self.0;
        writeln!(out, "Saw {} commands in {:.1} s.", plan.commands, plan.seconds)?;
        if plan.unreadable_count > 0 {
            let numbers =
                Vec::from_iter(plan.unreadable_lines.iter().map(|it| format!("line {it}")));
            let more = if plan.unreadable_count > numbers.len() as u64 { " and more" } else { "" };
            let lines = if plan.unreadable_count == 1 { "line" } else { "lines" };
            writeln!(
                out,
                "Could not read {} {lines}: {}{more}.",
                plan.unreadable_count,
                numbers.join(", ")
            )?;
        }
        section(out, "Pins", plan.pins.iter().map(describe_pin))?;
        if !plan.atomic.is_empty() {
            let describe = |it: &PlannedPin| {
                let (entry, shares) = (AtomicEntry(&it.pin), describe_shares(&it.covers));
                format!(
                    "{entry}\nkeeps {shares} spread over the shards\nthe pin {} would be faster, on one shard",
                    Entry(&it.pin)
                )
            };
            section(out, "Atomic keys", plan.atomic.iter().map(describe))?;
        }
        let served = match plan.atomic.is_empty() {
            true => "Served by the pins, and refused without them",
            false => "Served by the pins and keyspace.atomic, and refused without them",
        };
        for (verdict, title) in [
            (Verdict::Refused, "Refused, also with these settings"),
            (Verdict::RefusedWithoutPins, served),
            (Verdict::Emulated, "Emulated across slots"),
            (Verdict::NotAtomic, "Not atomic across slots"),
        ] {
            section(
                out,
                title,
                plan.findings.iter().filter(|it| it.verdict == verdict).map(describe_finding),
            )?;
        }
        let hot = plan.hot_keys.iter().map(|it| {
            let rate = it.per_second.map(|rate| format!(", {rate} a second")).unwrap_or_default();
            format!(
                "{} in database {}: {} of the traffic{rate}",
                it.key,
                it.database,
                percent(it.share)
            )
        });
        section(out, "Hot keys, which hot_keys.mode can spread", hot)?;
        let large = plan
            .large_keys
            .iter()
            .map(|it| format!("{} in database {}: {}", it.key, it.database, HumanBytes(it.bytes)));
        section(out, "Large keys", large)?;
        section(out, "What this plan cannot know", plan.unknowns.iter().cloned())?;
        if !plan.pins.is_empty() {
            writeln!(
                out,
                "\nIf the cluster has such keys already, run `slotmux remap` with the new settings."
            )?;
        }
        Ok(())
    }
}

fn section(
    out: &mut Formatter<'_>,
    title: &str,
    items: impl Iterator<Item = String>,
) -> fmt::Result {
    let mut items = items.peekable();
    writeln!(out, "\n{title}:{}", if items.peek().is_none() { " none" } else { "" })?;
    items.try_for_each(|item| writeln!(out, "  {}", item.replace('\n', "\n    ")))
}

fn describe_pin(PlannedPin { pin, covers, on_one_shard, .. }: &PlannedPin) -> String {
    let mut text = format!("{}\n", Entry(pin));
    if pin.groups.is_empty() {
        text += &format!("puts {} on one shard", describe_shares(on_one_shard));
    } else {
        text += &format!(
            "spreads {}\nits largest group puts {} on one shard",
            describe_shares(covers),
            describe_shares(on_one_shard)
        );
    }
    if on_one_shard.is_heavy() {
        text += "\none master must have the memory and the speed for that";
        text += &format!(
            "\nin its place, {} in keyspace.atomic keeps the keys spread, but is slower",
            AtomicEntry(pin)
        );
    }
    text
}

fn describe_shares(Shares { keys, bytes, traffic }: &Shares) -> String {
    let bytes = bytes.map_or("an unknown share".into(), percent);
    format!(
        "{} of the keys, {bytes} of the bytes and {} of the traffic",
        percent(*keys),
        percent(*traffic)
    )
}

fn describe_finding(Finding { command, reason, keys, tally, .. }: &Finding) -> String {
    let times = if tally.count == 1 { "once".into() } else { format!("{} times", tally.count) };
    let example =
        if keys.is_empty() { String::new() } else { format!("\nas on {}", keys.join(" and ")) };
    let more = if tally.has_more_clients { " and others" } else { "" };
    let command = command.to_uppercase().replace('|', " ");
    format!("{command}, {times}: {reason}{example}\nfrom {}{more}", tally.clients.join(", "))
}

fn percent(share: f64) -> String {
    format!("{:.1$}%", share * 100.0, usize::from(share > 0.0 && share < 0.1))
}
