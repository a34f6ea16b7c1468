//! Finds the two ends of an import, an export or a remap, and starts what its options ask for.

use std::num::NonZeroU32;
use std::rc::Rc;

use super::super::error::Error;
use super::super::pace::Pace;
use super::super::report::{Report, keys};
use super::copier::{Copier, Mode};
use super::display::Display;
use super::end::End;
use super::follower::Follower;
use super::recovery::{ledger_of, recover, refuse, unfinished};
use super::session::Session;
use super::{marks, tidy};
use crate::cluster::Gateway;
use crate::config::{ServerUrl, Settings};
use crate::fleet::{self, Home, Ledger, Phase, Progress, Record, Route};
use crate::keyspace::Layout;

#[derive(Debug, clap::Args)]
pub struct FollowOptions {
    /// Keep the copy in step while clients write, until `slotmux switch`
    #[arg(long, requires = "apply")]
    pub follow: bool,
    /// Overwrite the destination's keys, and delete those that the origin lacks
    #[arg(long)]
    pub replace: bool,
    /// Read at most so many keys a second
    #[arg(long, value_name = "KEYS")]
    pub rate: Option<NonZeroU32>,
    /// Give up a copy that --follow has begun, and delete its keys
    #[arg(long, requires = "apply", conflicts_with_all = ["follow", "replace"])]
    pub discard: bool,
}

/// What a run prints, and whether it has left nothing behind.
pub struct Ending {
    pub text: String,
    pub is_clean: bool,
}

impl From<Report> for Ending {
    fn from(report: Report) -> Self {
        Self { text: report.to_string(), is_clean: report.is_clean() }
    }
}

impl From<String> for Ending {
    fn from(text: String) -> Self {
        Self { text, is_clean: true }
    }
}

pub enum Direction {
    Import(ServerUrl),
    Export(ServerUrl),
    Remap,
}

pub struct Job<'a> {
    pub cluster: &'a Rc<Gateway>,
    pub settings: &'a Settings,
    pub options: &'a FollowOptions,
    pub apply: bool,
}

impl Job<'_> {
    pub async fn run(&self, direction: Direction) -> Result<Ending, Error> {
        let Self { cluster, settings, options, apply } = *self;
        let server = match &direction {
            Direction::Import(url) | Direction::Export(url) => {
                Some(End::on_server(cluster, settings, url).await?)
            }
            Direction::Remap => None,
        };
        let mut ledger = ledger_of(cluster);
        let (record, tidied) = match apply {
            true => recover(cluster, settings, server.as_ref()).await?,
            false => (ledger.read_cluster().await?, None),
        };
        if options.discard {
            return self.discard(&ledger, &record, server).await;
        }
        let own = End::in_cluster(cluster, settings.keyspace.layout());
        let running = async || {
            Ok::<_, Error>(End::in_cluster(cluster, self.running_layout(&ledger, &record).await?))
        };
        let (origin, destination) = match (direction, server.clone()) {
            (Direction::Import(_), Some(server)) => (server, own),
            (_, Some(server)) => (running().await?, server),
            (_, None) => (running().await?, own),
        };
        let route = Route { from: origin.home.clone(), to: destination.home.clone() };
        let has_just_switched = tidied.is_some_and(|it| it.to == route.to);
        if options.follow && (route.from == route.to || has_just_switched) {
            return Ok(format!("The proxies already serve from {}.\n", route.to).into());
        }
        self.check(&route, &record)?;
        let is_resumed = record.decisions.following.is_some();
        let copier = Copier::new(origin, destination, options.replace).await?;
        let follower =
            Follower::new(copier, Pace::new(options.rate), is_resumed || options.replace);
        if !options.follow {
            return self.copy_once(follower).await;
        }
        let mut claim = record.next(ledger.first.now().await?, Phase::Final);
        let is_export = route.to.server().is_some();
        claim.decisions.following = Some(route);
        let record = ledger.publish(&claim).await?;
        if record.decisions != claim.decisions {
            return refuse("another follower has just started; stop it first".into());
        }
        ledger.set_server(server.map(|it| it.dialer()));
        // For a proxy that is given the target as its source too early, and cannot reach the cluster.
        if is_export {
            ledger.publish(&record).await?;
        }
        Ok(Session::new(settings, cluster, follower, ledger, record).run().await?.into())
    }

    fn check(&self, route: &Route, record: &Record) -> Result<(), Error> {
        let decisions = &record.decisions;
        match &decisions.following {
            Some(begun) if self.apply && (begun != route || !self.options.follow) => {
                unfinished(begun)
            }
            _ if decisions.former.contains(&route.from)
                && decisions.resolve(&route.from) != &route.from =>
            {
                refuse(format!(
                    "the proxies have left {} for {}, so its keys are outdated",
                    route.from,
                    decisions.resolve(&route.from)
                ))
            }
            _ => Ok(()),
        }
    }

    /// That of the running proxies, or else of an unfinished copy, the latest switch or the settings.
    async fn running_layout(&self, ledger: &Ledger, record: &Record) -> Result<Layout, Error> {
        let (members, decisions) = (fleet::living(&ledger.first).await?, &record.decisions);
        // The entry of a proxy that has died can be from before the latest switch.
        let homes = members.iter().flat_map(|it| &it.home).map(|home| decisions.resolve(home));
        let mut layouts = homes.filter_map(Home::layout);
        let own = Home::Cluster(self.settings.keyspace.layout());
        match (decisions.following.as_ref().and_then(|it| it.from.layout()), layouts.next()) {
            (Some(begun), _) => Ok(begun.clone()),
            (_, Some(first)) => match layouts.find(|other| *other != first) {
                Some(other) => refuse(format!(
                    "the running proxies have different keyspace settings: {first} and {other}"
                )),
                None => Ok(first.clone()),
            },
            _ if fleet::has_older_proxies(&ledger.first).await? && self.options.follow => {
                refuse("the running proxies are too old to switch; upgrade them first".into())
            }
            _ => match (&decisions.home, decisions.resolve(&own)) {
                (Some(Home::Cluster(latest)), _) => Ok(latest.clone()),
                (_, Home::Server(_)) => refuse(format!(
                    "the proxies have left the cluster for {}",
                    decisions.resolve(&own)
                )),
                _ => Ok(self.settings.keyspace.layout()),
            },
        }
    }

    async fn copy_once(&self, mut follower: Follower) -> Result<Ending, Error> {
        let (mut display, mut progress) = (Display::of_follower(), Progress::default());
        follower.report = Some(Report::new(!self.apply));
        let show = |follower: &Follower| {
            follower.show(&mut progress);
            if progress.stage != "following" {
                display.show(&progress);
            }
        };
        follower.copy_once(if self.apply { Mode::Copy } else { Mode::DryRun }, show).await?;
        if self.apply {
            marks::delete_all(&follower.copier.destination).await?;
        }
        let mut ending = Ending::from(follower.report.take().unwrap_or(Report::new(false)));
        ending.is_clean &= follower.function_problems.is_empty();
        ending.text.extend(follower.function_problems.iter().map(|it| format!("Left, as {it}.\n")));
        Ok(ending)
    }

    async fn discard(
        &self,
        ledger: &Ledger,
        record: &Record,
        server: Option<End>,
    ) -> Result<Ending, Error> {
        let Some(route) = &record.decisions.following else { return Ok(Report::new(false).into()) };
        let destination = match (&route.to, server) {
            (Home::Cluster(layout), _) => End::in_cluster(self.cluster, layout.clone()),
            (to, Some(server)) if *to == server.home => server,
            _ => return unfinished(route),
        };
        let members = fleet::living(&ledger.first).await?;
        if route.name() == "remap" && members.iter().any(|it| it.home.as_ref() == Some(&route.to)) {
            return refuse(format!("a proxy serves from {}; stop it first", route.to));
        }
        let count = tidy::discard(ledger, route, &destination).await?;
        if route.to.server().is_some() {
            let mut ledger = ledger_of(self.cluster);
            ledger.set_server(Some(destination.dialer()));
            ledger.publish(&ledger.read_cluster().await?).await?;
        }
        Ok(format!("Deleted from {}: {}\n", route.to, keys(count)).into())
    }
}
