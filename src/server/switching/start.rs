//! The first reading of the record of switches. A proxy serves nothing before it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::super::sides::Sides;
use super::known::{Known, QUICK, WATCHFUL};
use crate::fleet::{Home, Ledger, Problem, Record};

/// How long a proxy with a source waits for the cluster at its start.
const START_PATIENCE: Duration = Duration::from_secs(3);

pub async fn insist_on_record(sides: &mut Sides, known: &mut Known) {
    let (began, mut has_complained) = (Instant::now(), false);
    loop {
        match read(sides, known, began).await {
            Err(Problem::Unavailable(_)) => sleep(QUICK * 4).await,
            Err(unreadable @ Problem::Unreadable) => {
                if !std::mem::replace(&mut has_complained, true) {
                    tracing::warn!("this proxy cannot serve: {unreadable}");
                }
                sleep(WATCHFUL).await;
            }
            Ok(()) | Err(Problem::Denied(_)) => return,
        }
    }
}

async fn read(sides: &mut Sides, known: &mut Known, began: Instant) -> Result<(), Problem> {
    let (view, settings) = (sides.cluster().view(), sides.settings());
    let was_asked = sides.cluster().has_refreshed() && view.problem.is_some();
    let of_cluster = async {
        if view.topology.ranges.is_empty() {
            return Err(Problem::Unavailable(String::new()));
        }
        // A follower writes and then lists the members, so one of the two sees the other.
        sides.services.fleet.announce(&settings).await;
        known.ledger.read_cluster().await
    };
    let Some(server) = &known.ledger.server else {
        return of_cluster.await.map(|record| _ = known.learn(record));
    };
    let of_server =
        async { Ok::<_, Problem>((Ledger::read_at(server).await?, server.run_id().await?)) };
    let (of_cluster, of_server) =
        tokio::join!(timeout(START_PATIENCE, of_cluster), timeout(START_PATIENCE, of_server));
    let is_patient = began.elapsed() < START_PATIENCE && !was_asked;
    let has_cluster = match of_cluster {
        Ok(Ok(record)) => Some(known.learn(record)).is_some(),
        Ok(Err(Problem::Unreadable)) => return Err(Problem::Unreadable),
        Ok(Err(Problem::Denied(_))) => true,
        _ => false,
    };
    match of_server {
        Ok(Ok((record, run_id))) if has_cluster || !is_patient => {
            learn_of_server(sides, known, record, run_id);
            Ok(())
        }
        Ok(Err(Problem::Denied(_))) if has_cluster => Ok(()),
        _ if has_cluster && known.record.decisions.former.contains(&sides.home) => Ok(()),
        Ok(Err(problem)) => Err(problem),
        _ => Err(Problem::Unavailable(String::new())),
    }
}

/// A server that has the record of a switch to the cluster is the one that was left, under
/// whichever address and since whichever restart.
fn learn_of_server(sides: &mut Sides, known: &mut Known, record: Record, run_id: String) {
    let decisions = &record.decisions;
    let is_left = decisions.home.as_ref().is_some_and(|home| home.layout().is_some())
        && decisions.following.as_ref().is_none_or(|it| it.from.server().is_none());
    let left = decisions.former.iter().rfind(|it| is_left && it.server().is_some());
    match (left, &mut sides.home) {
        (Some(left), home) => *home = left.clone(),
        (None, Home::Server(server)) => server.run_id = run_id,
        _ => {}
    }
    known.learn(record);
}
