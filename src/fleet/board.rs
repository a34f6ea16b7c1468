//! What a follower, `slotmux switch` and the proxies tell each other. Any of it may be lost.
//!
//! ```text
//! switch ── request ──► follower ── notice: a call, later the result ──► proxies, switch
//!                           ▲                                               │
//!                           └────────────────── answers ────────────────────┘
//! ```

use std::collections::HashMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ledger::{NAME, Record};
use super::records::{Moment, Problem, Records, after, command, key, unavailable};

/// How long a notice or a request holds if it is not renewed.
pub const TERM: Duration = Duration::from_secs(3);
const ANSWERS_LIFETIME: Duration = Duration::from_secs(3600);

/// Sets a field, also at `maxmemory`. A key that holds no record of a switch expires at ARGV[3].
const POST: &str = "redis.call('HDEL', KEYS[1], ARGV[1]) \
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) \
    if ARGV[3] ~= '' then redis.call('PEXPIREAT', KEYS[1], ARGV[3]) end";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// `import`, `export` or `remap`.
    pub kind: String,
    pub from: String,
    pub to: String,
    /// `copying`, `comparing` or `following`.
    pub stage: String,
    pub keys_done: u64,
    pub keys_total: u64,
    pub keys_per_second: u64,
    /// Changed keys that wait to be copied, and for how long the oldest has.
    pub keys_behind: u64,
    pub lag_ms: u64,
    pub seconds_left: Option<u64>,
    /// Keys that cannot be copied.
    pub keys_left_out: u64,
    pub problem: Option<String>,
}

/// The follower's word.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    pub id: String,
    pub until: Moment,
    pub progress: Progress,
    /// The serial of an attempt that the proxies should get ready for.
    pub call: Option<i64>,
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub request: String,
    pub is_switched: bool,
    pub text: String,
}

/// The word of `slotmux switch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    /// The id in the notice that it answers, so that a later follower does not obey it.
    pub follower: String,
    pub until: Moment,
    pub max_pause_ms: u64,
    pub force: bool,
}

/// A proxy's word on one attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// It serves other keys.
    Aside,
    Objects(String),
    /// It reaches the destination, which would refuse these commands with these errors.
    Armed(Vec<(String, String)>),
    /// Nothing of it is in flight.
    Paused,
    /// It has changed sides, and its subscribers hear the new one.
    Switched,
    /// It has resumed without waiting for all.
    Impatient,
}

#[derive(Default)]
pub struct Board {
    pub record: Record,
    /// It may have lapsed.
    pub notice: Option<Notice>,
    pub request: Option<Request>,
}

fn decode<T: DeserializeOwned>(field: Option<crate::resp::Reply>) -> Option<T> {
    serde_json::from_slice(field?.as_bytes()?).ok()
}

fn answers_key(serial: i64) -> Vec<u8> {
    key(&format!("answers:{serial}"))
}

impl Records {
    pub async fn board(&self) -> Result<Board, Problem> {
        let fields =
            self.call(&[command!["HMGET", key(NAME), "record", "notice", "request"]]).await?;
        let mut fields = fields.elements();
        let record = fields.next().map_or(Ok(Record::default()), |it| Record::decode(&it))?;
        Ok(Board { record, notice: decode(fields.next()), request: decode(fields.next()) })
    }

    pub async fn post_notice(&self, notice: &Notice) -> Result<(), Problem> {
        self.post(key(NAME), "notice", notice, String::new()).await
    }

    pub async fn post_request(&self, request: &Request) -> Result<(), Problem> {
        self.post(key(NAME), "request", request, String::new()).await
    }

    pub async fn answer(&self, serial: i64, proxy: &str, answer: &Answer) -> Result<(), Problem> {
        let expiry = after(self.now().await?, ANSWERS_LIFETIME).to_string();
        self.post(answers_key(serial), proxy, answer, expiry).await
    }

    /// By the proxy's id.
    pub async fn answers(&self, serial: i64) -> Result<HashMap<String, Answer>, Problem> {
        let key = answers_key(serial);
        let ids = Vec::from_iter(
            self.call(&[command!["HKEYS", key]]).await?.elements().map(|it| it.text()),
        );
        if ids.is_empty() {
            return Ok(HashMap::new());
        }
        let mut read = command!["HMGET", key];
        read.extend(ids.iter().map(|id| id.clone().into_bytes()));
        let answers = ids.into_iter().zip(self.call(&[read]).await?.elements());
        Ok(answers.filter_map(|(id, answer)| Some((id, decode(Some(answer))?))).collect())
    }

    async fn post(
        &self,
        key: Vec<u8>,
        field: &str,
        value: &impl Serialize,
        expiry: String,
    ) -> Result<(), Problem> {
        let value = serde_json::to_vec(value).map_err(unavailable)?;
        self.call(&[command!["EVAL", POST, 1, key, field, value, &*expiry]]).await.map(drop)
    }
}
