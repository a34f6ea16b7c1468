//! The code of the loaded functions, by which an FCALL is checked before it is sent.
//!
//! A library is shared by all databases, and clients can read it back, so it gets no prelude.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::lua::{Code, split_shebang};
use super::profile::{Profile, ProfileCell};
use super::verdict::Run;
use super::{STRAGGLER_WAIT, functions};
use crate::cluster::{self, Query};
use crate::command::{Call, CommandTable};
use crate::execute::{Context, refusal};
use crate::resp::Reply;

/// How soon a library that is replaced through another proxy is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long FCALL goes unchecked after the nodes have denied FUNCTION LIST.
const DENIED_FOR: Duration = Duration::from_secs(60);

struct Function {
    library: Bytes,
    profile: ProfileCell,
}

struct Listing {
    /// By name, in lower case.
    functions: HashMap<Vec<u8>, Arc<Function>>,
    /// False if the nodes did not answer.
    is_complete: bool,
    asked_at: Instant,
    expires_at: Instant,
}

/// Shared by the workers.
#[derive(Default)]
pub struct Libraries {
    listing: ArcSwapOption<Listing>,
    /// Held while the nodes are asked, so that one answer serves all who wait.
    asking: Mutex<()>,
}

impl Libraries {
    pub fn is_up_to_date(&self, name: &[u8]) -> bool {
        self.listing.load().as_ref().is_some_and(|it| {
            Instant::now() < it.expires_at
                && (!it.is_complete || it.functions.contains_key(&name.to_ascii_lowercase()))
        })
    }

    pub async fn expire(&self) {
        let _asking = self.asking.lock().await;
        self.listing.store(None);
    }

    pub async fn refresh(&self, context: &Context, name: &[u8]) {
        let needed_at = Instant::now();
        let _asking = self.asking.lock().await;
        let old = self.listing.load_full();
        if self.is_up_to_date(name) || old.as_ref().is_some_and(|it| it.asked_at > needed_at) {
            return;
        }
        let (asked_at, old) = (Instant::now(), old.as_ref().map(|it| &it.functions));
        let (functions, is_complete, lifetime) = match timeout(STRAGGLER_WAIT, list(context)).await
        {
            Ok(Ok(libraries)) => (functions_of(&libraries, old), true, FRESH_FOR),
            Ok(Err(error)) if functions::is_denied(&error) => {
                tracing::warn!(
                    "functions run unchecked, as their code cannot be read: {}",
                    error.text()
                );
                (HashMap::new(), false, DENIED_FOR)
            }
            _ => (old.cloned().unwrap_or_default(), false, FRESH_FOR),
        };
        let expires_at = Instant::now() + lifetime;
        self.listing.store(Some(Arc::new(Listing {
            functions,
            is_complete,
            asked_at,
            expires_at,
        })));
    }

    pub fn profile(&self, name: &[u8], commands: &CommandTable) -> Option<Arc<Profile>> {
        let listing = self.listing.load();
        let function = listing.as_ref()?.functions.get(&name.to_ascii_lowercase())?;
        Some(function.profile.get(commands, || {
            let mut code = Code::read(split_shebang(&function.library).1)?;
            code.narrow_to(name);
            Some(code)
        }))
    }
}

async fn list(context: &Context) -> Result<Reply, Reply> {
    let (cluster, query) = (context.cluster(), Query::read(&["FUNCTION", "LIST", "WITHCODE"]));
    let (gateway, slot) = (cluster.gateway(&cluster::Profile::default()), cluster.any_slot());
    let libraries = gateway.try_run(slot, &query).await?;
    // The master may have just joined.
    if libraries.elements().next().is_none() && functions::supply_slot(context, slot).await {
        return gateway.try_run(slot, &query).await;
    }
    Ok(libraries)
}

/// Keeps the profiles of the functions whose library has not changed.
fn functions_of(
    libraries: &Reply,
    old: Option<&HashMap<Vec<u8>, Arc<Function>>>,
) -> HashMap<Vec<u8>, Arc<Function>> {
    let mut functions = HashMap::new();
    for library in libraries.elements() {
        let (Some(code), Some(members)) =
            (library.field("library_code"), library.field("functions"))
        else {
            continue;
        };
        let library = code.to_bytes().unwrap_or_default();
        let names = members.elements().filter_map(|it| it.field("name"));
        let names: Vec<_> =
            names.map(|name| name.text().to_ascii_lowercase().into_bytes()).collect();
        let old = old.filter(|old| {
            names.first().and_then(|name| old.get(name)).is_some_and(|it| it.library == library)
        });
        for name in names {
            let new =
                || Arc::new(Function { library: library.clone(), profile: ProfileCell::default() });
            let function = old.and_then(|old| old.get(&name).cloned()).unwrap_or_else(new);
            functions.insert(name, function);
        }
    }
    functions
}

/// Fails if a client's FCALL could get a wrong answer.
pub fn check(context: &Context, call: &Call) -> Result<(), Reply> {
    let (names, db) = (context.names(), context.db);
    let is_plain = |key| names.pin_of(db, key).is_none();
    let has_plain_keys = db == 0 && !call.key_positions.is_empty() && call.keys().all(is_plain);
    if !names.is_identity(db) && !has_plain_keys {
        return Err(refusal(
            call.command,
            "a function cannot be given the names that a numbered database or keyspace.pins \
             store keys under; use EVAL, or declare only unpinned keys of database 0",
        ));
    }
    let commands = context.commands();
    match context.services().scripts.libraries.profile(call.view().arg(1), commands) {
        Some(profile) if profile.has_undeclared_keys => Run::new(context, call, &profile)
            .check_function()
            .map_err(|objection| objection.refuse(context, call)),
        _ => Ok(()),
    }
}
