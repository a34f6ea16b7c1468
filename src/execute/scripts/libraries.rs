//! The code of the loaded functions, by which an FCALL is checked before it is sent.
//!
//! A library is shared by all databases, and clients can read it back, so it gets no prelude.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use tokio::sync::Mutex;

use super::analysis::Analysis;
use crate::resp::Reply;

/// How soon a library that is replaced through another proxy is noticed.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long FCALL goes unchecked after the nodes have denied FUNCTION LIST.
const DENIED_FOR: Duration = Duration::from_secs(60);

pub struct Function {
    pub name: Vec<u8>,
    pub library: Bytes,
    pub flags: Vec<String>,
    /// Missing until it is first called.
    pub analysis: ArcSwapOption<Analysis>,
}

/// By name, in lower case.
type Functions = HashMap<Vec<u8>, Arc<Function>>;

struct Listing {
    functions: Functions,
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
    pub fn get(&self, name: &[u8]) -> Option<Arc<Function>> {
        self.listing.load().as_ref()?.functions.get(&name.to_ascii_lowercase()).cloned()
    }

    pub fn is_up_to_date(&self, name: &[u8]) -> bool {
        let is_fresh = |it: &Listing| {
            Instant::now() < it.expires_at && (!it.is_complete || self.get(name).is_some())
        };
        self.listing.load().as_deref().is_some_and(is_fresh)
    }

    pub async fn expire(&self) {
        let _asking = self.asking.lock().await;
        self.listing.store(None);
    }

    /// `list` gives the reply to FUNCTION LIST WITHCODE, if there is one in time.
    pub async fn refresh(
        &self,
        name: &[u8],
        list: impl Future<Output = Option<Result<Reply, Reply>>>,
    ) {
        let needed_at = Instant::now();
        let _asking = self.asking.lock().await;
        let old = self.listing.load_full();
        if self.is_up_to_date(name) || old.as_ref().is_some_and(|it| it.asked_at > needed_at) {
            return;
        }
        let (asked_at, old) =
            (Instant::now(), old.map(|it| it.functions.clone()).unwrap_or_default());
        let (functions, is_complete, lifetime) = match list.await {
            Some(Ok(libraries)) => (functions_of(&libraries, &old), true, FRESH_FOR),
            Some(Err(error)) if is_denied(&error) => {
                let error = error.text();
                tracing::warn!("functions run unchecked, as their code cannot be read: {error}");
                (HashMap::new(), false, DENIED_FOR)
            }
            _ => (old, false, FRESH_FOR),
        };
        let expires_at = Instant::now() + lifetime;
        let listing = Listing { functions, is_complete, asked_at, expires_at };
        self.listing.store(Some(Arc::new(listing)));
    }
}

/// Whether the nodes do not let the proxy run the command, or do not have it.
pub fn is_denied(error: &Reply) -> bool {
    error.is_error_of("NOPERM") || error.is_error_of("ERR unknown ")
}

/// Keeps the analyses of the functions whose library has not changed.
fn functions_of(libraries: &Reply, old: &Functions) -> Functions {
    let mut functions = HashMap::new();
    for library in libraries.elements() {
        let Some(code) = library.field("library_code").and_then(|code| code.to_bytes()) else {
            continue;
        };
        let members = library.field("functions").into_iter().flat_map(|it| it.elements());
        let mut is_same = None;
        for (name, member) in members.filter_map(|it| Some((it.field("name")?, it))) {
            let name = name.text().to_ascii_lowercase().into_bytes();
            let known =
                old.get(&name).filter(|it| *is_same.get_or_insert_with(|| it.library == code));
            let flags = member.field("flags").into_iter().flat_map(|it| it.elements());
            let new = || Function {
                name: name.clone(),
                library: code.clone(),
                flags: flags.map(|flag| flag.text()).collect(),
                analysis: None.into(),
            };
            functions.insert(name.clone(), known.cloned().unwrap_or_else(|| new().into()));
        }
    }
    functions
}
