//! Holds the clients of cluster users to those users' rights, also when the rights change.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use super::sweep::Reason;
use super::{Client, Worker};
use crate::command::{Call, Command, DenyList};
use crate::config::AuthMode;
use crate::execute::pubsub::Family;
use crate::execute::rights;
use crate::resp::{Reply, Request};

/// How often the cluster is asked whether it still accepts the users that are connected.
const VERIFICATION_PERIOD: Duration = Duration::from_secs(2);
/// How often the cluster is asked whether its users may still hear what they subscribe to.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
const NAMES_PER_CHECK: usize = 1000;

impl Client {
    /// Fails if the client's user may not run a command that no node will see as it is.
    pub(super) async fn approve(&self, call: &Call) -> Result<(), Reply> {
        let has_user = self.session.borrow().user.is_some();
        if call.command.flags.no_auth || !has_user && !rights::runs_as_another(call.command) {
            return Ok(());
        }
        let mut context = self.context();
        context.caller.db = self.transaction.borrow().selected().unwrap_or(context.db);
        Box::pin(rights::approve(&context, call)).await
    }
}

impl Worker {
    /// The command that a request names, if `clients.deny` covers it.
    pub(super) fn denied_command(&self, request: Request<'_>) -> Option<&'static Command> {
        let snapshot = self.snapshot();
        let denied = DenyList(&snapshot.settings.clients.deny);
        snapshot.view.commands.find(request).filter(|command| denied.covers(command))
    }

    /// A shared link stays open when its user is disabled, and a subscriber sends nothing that
    /// could fail, so the question has to be asked.
    pub(super) async fn keep_verifying_users(self: Rc<Self>) {
        while self.snapshot().settings.clients.auth == AuthMode::Cluster {
            tokio::time::sleep(VERIFICATION_PERIOD).await;
            let mut users = HashSet::new();
            self.each_client(|client| {
                let session = client.session.borrow();
                users.extend(session.user.clone().map(|user| (user, session.protocol)));
            });
            let verdicts =
                join_all(users.iter().map(|(user, protocol)| self.verify(user, *protocol))).await;
            let refused = users.iter().zip(verdicts).filter(|(_, verdict)| *verdict == Ok(false));
            let revoked: HashSet<_> = refused.map(|((user, _), _)| user).collect();
            self.each_client(|client| {
                let is_revoked =
                    client.session.borrow().user.as_ref().is_some_and(|it| revoked.contains(it));
                if is_revoked || client.context.borrow().gateway.is_revoked() {
                    client.drop_for(Reason::Revoked);
                }
            });
            self.check_selected_databases().await;
        }
    }

    /// The nodes see every request in their database 0, so they cannot refuse those of another.
    async fn check_selected_databases(&self) {
        let selection = |client: &Client| {
            let session = client.session.borrow();
            Some((session.user.as_ref()?.username.clone(), session.db)).filter(|_| session.db != 0)
        };
        let mut selections = HashSet::new();
        self.each_client(|client| selections.extend(selection(client)));
        for (username, db) in selections {
            let verdict = rights::check_databases(&self.anonymous, &username, db..db + 1).await;
            if verdict.is_err_and(|error| error.is_error_of("NOPERM")) {
                let lost = Some((username, db));
                self.each_client(|client| {
                    if selection(client) == lost {
                        client.drop_for(Reason::Revoked)
                    }
                });
            }
        }
    }

    /// A server drops a subscriber whose user loses the channel. The nodes know only the proxy's
    /// own user as a subscriber, so the question has to be asked.
    pub(super) async fn keep_checking_subscribers(self: Rc<Self>) {
        while self.snapshot().settings.clients.auth == AuthMode::Cluster {
            tokio::time::sleep(CHECK_PERIOD).await;
            for family in Family::ALL {
                self.check_subscribers(family).await;
            }
        }
    }

    async fn check_subscribers(&self, family: Family) {
        let mut names_by_user = HashMap::<_, BTreeSet<_>>::new();
        self.each_client(|client| {
            if let Some((username, names)) = client.subscribed_as(family) {
                names_by_user.entry(username).or_default().extend(names);
            }
        });
        for (username, names) in names_by_user {
            let denied = self.denied_among(&username, family, &Vec::from_iter(names)).await;
            if denied.is_empty() {
                continue;
            }
            self.each_client(|client| {
                if let Some((user, names)) = client.subscribed_as(family)
                    && user == username
                    && names.iter().any(|name| denied.contains(name))
                {
                    client.drop_for(Reason::Revoked);
                }
            });
        }
    }

    /// A verdict is on a whole command, so a batch that is denied is asked about in halves.
    async fn denied_among(&self, user: &[u8], family: Family, names: &[Bytes]) -> BTreeSet<Bytes> {
        let (mut batches, mut denied) =
            (Vec::from_iter(names.chunks(NAMES_PER_CHECK)), BTreeSet::new());
        while let Some(batch) = batches.pop() {
            let mut args = vec![family.subscribe().as_bytes()];
            args.extend(batch.iter().map(|name| &name[..]));
            let slot = self.executor.cluster.any_slot();
            match (self.anonymous.gateway.try_run(slot, &rights::dry_run(user, &args)).await, batch)
            {
                // An outage takes nobody's rights away, and a deleted user fails to verify.
                (Err(_), _) => break,
                (Ok(verdict), _) if verdict == Reply::OK => {}
                (Ok(_), [name]) => denied.extend([name.clone()]),
                (Ok(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2))),
            }
        }
        denied
    }
}
