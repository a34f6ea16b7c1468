//! What must hold for subscribers: each message once and in order, or else a disconnection.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::checker::{Checker, Violation};
use super::history::{Action, Operation, Subscription};
use super::listeners::Kind;

/// How long the proxy may take to disconnect a subscriber that has missed a message.
pub const TOLD_WITHIN: Duration = Duration::from_secs(10);
/// A node that crashes takes with it the messages of about this long before and after.
pub const CRASH_MARGIN: Duration = Duration::from_secs(1);

impl<'a> Checker<'a> {
    pub fn check_subscription(&mut self, subscription: &Subscription) {
        let (history, end) = (self.history, *subscription.time.end());
        // A key's events are in order, but each of these keys has only one.
        let is_ordered = !matches!(subscription.kind, Kind::KeyEvents | Kind::KeyspacePattern);
        let was_told =
            |sent: &Operation| subscription.was_closed && *sent.time.end() + TOLD_WITHIN > end;
        let is_stuck_on_bus = |sent: &Operation| {
            matches!(subscription.kind, Kind::Channels | Kind::Pattern | Kind::ShardChannels)
                && history.bus_outages.iter().any(|it| it.covers(sent, &sent.keys[0]))
        };
        let (mut heard, mut latest) = (HashSet::new(), HashMap::<&str, &Operation>::new());
        for token in &subscription.tokens {
            let topic = subscription.topics.iter().find(|topic| token.ends_with(*topic));
            let topic = topic.unwrap_or(&subscription.topics[0]);
            let Some(sent) = self.writer_of(token, topic) else { continue };
            if !heard.insert(sent.id) {
                self.report(Violation::Repeated, (subscription, sent));
            } else if let Some(later) = latest.get(topic.as_str()).filter(|it| it.id > sent.id) {
                // A master that thaws still publishes what it had been sent.
                let may_be_late = sent.is_in_doubt() || history.is_exposed(sent, topic);
                if is_ordered && !may_be_late && !is_stuck_on_bus(sent) && !was_told(sent) {
                    self.report(Violation::Reordered, (subscription, sent, "came after", later));
                }
            } else {
                latest.insert(topic, sent);
            }
        }

        let is_due = |sent: &&Operation| {
            sent.action == Action::Announce
                && subscription.topics.contains(&sent.keys[0])
                && sent.answer().is_some()
                && sent.time.start() > subscription.time.start()
                && !was_told(sent)
        };
        let missed = history.operations.iter().filter(is_due).filter(|it| !heard.contains(&it.id));
        let (excused, missed): (Vec<_>, Vec<_>) = missed.partition(|sent| {
            let mut crashes = history.crashes.iter();
            crashes
                .any(|it| sent.overlaps(&(*it.start() - CRASH_MARGIN..=*it.end() + CRASH_MARGIN)))
                || history.is_exposed(sent, &sent.keys[0])
                || is_stuck_on_bus(sent)
        });
        self.missed_in_crashes += excused.len();
        if let Some(first) = missed.first() {
            self.report(Violation::Missed, (subscription, "missed", missed.len(), "from", first));
        }

        let explains =
            |it: &RangeInclusive<Instant>| (*it.start()..*it.end() + TOLD_WITHIN).contains(&end);
        let is_explained = match subscription.kind {
            // It cannot always follow its slot without a gap.
            Kind::ShardChannels => history.handovers.iter().any(explains),
            // An importer does not mark where the events of its own clients begin.
            Kind::KeyEvents | Kind::KeyspacePattern => {
                history.atomic_migrations.iter().any(explains)
            }
            Kind::Channels | Kind::Pattern => false,
        };
        let is_disrupted = history.disruptions.iter().any(|it| explains(&it.time));
        if subscription.was_closed && !is_explained && !is_disrupted {
            self.report(Violation::Unprovoked, subscription);
        }
    }
}
