//! Disconnects the clients of cluster users that have lost their rights.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use crate::client::commands::verify;
use crate::client::registry::Registry;
use crate::client::state::Client;
use crate::client::worker::DropReason;
use crate::config::AuthMode;
use crate::execute::pubsub::Family;
use crate::execute::{Caller, rights};
use crate::resp::Reply;

/// How often the cluster is asked whether it still accepts the users that are connected.
const VERIFICATION_PERIOD: Duration = Duration::from_secs(2);
/// How often the cluster is asked whether its users may still hear what they subscribe to.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
const NAMES_PER_CHECK: usize = 1000;

fn has_users(registry: &Registry) -> bool {
    registry.worker.executor.snapshot().settings.clients.auth == AuthMode::Cluster
}

fn revoke(registry: &Registry, has_lost: impl Fn(&Client) -> bool) {
    registry
        .connected()
        .filter(|it| has_lost(it))
        .for_each(|it| it.socket.drop_for(DropReason::Revoked));
}

/// A shared link stays open when its user is disabled, and a subscriber sends nothing that
/// could fail, so the question has to be asked.
pub async fn keep_verifying_users(registry: Rc<Registry>) {
    let proxy = &registry.worker.anonymous;
    while has_users(&registry) {
        tokio::time::sleep(VERIFICATION_PERIOD).await;
        let login =
            |client: Rc<Client>| Some((client.session.user()?, client.session.protocol.get()));
        let users: HashSet<_> = registry.connected().filter_map(login).collect();
        let verdicts =
            join_all(users.iter().map(|(user, protocol)| verify(proxy, user, *protocol))).await;
        let refused = users.iter().zip(verdicts).filter(|(_, verdict)| *verdict == Ok(false));
        let revoked: HashSet<_> = refused.map(|((user, _), _)| user).collect();
        revoke(&registry, |Client { session, .. }| {
            session.gateway().is_revoked() || session.user().is_some_and(|it| revoked.contains(&it))
        });
        check_selected_databases(&registry).await;
    }
}

/// The nodes see every request in their database 0, so they cannot refuse those of another.
async fn check_selected_databases(registry: &Registry) {
    let selection = |Client { session, .. }: &Client| {
        Some((session.user()?.username, session.db())).filter(|(_, db)| *db != 0)
    };
    let selections: HashSet<_> = registry.connected().filter_map(|it| selection(&it)).collect();
    for (username, db) in selections {
        let verdict =
            rights::check_databases(&registry.worker.anonymous, &username, db..db + 1).await;
        if verdict.is_err_and(|error| error.is_error_of("NOPERM")) {
            let lost = Some((username, db));
            revoke(registry, |client| selection(client) == lost);
        }
    }
}

/// A server drops a subscriber whose user loses the channel. The nodes know only the proxy's
/// own user as a subscriber, so the question has to be asked.
pub async fn keep_checking_subscribers(registry: Rc<Registry>) {
    while has_users(&registry) {
        tokio::time::sleep(CHECK_PERIOD).await;
        for family in Family::ALL {
            check_subscribers(&registry, family).await;
        }
    }
}

async fn check_subscribers(registry: &Registry, family: Family) {
    let held_by = |client: &Client| {
        Some((client.subscriber.confirmed_names(family)?, client.session.user()?.username))
    };
    let mut names_by_user = HashMap::<_, BTreeSet<_>>::new();
    for (names, username) in registry.connected().filter_map(|it| held_by(&it)) {
        names_by_user.entry(username).or_default().extend(names);
    }
    for (username, names) in names_by_user {
        let denied =
            denied_among(&registry.worker.anonymous, &username, family, &Vec::from_iter(names))
                .await;
        let is_denied = |(names, user): (Vec<_>, _)| {
            user == username && names.iter().any(|it| denied.contains(it))
        };
        if !denied.is_empty() {
            revoke(registry, |client| held_by(client).is_some_and(is_denied));
        }
    }
}

/// A verdict is on a whole command, so a batch that is denied is asked about in halves.
async fn denied_among(
    proxy: &Caller,
    user: &[u8],
    family: Family,
    names: &[Bytes],
) -> BTreeSet<Bytes> {
    let (mut batches, mut denied) =
        (Vec::from_iter(names.chunks(NAMES_PER_CHECK)), BTreeSet::new());
    while let Some(batch) = batches.pop() {
        let mut args = vec![family.subscribe().as_bytes()];
        args.extend(batch.iter().map(|name| &name[..]));
        let slot = proxy.cluster().any_slot();
        match (proxy.gateway.try_run(slot, &rights::dry_run(user, &args)).await, batch) {
            // An outage takes nobody's rights away, and a deleted user fails to verify.
            (Err(_), _) => break,
            (Ok(verdict), _) if verdict == Reply::OK => {}
            (Ok(_), [name]) => denied.extend([name.clone()]),
            (Ok(_), _) => batches.extend(batch.chunks(batch.len().div_ceil(2))),
        }
    }
    denied
}
