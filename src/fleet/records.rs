//! The connection to the master that holds the fleet's records, and that master's clock.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::cluster::Dialer;
use crate::cluster::{Connection, Discovery, is_denial};
use crate::keyspace::{Slot, own_key};
use crate::resp::{Protocol, Reply, RespWrite};

/// The first slot of whichever master owns it, where DBSIZE leaves out own keys exactly.
const SLOT: Slot = 0;
const DEADLINE: Duration = Duration::from_secs(5);
const CLOCK_LIFETIME: Duration = Duration::from_secs(120);
/// A later reply to TIME is not kept: every term would be misjudged by that much.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// Milliseconds since 1970, by the clock of the master that holds the records.
pub type Moment = i64;

pub fn key(name: &str) -> Vec<u8> {
    own_key(SLOT, "keyspace", name.as_bytes())
}

pub fn after(moment: Moment, span: Duration) -> Moment {
    moment.saturating_add(span.as_millis() as Moment)
}

/// A command from words, byte strings and numbers.
macro_rules! command {
    ($($word:expr),*) => { vec![$($crate::fleet::records::Word::bytes(&$word)),*] };
}
pub(super) use command;

pub trait Word {
    fn bytes(&self) -> Vec<u8>;
}

impl Word for &str {
    fn bytes(&self) -> Vec<u8> {
        self.as_bytes().into()
    }
}

impl Word for Vec<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.clone()
    }
}

impl Word for i64 {
    fn bytes(&self) -> Vec<u8> {
        self.to_string().into()
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Problem {
    #[error("the proxy's cluster user may not run {0} on the keys __slotmux:keyspace:*")]
    Denied(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("the record of switches was written by a later release; upgrade this one")]
    Unreadable,
}

pub(super) fn unavailable(why: impl ToString) -> Problem {
    Problem::Unavailable(why.to_string())
}

struct Session {
    node_id: String,
    connection: Connection,
    clock: Option<(Moment, Instant)>,
}

/// On a link, a write that the node pauses would hold up clients. So this has a connection of its own.
pub struct Records {
    place: Place,
    session: Mutex<Option<Session>>,
}

enum Place {
    /// While clients are served from a standalone server, another discovery follows the cluster.
    Slot(Arc<arc_swap::ArcSwap<Discovery>>, Slot),
    /// Its last database, where few applications look.
    Server(Arc<Dialer>),
}

impl Records {
    pub fn new(discovery: Arc<Discovery>) -> Self {
        Self::at(Place::Slot(Arc::new(discovery.into()), SLOT))
    }

    pub fn on_server(dialer: Arc<Dialer>) -> Self {
        Self::at(Place::Server(dialer))
    }

    fn at(place: Place) -> Self {
        Self { place, session: Mutex::default() }
    }

    /// Another slot of the same cluster.
    pub(super) fn in_slot(&self, slot: Slot) -> Self {
        Self::at(match &self.place {
            Place::Slot(discovery, _) => Place::Slot(discovery.clone(), slot),
            Place::Server(dialer) => Place::Server(dialer.clone()),
        })
    }

    pub fn find_cluster_by(&self, other: Arc<Discovery>) {
        if let Place::Slot(discovery, _) = &self.place {
            discovery.store(other);
        }
    }

    pub(super) fn key(&self, name: &str) -> Vec<u8> {
        let slot = if let Place::Slot(_, slot) = self.place { slot } else { SLOT };
        own_key(slot, "keyspace", name.as_bytes())
    }

    /// The number of working replicas of the master that has both places, if one does.
    pub(super) fn replicas_shared_with(&self, other: &Self) -> usize {
        let (Place::Slot(discovery, one), Place::Slot(_, other)) = (&self.place, &other.place)
        else {
            return 0;
        };
        let topology = discovery.load().view().topology.clone();
        let owner = |slot| Some(topology.ranges.iter().find(|it| it.slots.contains(slot))?.owner);
        let Some(master) = owner(one).filter(|it| Some(*it) == owner(other)) else { return 0 };
        let master = Some(&topology.nodes[master].id);
        topology.nodes.iter().filter(|it| !it.failed && it.master_id.as_ref() == master).count()
    }

    pub(super) fn hang_up(&self) {
        drop(self.session.try_lock().map(|mut kept| kept.take()));
    }

    /// Changes when the server restarts. Empty if it does not tell.
    pub async fn run_id(&self) -> Result<String, Problem> {
        match self.call(&[command!["INFO", "server"]]).await {
            Err(Problem::Denied(_)) => Ok(String::new()),
            info => {
                Ok(crate::cluster::info_field(&info?.text(), "run_id").unwrap_or_default().into())
            }
        }
    }

    pub async fn now(&self) -> Result<Moment, Problem> {
        self.with_session(async |session| {
            if let Some((then, at)) = session.clock.filter(|(_, at)| at.elapsed() < CLOCK_LIFETIME)
            {
                return Ok(Ok(after(then, at.elapsed())));
            }
            let asked = Instant::now();
            let reply = session.connection.call(&["TIME"]).await?;
            Ok(self.check(b"TIME", reply).map(|time| {
                let part = |index| time.elements().nth(index)?.as_integer();
                let now = part(0).unwrap_or(0).saturating_mul(1000);
                let now = now.saturating_add(part(1).unwrap_or(0) / 1000);
                session.clock = (asked.elapsed() < CLOCK_TOLERANCE).then(|| (now, Instant::now()));
                now
            }))
        })
        .await
    }

    /// Sends the commands together, and returns the reply to the first.
    pub async fn call(&self, commands: &[Vec<Vec<u8>>]) -> Result<Reply, Problem> {
        self.with_session(async |Session { connection, .. }| {
            let mut requests = Vec::new();
            commands.iter().for_each(|command| requests.put_strings(command));
            connection.send(&requests).await?;
            let mut result = None;
            for command in commands {
                let reply = self.check(&command[0], connection.receive().await?);
                result = Some(result.map_or(reply.clone(), |first: Result<_, _>| {
                    first.and_then(|it| reply.map(|_| it))
                }));
            }
            Ok(result.unwrap_or(Ok(Reply::OK)))
        })
        .await
    }

    /// The members of a sorted set with their scores. `range` has the arguments of ZRANGE.
    pub async fn scored(&self, name: &str, range: &str) -> Result<Vec<(Reply, f64)>, Problem> {
        let mut read = command!["ZRANGE", key(name)];
        read.extend(range.split(' ').chain(["WITHSCORES"]).map(Vec::from));
        let pairs = self.call(&[read]).await?.pairs();
        Ok(pairs.filter_map(|(member, score)| Some((member, score.text().parse().ok()?))).collect())
    }

    fn check(&self, command: &[u8], reply: Reply) -> Result<Reply, Problem> {
        if is_denial(&reply) {
            return Err(Problem::Denied(String::from_utf8_lossy(command).into()));
        }
        reply.into_result().map_err(|error| self.trouble(error.text()))
    }

    fn trouble(&self, why: impl std::fmt::Display) -> Problem {
        unavailable(match &self.place {
            Place::Slot(discovery, slot) => {
                discovery.load().refresh_soon();
                format!("the master of slot {slot} cannot be used: {why}")
            }
            Place::Server(dialer) => {
                format!("the standalone server {} cannot be used: {why}", dialer.settings.seeds[0])
            }
        })
    }

    /// The kept session if it leads to the right server, or else a new one.
    async fn open(&self, kept: Option<Session>) -> Result<Session, Box<dyn std::error::Error>> {
        let usable = |id: &str| {
            kept.and_then(|mut it| (it.node_id == id && it.connection.is_quiet()).then_some(it))
        };
        let (node_id, connection) = match &self.place {
            Place::Slot(discovery, slot) => {
                let (topology, dialer) =
                    (discovery.load().view().topology.clone(), discovery.load().dialer());
                let range = topology.ranges.iter().find(|range| range.slots.contains(slot));
                let owner = &topology.nodes[range.ok_or("it has none")?.owner];
                if let Some(session) = usable(&owner.id) {
                    return Ok(session);
                }
                (owner.id.clone(), dialer.dial_member(owner, Protocol::Resp2).await?.0)
            }
            Place::Server(dialer) => {
                if let Some(session) = usable("") {
                    return Ok(session);
                }
                let dialed = dialer.dial_node(&dialer.settings.seeds[0], Protocol::Resp2).await;
                let mut connection = dialed.map_err(|error| error.for_server())?.0;
                connection.select_last_database().await?;
                (String::new(), connection)
            }
        };
        Ok(Session { node_id, connection, clock: None })
    }

    /// The connection is kept only if `work` has read all of its replies.
    async fn with_session<T>(
        &self,
        work: impl AsyncFnOnce(&mut Session) -> std::io::Result<Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let attempt = async {
            let mut kept = self.session.lock().await;
            let mut session = self.open(kept.take()).await.map_err(|why| self.trouble(why))?;
            let result = work(&mut session).await.map_err(|why| self.trouble(why))?;
            *kept = Some(session);
            result
        };
        timeout(DEADLINE, attempt).await.map_err(|_| self.trouble("it did not answer in time"))?
    }
}
