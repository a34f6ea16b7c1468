//! The connection to the master that holds the fleet's records, and that master's clock.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::cluster::{Connection, Discovery, is_denial};
use crate::keyspace::{Slot, own_key};
use crate::resp::{Protocol, Reply, RespWrite};

/// The first slot of whichever master owns it, where DBSIZE leaves out own keys exactly.
const SLOT: Slot = 0;
const DEADLINE: Duration = Duration::from_secs(5);
const CLOCK_LIFETIME: Duration = Duration::from_secs(120);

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
    #[error("the master of slot {SLOT} cannot be used: {0}")]
    Unavailable(String),
}

fn unavailable(why: impl ToString) -> Problem {
    Problem::Unavailable(why.to_string())
}

struct Session {
    node_id: String,
    connection: Connection,
    clock: Option<(Moment, Instant)>,
}

/// On a link, a write that the node pauses would hold up clients. So this has a connection of its own.
pub struct Records {
    discovery: Arc<Discovery>,
    session: Mutex<Option<Session>>,
}

impl Records {
    pub fn new(discovery: Arc<Discovery>) -> Self {
        Self { discovery, session: Mutex::default() }
    }

    pub async fn now(&self) -> Result<Moment, Problem> {
        self.with_session(async |session| {
            if let Some((then, at)) = session.clock.filter(|(_, at)| at.elapsed() < CLOCK_LIFETIME)
            {
                return Ok(Ok(after(then, at.elapsed())));
            }
            let reply = session.connection.call(&["TIME"]).await?;
            Ok(self.check(b"TIME", reply).map(|time| {
                let part = |index| time.elements().nth(index)?.as_integer();
                let now = part(0).unwrap_or(0).saturating_mul(1000);
                let now = now.saturating_add(part(1).unwrap_or(0) / 1000);
                session.clock = Some((now, Instant::now()));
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
        if reply.is_error_of("MOVED") {
            self.discovery.refresh_soon();
        }
        reply.into_result().map_err(|error| unavailable(error.text()))
    }

    /// The connection is kept only if `work` has read all of its replies.
    async fn with_session<T>(
        &self,
        work: impl AsyncFnOnce(&mut Session) -> std::io::Result<Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let attempt = async {
            let mut kept = self.session.lock().await;
            let (topology, dialer) =
                (self.discovery.view().topology.clone(), self.discovery.dialer());
            let range = topology.ranges.iter().find(|range| range.slots.contains(&SLOT));
            let owner = &topology.nodes[range.ok_or_else(|| unavailable("it has none"))?.owner];
            let usable = kept.take_if(|it| it.node_id == owner.id && it.connection.is_quiet());
            *kept = None;
            let mut session = match usable {
                Some(session) => session,
                None => {
                    let dialled = dialer.dial_member(owner, Protocol::Resp2).await;
                    let connection = dialled.map_err(unavailable)?.0;
                    Session { node_id: owner.id.clone(), connection, clock: None }
                }
            };
            let result = work(&mut session).await.map_err(unavailable)?;
            *kept = Some(session);
            result
        };
        timeout(DEADLINE, attempt).await.map_err(|_| unavailable("it did not answer in time"))?
    }
}
