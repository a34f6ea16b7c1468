//! The scripts that work on a slot's record, and how a request reaches a slot that is whole.

use std::rc::Rc;
use std::sync::LazyLock;

use bytes::Bytes;

use super::protocol::together;
use super::record::{Op, absent_key, record_key};
use crate::cluster::{Effect, Failure, Gateway, Query, Retry};
use crate::keyspace::{Slot, slot_of};
use crate::resp::{Protocol, Reply, Request, RespWrite};

const REPLIES: &str = include_str!("replies.lua");
pub const CALL_ALL: &str = concat!(include_str!("replies.lua"), include_str!("commands.lua"));
const AGE: &str = include_str!("age.lua");

pub static GUARD: LazyLock<Lua> = LazyLock::new(|| Lua::own(&[REPLIES, include_str!("guard.lua")]));
pub static WRITE: LazyLock<Lua> =
    LazyLock::new(|| Lua::own(&[&include_str!("write.lua").replace("REPLIES", REPLIES)]));
/// What those two answer if the lock is not as expected. No command does.
pub const LOCKED: Reply = Reply::fixed(b"+slotmux: locked\r\n");
pub static READ: LazyLock<Lua> = LazyLock::new(|| Lua::own(&[CALL_ALL, include_str!("read.lua")]));
pub static LOCK: LazyLock<Lua> =
    LazyLock::new(|| Lua::own(&[CALL_ALL, AGE, include_str!("lock.lua")]));
pub static FINISH: LazyLock<Lua> =
    LazyLock::new(|| Lua::own(&[CALL_ALL, include_str!("finish.lua")]));
pub static KEEP: LazyLock<Lua> = LazyLock::new(|| Lua::own(&[AGE, include_str!("keep.lua")]));
pub static SETTLE: LazyLock<Lua> = LazyLock::new(|| Lua::own(&[AGE, include_str!("settle.lua")]));

pub struct Lua {
    text: Bytes,
    digest: Bytes,
    /// The commands that take its text and its digest.
    commands: [&'static str; 2],
}

impl Lua {
    pub fn new(text: Vec<u8>) -> Self {
        let digest = digest_of(&text).into();
        Self::with_digest(text.into(), digest, false)
    }

    pub fn with_digest(text: Bytes, digest: Bytes, is_read_only: bool) -> Self {
        let commands = if is_read_only { ["EVAL_RO", "EVALSHA_RO"] } else { ["EVAL", "EVALSHA"] };
        Self { text, digest, commands }
    }

    fn own(sources: &[&str]) -> Self {
        Self::new(compact(sources).into())
    }

    /// `with_text` is for inside MULTI, where a NOSCRIPT cannot be repaired.
    pub fn query(&self, args: &Arguments, effect: Effect, with_text: bool) -> Query {
        let script = if with_text { &self.text } else { &self.digest };
        let mut bytes = Vec::with_capacity(args.encoded.len() + script.len() + 48);
        bytes.put_array(2 + args.count);
        bytes.put_bulk(self.commands[usize::from(!with_text)]);
        bytes.put_bulk(script);
        bytes.put_raw(&args.encoded);
        Query { bytes: bytes.into(), commands: 1, effect }
    }

    /// The script must never answer with an error that reads like one of the node's refusals.
    pub async fn run(
        &self,
        gateway: &Rc<Gateway>,
        slot: Slot,
        args: &Arguments,
        effect: Effect,
    ) -> Result<Reply, Failure> {
        let reply = run_whole(gateway, slot, &self.query(args, effect, false)).await?;
        if !reply.is_error_of("NOSCRIPT No matching") || reply.text().contains(" script: ") {
            return Ok(reply);
        }
        run_whole(gateway, slot, &self.query(args, effect, true)).await
    }
}

pub fn digest_of(text: &[u8]) -> String {
    sha1_smol::Sha1::from(text).digest().to_string()
}

/// Without comments and indentation, as a node hashes every byte of an EVAL.
pub fn compact(sources: &[&str]) -> String {
    let lines = sources.iter().flat_map(|source| source.lines()).map(str::trim);
    Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with("--"))).join("\n")
}

/// What follows the script in an EVAL.
#[derive(Default)]
pub struct Arguments {
    count: usize,
    encoded: Vec<u8>,
}

impl Arguments {
    /// Declares the slot's record and an absent key. No other key need be declared then: the node
    /// runs the script only while it has the whole slot.
    pub fn on_record(slot: Slot) -> Self {
        Self::default().with("2").with(record_key(slot)).with(absent_key(slot))
    }

    pub fn push(&mut self, arg: impl AsRef<[u8]>) {
        self.encoded.put_bulk(arg);
        self.count += 1;
    }

    pub fn push_number(&mut self, number: impl itoa::Integer) {
        self.push(itoa::Buffer::new().format(number));
    }

    pub fn with(mut self, arg: impl AsRef<[u8]>) -> Self {
        self.push(arg);
        self
    }

    pub fn with_all<'a>(self, args: impl IntoIterator<Item = &'a [u8]>) -> Self {
        args.into_iter().fold(self, Self::with)
    }

    /// As `commands.lua` takes them.
    pub fn with_commands<'a>(self, ops: impl IntoIterator<Item = &'a Op>) -> Self {
        ops.into_iter().fold(self, |mut args, op| {
            args.push_command(op.request.view(), op.writes());
            args
        })
    }

    pub fn push_command(&mut self, request: Request<'_>, writes: bool) {
        self.push_number(request.arg_count() as i64 * if writes { 1 } else { -1 });
        request.args().for_each(|arg| self.push(arg));
    }

    pub fn bytes(&self) -> usize {
        self.encoded.len()
    }
}

/// The reply that Lua has put in a table of its own, and perhaps its type behind it.
pub fn unwrapped(table: &Reply, protocol: Protocol) -> Reply {
    let mut parts = table.elements();
    let reply = parts.next().unwrap_or_else(|| Reply::null(protocol));
    let kind = parts.next().and_then(|kind| kind.as_bytes()?.first().copied());
    let Some(kind @ (b'%' | b'~')) = kind else { return reply };
    Reply::build(|out| {
        out.put_header(kind, reply.elements().count() / if kind == b'%' { 2 } else { 1 });
        reply.elements().for_each(|element| out.put_raw(element.raw()));
    })
}

/// Redis 7.0 tracks only the keys that a script declares. So before a script reads others for a
/// tracking client, they are read by a command too.
pub async fn track<'a>(gateway: &Rc<Gateway>, keys: impl Iterator<Item = &'a [u8]>) {
    if gateway.profile.tracking {
        // What makes one of these fail also invalidates the key.
        together(keys.map(async |key| gateway.run(slot_of(key), &Query::exists([key])).await))
            .await;
    }
}

/// The way to a slot that waits for the end of its migration.
pub fn whole(gateway: &Rc<Gateway>, slot: Slot) -> Retry {
    let mut retry = Retry::new(gateway, slot);
    retry.needs_whole_slot = true;
    retry
}

pub async fn run_whole(gateway: &Rc<Gateway>, slot: Slot, query: &Query) -> Result<Reply, Failure> {
    gateway.run_with(whole(gateway, slot), query).await
}
