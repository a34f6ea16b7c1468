//! A thread's background work: following the view, and closing what is dead or out of use.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::routes::Routes;
use super::{Cluster, Discovery, Gateway, LinkSet, Sending};
use crate::net::Reactor;

const INSPECTION_PERIOD: Duration = Duration::from_millis(100);
/// How long a user's gateway, or a link other than the main one, is kept without use.
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

impl Cluster {
    /// Follows `discovery` on the current thread for as long as its runtime lives.
    pub fn start(discovery: Arc<Discovery>, reactor: Rc<Reactor>) -> Rc<Self> {
        let (mut views, (sender, mut gone_down)) =
            (discovery.view.subscribe(), mpsc::unbounded_channel());
        let routes = Routes::new(discovery, reactor, sender);
        let cluster =
            Rc::new(Self { routes, gateways: RefCell::default(), revoked: RefCell::default() });
        cluster.adopt(cluster.view());
        let (follower, attendant) = (cluster.clone(), cluster.clone());
        spawn_local(async move {
            loop {
                if let Ok(Ok(())) = timeout(INSPECTION_PERIOD, views.changed()).await {
                    let view = views.borrow_and_update().clone();
                    follower.adopt(view);
                }
                follower.inspect();
            }
        });
        spawn_local(async move {
            loop {
                tokio::select! {
                    () = attendant.throttle.changed.notified() => attendant.adjust_windows(),
                    Some(node) = gone_down.recv() => {
                        let cluster = attendant.clone();
                        spawn_local(async move { cluster.probe(node).await });
                    }
                }
            }
        });
        spawn_local(super::replicas::keep_choosing(cluster.clone()));
        cluster
    }

    /// Does not wait for the thread's own task to notice a new view.
    pub fn catch_up(&self) {
        self.adopt(self.discovery.view());
    }

    fn all_gateways(&self) -> Vec<Rc<Gateway>> {
        self.gateways.borrow().values().chain(&*self.revoked.borrow()).cloned().collect()
    }

    fn adjust_windows(&self) {
        let links: Vec<_> = self.all_gateways().iter().flat_map(|it| it.open_links()).collect();
        let budget = self.reply_budget();
        links.iter().for_each(|link| link.adjust_window(budget));
        let oldest = || {
            let waiting = links.iter().filter_map(|link| Some((link.oldest_held_back()?, link)));
            waiting.min_by_key(|(number, _)| *number).map(|(_, link)| link)
        };
        while self.sending() == Sending::InOrder && oldest().is_some_and(|it| it.release_next()) {}
    }

    fn inspect(&self) {
        self.expire_migrations();
        self.outages.expire();
        self.adjust_windows();
        for node in self.nodes.borrow().iter().flatten() {
            drop(node.suspects.try_lock().map(|mut kept| kept.take()));
        }
        for gateway in self.all_gateways() {
            gateway.idle_connections.close_stale();
            // The cluster and this loop each hold the gateway once.
            if self.inspect_links(&gateway) || Rc::strong_count(&gateway) > 2 {
                gateway.last_wanted.set(Instant::now());
            } else if gateway.is_revoked()
                || gateway.profile.user.is_some()
                    && gateway.last_wanted.get().elapsed() > IDLE_LIFETIME
            {
                self.gateways.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, &gateway));
                self.revoked.borrow_mut().retain(|other| !Rc::ptr_eq(other, &gateway));
            }
        }
    }

    /// Closes the links that are not worth waiting on. Returns whether any owes a reply.
    fn inspect_links(&self, gateway: &Gateway) -> bool {
        gateway.set_aside_departed();
        let links = gateway.open_links();
        for link in &links {
            if let Some(why) = self.case_against(link) {
                self.mark_down(&link.node, &why);
                gateway.successors(link).iter().chain([link]).for_each(|link| link.close(&why));
            } else if link.set != LinkSet::MAIN && link.idle_time() > IDLE_LIFETIME {
                link.close("it is not in use");
            } else if !link.is_idle() && self.view().facts.is_valkey() {
                link.prompt_if_silent();
            }
        }
        links.iter().any(|link| !link.is_idle())
    }
}
