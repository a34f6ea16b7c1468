//! Hears which keys change at one end, from CLIENT TRACKING on each of its masters.
//!
//! A server keeps whatever such a connection has not read, and evicts keys to make room. So they are
//! read on a thread that does nothing else. Each also subscribes to a channel, which puts it under the
//! server's limit for subscribers.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::super::error::Error;
use super::end::End;
use crate::cluster::{Connection, Dialer, NodeInfo};
use crate::resp::Protocol;

const NOTHING: &str = "__slotmux:follower";
/// With more than this in changed names, reading all keys again is taken to be quicker.
const MOST_BYTES: usize = 64 << 20;
const ENTRY_BYTES: usize = 64;

#[derive(Default)]
struct Heard {
    keys: HashSet<Bytes, ahash::RandomState>,
    bytes: usize,
    since: Option<Instant>,
    /// Why any key may have changed.
    upset: Option<String>,
}

/// Which stored names are of interest.
pub type Interest = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;
type Drain = oneshot::Sender<()>;

/// Dropping it closes the connections.
pub struct Changes {
    heard: Arc<Mutex<Heard>>,
    masters: Vec<mpsc::UnboundedSender<Drain>>,
    /// That of the survey of the masters.
    layout: u64,
}

impl Changes {
    /// Every later change is heard. Without an `interest`, only flushes are.
    pub async fn start(end: &End, interest: Option<Interest>) -> Result<Self, Error> {
        let survey = end.gateway.cluster.survey().await?;
        let topology = end.gateway.cluster.view().topology.clone();
        let nodes = survey.masters.iter().map(|it| topology.node(&it.id).cloned());
        let nodes = nodes
            .collect::<Option<Vec<_>>>()
            .ok_or(Error::Unavailable("the topology is changing".into()))?;
        let (masters, drains): (Vec<_>, Vec<_>) =
            nodes.iter().map(|_| mpsc::unbounded_channel()).unzip();
        let (heard, dialer, (report, started)) =
            (Arc::<Mutex<Heard>>::default(), end.dialer(), oneshot::channel());
        let shared = heard.clone();
        let listen = async move {
            let opened = nodes.iter().map(|node| open(&dialer, node, interest.is_some()));
            let connections = match try_join_all(opened).await {
                Ok(connections) => connections,
                Err(error) => return drop(report.send(Err(error))),
            };
            drop(report.send(Ok(())));
            let readers = connections.into_iter().zip(drains);
            if let Err(error) =
                try_join_all(readers.map(|it| read(it, &shared, interest.as_ref()))).await
            {
                shared.lock().upset =
                    Some(format!("a connection that reports changes ended: {error}"));
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|it| Error::Refused(it.to_string()))?;
        std::thread::spawn(move || runtime.block_on(listen));
        started.await.map_err(|it| Error::Refused(it.to_string()))??;
        Ok(Self { heard, masters, layout: survey.layout })
    }

    /// The stored names, and since when the oldest has waited.
    pub fn take(&self) -> (Vec<Bytes>, Option<Instant>) {
        let mut heard = self.heard.lock();
        heard.bytes = 0;
        let (keys, since) = (std::mem::take(&mut heard.keys), heard.since.take());
        drop(heard);
        (keys.into_iter().collect(), since)
    }

    pub fn upset(&self) -> Option<String> {
        self.heard.lock().upset.clone()
    }

    /// Like [`Self::upset`], after a look at the masters.
    pub async fn check(&self, end: &End) -> Result<Option<String>, Error> {
        let has_moved = end.gateway.cluster.survey().await?.layout != self.layout;
        Ok(self.upset().or(has_moved.then(|| "slots moved or a master changed".into())))
    }

    /// Waits until every change that was made before the call has been heard. A reply can overtake the
    /// invalidations of the server's same turn, so it takes two.
    pub async fn drain(&self) -> Result<(), Error> {
        for _ in 0..2 {
            let answers = self.masters.iter().map(|master| {
                let (sender, answer) = oneshot::channel();
                drop(master.send(sender));
                answer
            });
            let lost = |_| Error::Unavailable("a connection that reports changes ended".into());
            try_join_all(answers).await.map_err(lost)?;
        }
        Ok(())
    }
}

async fn open(dialer: &Dialer, node: &NodeInfo, wants_keys: bool) -> Result<Connection, Error> {
    let failed =
        |why: &dyn std::fmt::Display| Error::Unavailable(format!("{}: {why}", node.address));
    let opening = async {
        let mut connection =
            dialer.dial_member(node, Protocol::Resp3).await.map_err(|it| failed(&it))?.0;
        let track = ["CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", NOTHING];
        let track = &track[..if wants_keys { 4 } else { 6 }];
        // A user who may not subscribe only lacks the server's limit.
        let [_, tracking] = connection
            .call_all([&["SUBSCRIBE", NOTHING], track])
            .await
            .map_err(|it| failed(&it))?;
        tracking.into_result()?;
        Ok(connection)
    };
    timeout(dialer.settings.timeout, opening).await.map_err(|it| failed(&it))?
}

async fn read(
    (mut connection, mut drains): (Connection, mpsc::UnboundedReceiver<Drain>),
    heard: &Mutex<Heard>,
    interest: Option<&Interest>,
) -> std::io::Result<()> {
    let mut waiting = std::collections::VecDeque::new();
    loop {
        let frame = tokio::select! {
            frame = connection.receive() => frame?,
            drain = drains.recv() => {
                let Some(drain) = drain else { return Ok(()) };
                waiting.push_back(drain);
                connection.send(b"*1\r\n$4\r\nPING\r\n").await?;
                continue;
            }
        };
        if !frame.is_push() {
            waiting.pop_front().map(|drain: Drain| drain.send(()));
            continue;
        }
        let mut parts = frame.elements();
        let is_invalidation =
            parts.next().is_some_and(|kind| kind.as_bytes() == Some(b"invalidate"));
        let (Some(keys), mut heard) = (parts.next().filter(|_| is_invalidation), heard.lock())
        else {
            continue;
        };
        if keys.is_null() {
            heard.upset = Some("a database was flushed".into());
        }
        for key in keys.elements() {
            let Some(key) = key.as_bytes().filter(|key| interest.is_some_and(|it| it(key))) else {
                continue;
            };
            if heard.upset.is_none() && !heard.keys.contains(key) {
                heard.keys.insert(Bytes::copy_from_slice(key));
                heard.bytes += key.len() + ENTRY_BYTES;
                heard.since.get_or_insert_with(Instant::now);
            }
        }
        if heard.bytes > MOST_BYTES {
            *heard = Heard {
                upset: Some("keys changed faster than they were copied".into()),
                ..Heard::default()
            };
        }
    }
}
