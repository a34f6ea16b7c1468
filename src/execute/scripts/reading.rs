//! Has code read within `clients.memory_limit`, and on another thread if it is long.

use std::sync::Arc;

use bytes::Bytes;

use super::analysis::Analysis;
use super::digest::digest;
use super::libraries::Function;
use super::prelude::Prelude;
use super::store::{LONG_SCRIPT, Script};
use crate::command::CommandTable;
use crate::execute::{Context, Services};
use crate::net::aside_if;

/// The most that parsing takes for one word or sign of the code.
const BYTES_PER_TOKEN: usize = 512;
/// Code with more tokens is only skimmed, as is code that would take over half of the memory limit.
const MOST_TOKENS: usize = 1 << 18;

/// What reading needs, on any thread.
struct Reader {
    services: Arc<Services>,
    commands: Arc<CommandTable>,
    prelude: Arc<Prelude>,
    most_tokens: usize,
}

impl Reader {
    fn new(context: &Context) -> Self {
        let (services, commands) = (context.executor.services.clone(), context.commands().clone());
        let affordable = context.settings().clients.memory_limit / 2 / BYTES_PER_TOKEN;
        let (prelude, most_tokens) =
            (services.scripts.prelude(&commands), affordable.clamp(LONG_SCRIPT, MOST_TOKENS));
        Self { services, commands, prelude, most_tokens }
    }

    fn analyse(&self, text: &[u8], function: Option<&[u8]>) -> Analysis {
        Analysis::new(text, function, &self.commands, &self.prelude, self.most_tokens)
    }

    fn script(&self, text: &[u8]) -> Arc<Script> {
        let store = &self.services.scripts;
        let script = store.get(digest(text)).or_else(|| store.find(text));
        let script = script.unwrap_or_else(|| Script::new(text, self.analyse(text, None)));
        if script.analysis.load().version < self.commands.version() {
            script.analysis.store(self.analyse(text, None).into());
        }
        if text.len() > LONG_SCRIPT {
            script.analysis.load().wrapped_digest(text);
            store.index(&script);
        }
        script
    }

    async fn run<T: Send + 'static>(
        self,
        length: usize,
        read: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        if length <= LONG_SCRIPT {
            return read(&self);
        }
        let bytes = 2 * length + length.min(self.most_tokens) * BYTES_PER_TOKEN;
        let _reservation = self.services.budget.reserve(bytes).await;
        aside_if(true, move || read(&self)).await
    }
}

/// Whether it was read before the cluster's commands last changed.
pub fn is_outdated(context: &Context, analysis: &Analysis) -> bool {
    analysis.version < context.commands().version()
}

/// The script of this text. It is not added to the store.
pub async fn read(context: &Context, text: Bytes) -> Arc<Script> {
    Reader::new(context).run(text.len(), move |reader| reader.script(&text)).await
}

/// Adds a script that no SCRIPT LOAD has promised to the store.
pub fn keep(context: &Context, script: &Arc<Script>) {
    context.services().scripts.add_evaluated(script, context.settings().clients.memory_limit);
}

/// The same for a text that is short, or has been read.
pub fn read_now(context: &Context, text: &[u8]) -> Arc<Script> {
    context.services().scripts.find(text).unwrap_or_else(|| Reader::new(context).script(text))
}

pub async fn read_function(context: &Context, function: Arc<Function>) {
    let length = function.library.len();
    let read = move |reader: &Reader| {
        let analysis = reader.analyse(&function.library, Some(&function.name));
        function.analysis.store(Some(analysis.into()));
    };
    Reader::new(context).run(length, read).await;
}
