//! The scripts that every move runs, which a node that has them is sent by their digests.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;

use sha1_smol::Sha1;

use crate::cluster::{Effect, Failure, Gateway, is_denial};
use crate::execute::across::large_query::LargeQuery;
use crate::keyspace::Slot;
use crate::resp::Reply;

pub static OPEN_TICKET: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("claim.lua")));
pub static CLAIM: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!("#!lua flags=allow-oom\n", include_str!("claim.lua"))));
pub static TAKE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("take.lua")));
pub static DELIVER: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("deliver.lua")));

thread_local! {
    /// The documented rights for a move include only EVAL.
    static IS_EVALSHA_DENIED: Cell<bool> = const { Cell::new(false) };
}

pub struct Script {
    body: &'static str,
    digest: [u8; 20],
    hex: String,
}

/// One call of a script, in both of its forms.
pub struct ScriptCall {
    digest: [u8; 20],
    pub by_body: LargeQuery,
    by_digest: LargeQuery,
}

impl Script {
    fn new(body: &'static str) -> Self {
        let digest = Sha1::from(body).digest();
        Self { body, digest: digest.bytes(), hex: digest.to_string() }
    }

    /// `build` is given the command's name and its first argument.
    pub fn call(&self, build: impl Fn(&[&[u8]]) -> LargeQuery) -> ScriptCall {
        ScriptCall {
            digest: self.digest,
            by_body: build(&[b"EVAL", self.body.as_bytes()]),
            by_digest: build(&[b"EVALSHA", self.hex.as_bytes()]),
        }
    }

    pub fn call_with(&self, effect: Effect, args: &[&[u8]]) -> ScriptCall {
        self.call(|start| LargeQuery::of(effect, &[start, args].concat()))
    }
}

impl ScriptCall {
    pub fn with_effect(&self, effect: Effect) -> Self {
        let [mut by_body, mut by_digest] = [&self.by_body, &self.by_digest].map(Clone::clone);
        (by_body.effect, by_digest.effect) = (effect, effect);
        Self { digest: self.digest, by_body, by_digest }
    }

    /// Like [`LargeQuery::run`]. A large value is not risked on a NOSCRIPT.
    pub async fn run(
        &self,
        gateway: &Rc<Gateway>,
        slot: Slot,
        size: Option<usize>,
    ) -> Result<Reply, Failure> {
        let was_carried = || {
            let link = gateway.cluster.owner(slot).and_then(|node| gateway.link(&node));
            link.is_some_and(|link| !link.meets_script(self.digest))
        };
        if size.is_none() && !IS_EVALSHA_DENIED.get() && was_carried() {
            let reply = self.by_digest.run(gateway, slot, size).await?;
            if is_denial(&reply) && reply.text().to_ascii_lowercase().contains("'evalsha'") {
                IS_EVALSHA_DENIED.set(true);
            } else if !reply.is_error_of("NOSCRIPT") {
                return Ok(reply);
            }
        }
        self.by_body.run(gateway, slot, size).await
    }
}
