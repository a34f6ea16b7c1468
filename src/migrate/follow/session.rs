//! The state of a run of `--follow`, and the heartbeat by which others learn of it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::super::error::Error;
use super::copier::Copier;
use super::follower::Follower;
use crate::cluster::{Gateway, Identity};
use crate::config::Settings;
use crate::fleet::{self, Ledger, Notice, Phase, Progress, Record, Request, Route, TERM};

const HEARTBEAT: Duration = Duration::from_millis(100);

pub struct Session {
    pub settings: Settings,
    pub cluster: Rc<Gateway>,
    pub route: Route,
    pub follower: Follower,
    pub ledger: Rc<Ledger>,
    /// The latest final record.
    pub record: Rc<RefCell<Record>>,
    pub notice: Rc<RefCell<Notice>>,
    pub request: Rc<RefCell<Option<Request>>>,
}

impl Session {
    pub fn new(
        settings: &Settings,
        cluster: &Rc<Gateway>,
        follower: Follower,
        ledger: Ledger,
        record: Record,
    ) -> Self {
        let Copier { origin, destination, .. } = &*follower.copier;
        let route = Route { from: origin.home.clone(), to: destination.home.clone() };
        let (kind, from, to) = (route.name().into(), route.from.to_string(), route.to.to_string());
        let progress = Progress { kind, from, to, stage: "copying".into(), ..Progress::default() };
        let notice = Notice { id: Identity::own().id.clone(), progress, ..Notice::default() };
        let (settings, cluster, ledger) = (settings.clone(), cluster.clone(), ledger.into());
        let (record, notice) = (Rc::new(record.into()), Rc::new(notice.into()));
        Self { settings, cluster, route, follower, ledger, record, notice, request: Rc::default() }
    }

    pub fn is_requested(&self, id: &str) -> bool {
        // What a follower has read before it was frozen says nothing.
        let is_current = self.follower.copier.allowed_until.get() > Some(Instant::now());
        is_current && self.request.borrow().as_ref().is_some_and(|it| it.id == id)
    }

    pub fn heartbeat(&self) -> Heartbeat {
        Heartbeat {
            ledger: self.ledger.clone(),
            copier: self.follower.copier.clone(),
            route: self.route.clone(),
            record: self.record.clone(),
            notice: self.notice.clone(),
            request: self.request.clone(),
        }
    }
}

/// Renews the notice, reads the request, and writes the route back after a flush.
pub struct Heartbeat {
    ledger: Rc<Ledger>,
    copier: Rc<Copier>,
    route: Route,
    record: Rc<RefCell<Record>>,
    notice: Rc<RefCell<Notice>>,
    request: Rc<RefCell<Option<Request>>>,
}

impl Heartbeat {
    pub async fn run(&self) -> Error {
        loop {
            sleep(HEARTBEAT).await;
            if let Err(error @ Error::Refused(_)) = self.beat().await {
                return error;
            }
        }
    }

    pub async fn beat(&self) -> Result<(), Error> {
        let (records, began) = (&self.ledger.first, Instant::now());
        let (board, now) = (records.board().await?, records.now().await?);
        let mut notice = self.notice.borrow().clone();
        if board.notice.is_some_and(|other| other.id != notice.id && other.until > now) {
            return Err(Error::Refused(
                "another follower is running; stop it, and wait three seconds".into(),
            ));
        }
        let known = self.record.borrow().clone();
        let has_switched = notice.verdict.as_ref().is_some_and(|it| it.is_switched);
        // Others may have ended this follower's attempt and gone on, while it was frozen.
        if has_switched || notice.call.is_some_and(|call| board.record.serial <= call) {
        } else if board.record.age() < known.age() {
            self.ledger.publish_in_cluster(&known).await?;
        } else if board.record.decisions.following.as_ref() != Some(&self.route) {
            return Err(Error::Refused(
                "the copy has been switched to or discarded by another process".into(),
            ));
        } else if board.record.phase == Phase::Final {
            self.record.replace(board.record);
        }
        self.request.replace(board.request.filter(|it| it.until > now && it.follower == notice.id));
        notice.until = fleet::after(now, TERM);
        records.post_notice(&notice).await?;
        self.copier.allowed_until.set(Some(began + TERM));
        Ok(())
    }
}
