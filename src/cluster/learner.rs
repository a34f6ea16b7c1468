//! Follows the masters' versions, commands and limits, which change without the topology.
//!
//! Each master is asked in a task of its own, so that one that hangs delays no refresh.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::dialer::unless_denied;
use super::{
    Connection, DialError, Dialer, NodeInfo, ServerFacts, Topology, View, builtin_commands,
    is_denial,
};
use crate::resp::{Protocol, Reply};

const DEADLINE: Duration = Duration::from_secs(3);
/// The least time between two questions to one master.
const PAUSE: Duration = Duration::from_millis(250);
/// How long the start waits for the other masters once one has answered.
const STRAGGLER_WAIT: Duration = Duration::from_millis(250);

/// The commands that a master knows.
struct Catalog {
    /// Equal on two masters that know the same commands.
    build: [Option<Reply>; 4],
    /// `None` if it does not tell.
    commands: Option<Reply>,
}

struct Lesson {
    facts: ServerFacts,
    config: Reply,
    catalog: Arc<Catalog>,
}

struct Master {
    info: NodeInfo,
    owns_slots: bool,
    lesson: Option<Lesson>,
    /// Why the last question failed.
    error: Option<String>,
    last_asked: Option<Instant>,
    is_due: bool,
    /// More than routine has made it due.
    is_doubted: bool,
    is_being_asked: bool,
}

#[derive(Default)]
pub(super) struct Learner {
    masters: BTreeMap<String, Master>,
    questions: JoinSet<(String, Result<Lesson, DialError>)>,
    /// What the command table was last taught, in order.
    taught: Vec<Arc<Catalog>>,
}

impl Learner {
    /// Takes on new masters and drops the former ones.
    pub fn follow(&mut self, topology: &Topology) {
        let owners: HashSet<_> = topology.owners().map(|owner| &owner.id).collect();
        let mut before = std::mem::take(&mut self.masters);
        let masters = topology.nodes.iter().filter(|node| node.master_id.is_none());
        for info in masters.filter(|node| !node.failed || owners.contains(&node.id)) {
            let mut master = before.remove(&info.id).unwrap_or_else(|| Master {
                info: info.clone(),
                owns_slots: false,
                lesson: None,
                error: None,
                last_asked: None,
                is_due: true,
                is_doubted: true,
                is_being_asked: false,
            });
            (master.info, master.owns_slots) = (info.clone(), owners.contains(&info.id));
            self.masters.insert(info.id.clone(), master);
        }
    }

    /// Has a master asked again, or all of them.
    pub fn doubt(&mut self, id: Option<&str>) {
        let masters = self.masters.values_mut();
        for master in masters.filter(|it| id.is_none_or(|id| id == it.info.id)) {
            (master.is_due, master.is_doubted) = (true, true);
        }
    }

    /// Has those of the `eligible` masters asked again that have been left alone for longest. If one
    /// has changed, all are asked.
    pub fn doubt_some(&mut self, count: usize, eligible: impl Fn(&NodeInfo) -> bool) {
        let mut masters: Vec<_> =
            self.masters.values_mut().filter(|it| eligible(&it.info)).collect();
        fastrand::shuffle(&mut masters);
        masters.sort_by_key(|master| master.last_asked);
        masters.into_iter().take(count).for_each(|master| master.is_due = true);
    }

    /// Waits for the first lessons.
    pub async fn start(&mut self, dialer: &Arc<Dialer>) {
        let is_awaited = |master: &Master| master.lesson.is_none() && master.error.is_none();
        while self.lessons().is_empty() && self.masters.values().any(is_awaited) {
            self.next_answer(dialer).await;
        }
        let stragglers = async {
            while self.masters.values().any(is_awaited) {
                self.next_answer(dialer).await;
            }
        };
        // Those that are late are heard between refreshes.
        let _ = timeout(STRAGGLER_WAIT, stragglers).await;
    }

    /// Asks the masters that are due, and waits until one has answered or failed. Returns whether
    /// that was news. Cancelling it loses nothing.
    pub async fn next_answer(&mut self, dialer: &Arc<Dialer>) -> bool {
        loop {
            let next = self.ask_those_due(dialer);
            tokio::select! {
                Some(Ok((id, answer))) = self.questions.join_next() => return self.note(&id, answer),
                () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
                else => std::future::pending().await,
            }
        }
    }

    /// Returns when the next master may be asked that has to wait for now.
    fn ask_those_due(&mut self, dialer: &Arc<Dialer>) -> Option<Instant> {
        let (now, catalogs) = (Instant::now(), Arc::new(self.catalogs()));
        let mut waiting = Vec::new();
        let mut due: Vec<_> = self.masters.values_mut().filter(|master| master.is_due).collect();
        fastrand::shuffle(&mut due);
        for master in due.into_iter().filter(|master| !master.is_being_asked) {
            let allowed = master.last_asked.map_or(now, |last| last + PAUSE);
            if allowed > now {
                waiting.push(allowed);
                continue;
            }
            (master.is_due, master.is_being_asked, master.last_asked) = (false, true, Some(now));
            let (dialer, info, catalogs) = (dialer.clone(), master.info.clone(), catalogs.clone());
            let has_transactions =
                master.lesson.as_ref().is_some_and(|it| it.facts.transaction_denial.is_none());
            let tries_transaction = std::mem::take(&mut master.is_doubted) || !has_transactions;
            self.questions.spawn(async move {
                let lesson = ask(&dialer, &info, &catalogs, tries_transaction).await;
                (info.id, lesson)
            });
        }
        waiting.into_iter().min()
    }

    fn note(&mut self, id: &str, answer: Result<Lesson, DialError>) -> bool {
        let was_blocked = self.obstacle().is_some();
        let Some(master) = self.masters.get_mut(id) else { return false };
        master.is_being_asked = false;
        master.error = answer.as_ref().err().map(DialError::to_string);
        let Ok(lesson) = answer else {
            (master.is_due, master.is_doubted) = (true, true);
            return was_blocked != self.obstacle().is_some();
        };
        let differs = |old: &Lesson| {
            old.config != lesson.config
                || old.catalog.build != lesson.catalog.build
                || old.facts.transaction_denial != lesson.facts.transaction_denial
        };
        let has_changed = master.lesson.as_ref().map(differs);
        master.lesson = Some(lesson);
        if has_changed == Some(true) {
            self.doubt(None);
        }
        has_changed != Some(false) || was_blocked
    }

    /// Why no master with slots can be used, if none can.
    pub fn obstacle(&self) -> Option<String> {
        let mut owners = self.masters.values().filter(|master| master.owns_slots);
        if owners.clone().any(|owner| owner.lesson.is_some() && owner.error.is_none()) {
            return None;
        }
        let (address, error) =
            owners.find_map(|it| Some((&it.info.address, it.error.as_ref()?)))?;
        Some(format!(
            "cannot reach the cluster: no master can be used, such as the one at {address}: {error}"
        ))
    }

    /// From the oldest version to the newest.
    fn lessons(&self) -> Vec<&Lesson> {
        let mut lessons: Vec<_> = self.masters.values().flat_map(|it| &it.lesson).collect();
        lessons.sort_by_cached_key(|lesson| lesson.facts.rank());
        lessons
    }

    /// One for each build, from the oldest version to the newest.
    fn catalogs(&self) -> Vec<Arc<Catalog>> {
        let mut catalogs = Vec::<Arc<Catalog>>::new();
        for Lesson { catalog, .. } in self.lessons() {
            if !catalogs.iter().any(|known| known.build == catalog.build) {
                catalogs.push(catalog.clone());
            }
        }
        catalogs
    }

    /// Where masters differ, the oldest version and the tightest limits hold, as clients choose
    /// their commands by them. The newest syntax is let through: an older master refuses it itself.
    pub fn teach(&mut self, view: &mut View) {
        let facts = self.lessons().into_iter().map(|lesson| lesson.facts.clone());
        let Some(facts) = facts.reduce(ServerFacts::tighten) else { return };
        view.facts = Arc::new(facts);
        let catalogs = self.catalogs();
        if catalogs.iter().map(|it| &it.build).eq(self.taught.iter().map(|it| &it.build)) {
            return;
        }
        let mut replies: Vec<_> = catalogs.iter().flat_map(|it| it.commands.clone()).collect();
        if replies.is_empty() {
            replies.push(builtin_commands::reply());
        }
        let table = Arc::make_mut(&mut view.commands);
        table.forget();
        replies.iter().for_each(|reply| table.learn(reply));
        self.taught = catalogs;
    }
}

async fn ask(
    dialer: &Dialer,
    master: &NodeInfo,
    catalogs: &[Arc<Catalog>],
    tries_transaction: bool,
) -> Result<Lesson, DialError> {
    let questions = async {
        let (mut connection, greeting) = match dialer.kept.take(&master.id, &master.address) {
            Some(mut connection) => {
                let greeting = DialError::check("HELLO", connection.call(&["HELLO", "2"]).await?)?;
                (connection, greeting)
            }
            None => dialer.dial_member(master, Protocol::Resp2).await?,
        };
        let answers = connection.call_all([ServerFacts::QUESTION, &["COMMAND", "COUNT"]]).await?;
        Ok::<_, DialError>((connection, greeting, answers))
    };
    let (mut connection, greeting, [config, count]) = timeout(DEADLINE, questions).await??;
    let config = match config.is_error() && dialer.settings.is_standalone {
        true => timeout(DEADLINE, settings_one_by_one(&mut connection)).await??,
        false => unless_denied("CONFIG GET", config)?.unwrap_or(Reply::array(&[])),
    };
    let [server, version, modules] = ["server", "version", "modules"].map(|it| greeting.field(it));
    let build = [server, version, modules, unless_denied("COMMAND COUNT", count)?];
    let catalog = match catalogs.iter().find(|catalog| catalog.build == build) {
        Some(catalog) => catalog.clone(),
        None => {
            // The reply is large, and on a slow way each new attempt would be cut off as well.
            let patience = dialer.settings.timeout.max(DEADLINE);
            let commands = timeout(patience, commands_of(&mut connection)).await??;
            Arc::new(Catalog { build, commands })
        }
    };
    let mut facts = ServerFacts::read(greeting, &config);
    if dialer.settings.is_standalone {
        facts.databases = Some(timeout(DEADLINE, connection.select_last_database()).await?? + 1);
    }
    if tries_transaction {
        let replies = timeout(DEADLINE, connection.call_all([&["MULTI"], &["EXEC"]])).await??;
        let is_refusal = |it: &Reply| is_denial(it) || it.text().contains("because of: NOPERM");
        facts.transaction_denial = replies.into_iter().find(is_refusal);
    }
    // It may have been left inside the transaction.
    if facts.transaction_denial.is_none() {
        dialer.kept.put(&master.id, &master.address, connection);
    }
    Ok(Lesson { facts, config, catalog })
}

/// As Redis 6 wants them asked for.
async fn settings_one_by_one(connection: &mut Connection) -> std::io::Result<Reply> {
    let mut pairs = Vec::new();
    for name in &ServerFacts::QUESTION[2..] {
        pairs.extend(connection.call(&["CONFIG", "GET", name]).await?.elements());
    }
    Ok(Reply::array(&pairs))
}

async fn commands_of(connection: &mut Connection) -> Result<Option<Reply>, DialError> {
    match unless_denied("COMMAND", connection.call(&["COMMAND"]).await?)? {
        None => unless_denied("COMMAND INFO", connection.call(&["COMMAND", "INFO"]).await?),
        Some(commands) => Ok(Some(builtin_commands::with_key_specifications(commands))),
    }
}
