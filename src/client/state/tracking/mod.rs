//! CLIENT TRACKING, for clients that keep a cache of their own.

mod options;
mod redirect;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use self::options::{Mode, Options};
use self::redirect::Redirect;
use super::session::Session;
use crate::client::socket::Socket;
use crate::cluster::{Profile, Query};
use crate::command::{Call, Kind};
use crate::execute::Context;
use crate::execute::pubsub::{Address, Cache, Invalidation, Tracker};
use crate::net::Piece;
use crate::resp::{Protocol, Reply, Request, RespWrite};

#[derive(Default)]
pub struct Tracking(RefCell<Option<Rc<Enabled>>>);

struct Enabled {
    socket: Rc<Socket>,
    session: Rc<Session>,
    tracker: Rc<Tracker>,
    mode: Cell<Mode>,
    redirect: RefCell<Option<Rc<Redirect>>>,
    /// Only reported: a node cannot tell the proxy's clients apart.
    no_loop: Cell<bool>,
    /// CLIENT CACHING has reversed the mode for the next command or transaction.
    is_reversed: Cell<bool>,
    /// Stored keys to invalidate right after the reply, as a change to them could go unreported.
    unwatchable: RefCell<Vec<Vec<u8>>>,
}

impl Tracking {
    fn enabled(&self) -> Option<Rc<Enabled>> {
        self.0.borrow().clone()
    }

    /// While this is so, the client's requests travel on links that have tracking on.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn is_by_prefix(&self) -> bool {
        self.enabled().is_some_and(|it| it.mode.get() == Mode::Broadcast)
    }

    pub fn has_broken_redirect(&self) -> bool {
        self.enabled().and_then(|it| it.redirect()).is_some_and(|it| it.is_broken.get())
    }

    /// What CLIENT GETREDIR answers.
    pub fn redirection(&self) -> i64 {
        self.enabled().map_or(-1, |it| it.redirect().map_or(0, |redirect| redirect.to))
    }

    /// Given each prepared call, other than `Local` ones, before it is written.
    pub fn track(&self, context: &Context, call: &Call) {
        let Some(tracking) = self.enabled() else { return };
        let is_wanted = match tracking.mode.get() {
            Mode::AllRead => true,
            Mode::OptIn => tracking.is_reversed.get(),
            Mode::OptOut => !tracking.is_reversed.get(),
            Mode::Broadcast => false,
        };
        let may_read = call.command.flags.read_only || matches!(call.command.kind, Kind::Script(_));
        let gateway = &context.gateway;
        if !is_wanted || !may_read || !gateway.profile.tracking {
            return;
        }
        // The change that ends a blocked read is reported before its reply, and no later one is.
        if tracking.socket.is_blocked() || gateway.tracking_refused() {
            tracking.unwatchable.borrow_mut().extend(call.keys().map(Vec::from));
        } else {
            call.keys().for_each(|key| tracking.tracker.remember(key));
            if matches!(call.command.kind, Kind::Script(_)) {
                tracking.tracker.remember_any();
            }
        }
    }

    /// Call it after each command, once the reply has its place.
    pub fn conclude(&self, ends_caching: bool) {
        let Some(tracking) = self.enabled() else { return };
        tracking.is_reversed.update(|is_reversed| is_reversed && !ends_caching);
        tracking.tracker.invalidate(tracking.unwatchable.take().iter().map(Vec::as_slice));
    }

    /// On RESET and disconnecting.
    pub fn end(&self) {
        self.0.take();
    }

    /// CLIENT TRACKING. `find` gives the address of the client with an id.
    pub async fn switch(
        &self,
        socket: &Rc<Socket>,
        session: &Rc<Session>,
        request: Request<'_>,
        find: impl AsyncFnOnce(i64) -> Option<Address>,
    ) -> Result<(), Reply> {
        let (options, mut redirect) = (Options::parse(request)?, None);
        if let Some(id) = options.redirect {
            let address = find(id).await.ok_or_else(|| {
                Reply::error("ERR The client ID you want redirect to does not exist")
            })?;
            redirect = Some(Redirect::new(socket.clone(), session.clone(), id, address));
        }
        if request.is(2, "off") {
            self.end();
            return Ok(());
        } else if !request.is(2, "on") {
            return Err(Reply::syntax_error());
        }
        let mode = options.mode_after(self.enabled().map(|former| former.mode.get()))?;
        let tracking = self.enabled().unwrap_or_else(|| Enabled::new(socket, session, mode));
        if mode == Mode::Broadcast {
            options.check_overlaps(&tracking.tracker.prefixes())?;
            let every_key = [&b""[..]];
            let is_narrow = !options.prefixes.is_empty();
            tracking
                .tracker
                .add_prefixes(if is_narrow { &options.prefixes } else { &every_key })
                .await?;
        } else {
            check_that_nodes_track(socket, session).await?;
        }
        tracking.mode.set(mode);
        tracking.no_loop.set(options.no_loop);
        tracking.redirect.replace(redirect);
        self.0.replace(Some(tracking));
        Ok(())
    }

    /// CLIENT CACHING.
    pub fn reverse_caching(&self, request: Request<'_>) -> Result<(), Reply> {
        let Some(tracking) = self.enabled() else {
            return Err(Reply::error(
                "ERR CLIENT CACHING can be called only when the client is in tracking mode with \
                 OPTIN or OPTOUT mode enabled",
            ));
        };
        let (word, mode, name) = match () {
            () if request.is(2, "yes") => ("YES", Mode::OptIn, "OPTIN"),
            () if request.is(2, "no") => ("NO", Mode::OptOut, "OPTOUT"),
            () => return Err(Reply::syntax_error()),
        };
        if tracking.mode.get() != mode {
            return Err(Reply::error(format!(
                "ERR CLIENT CACHING {word} is only valid when tracking is enabled in {name} mode."
            )));
        }
        tracking.is_reversed.set(true);
        Ok(())
    }

    /// CLIENT TRACKINGINFO.
    pub fn info(&self, protocol: Protocol) -> Reply {
        let tracking = self.enabled();
        let flags: &[_] = match tracking.as_ref().map(|it| (it.mode.get(), it.is_reversed.get())) {
            None => &["off"],
            Some((Mode::AllRead, _)) => &["on"],
            Some((Mode::Broadcast, _)) => &["on", "bcast"],
            Some((Mode::OptIn, false)) => &["on", "optin"],
            Some((Mode::OptIn, true)) => &["on", "optin", "caching-yes"],
            Some((Mode::OptOut, false)) => &["on", "optout"],
            Some((Mode::OptOut, true)) => &["on", "optout", "caching-no"],
        };
        let no_loop = tracking.as_ref().is_some_and(|it| it.no_loop.get()).then_some("noloop");
        let broken = self.has_broken_redirect().then_some("broken_redirect");
        let flags: Vec<_> = flags.iter().copied().chain(no_loop).chain(broken).collect();
        let prefixes = tracking.iter().flat_map(|tracking| tracking.tracker.prefixes());
        Reply::build(|out| {
            out.put_map(protocol, 3);
            out.put_bulk("flags");
            out.put_set(protocol, flags.len());
            flags.iter().for_each(|flag| out.put_bulk(flag));
            out.put_bulk("redirect");
            out.put_integer(self.redirection());
            out.put_bulk("prefixes");
            out.put_strings(&Vec::from_iter(prefixes));
        })
    }
}

impl Enabled {
    fn new(socket: &Rc<Socket>, session: &Rc<Session>, mode: Mode) -> Rc<Self> {
        Rc::<Self>::new_cyclic(|this| Self {
            socket: socket.clone(),
            session: session.clone(),
            tracker: Tracker::new(socket.worker.executor.hub.trackers.clone(), this.clone()),
            mode: Cell::new(mode),
            redirect: RefCell::default(),
            no_loop: Cell::new(false),
            is_reversed: Cell::new(false),
            unwatchable: RefCell::default(),
        })
    }

    fn redirect(&self) -> Option<Rc<Redirect>> {
        self.redirect.borrow().clone()
    }
}

impl Cache for Enabled {
    fn invalidate(&self, invalidation: Invalidation) {
        match self.redirect() {
            Some(redirect) => redirect.queue(invalidation),
            None if self.session.protocol.get() == Protocol::Resp3 => {
                self.socket.push(Piece::of(invalidation.frame(Protocol::Resp3).raw()));
            }
            // RESP2 has no way to say it, and a server keeps quiet too.
            None => {}
        }
    }

    fn may_reorder(&self) -> bool {
        self.redirect().is_some() && !self.socket.pipeline(|it| it.is_empty())
    }
}

/// A link asks for tracking before it carries its first request.
async fn check_that_nodes_track(socket: &Socket, session: &Session) -> Result<(), Reply> {
    let (cluster, protocol) = (&socket.worker.executor.cluster, session.protocol.get());
    let gateway =
        cluster.gateway(&Profile { protocol, user: session.user(), tracking: true, db: 0 });
    gateway.run(cluster.any_slot(), &Query::read(&["HELLO"])).await?;
    if gateway.tracking_refused() {
        return Err(Reply::error("ERR slotmux: the cluster refuses CLIENT TRACKING to the proxy"));
    }
    Ok(())
}
