//! CLIENT TRACKING, for clients that keep a cache of their own.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::order::Ticket;
use super::{Client, Life, Worker};
use crate::cluster::{Profile, Query};
use crate::command::{Call, Command, Kind, Local};
use crate::execute::pubsub::{Address, Cache, Inbox, Invalidation, Recipient, Tracker};
use crate::resp::{Protocol, Reply, Request, RespWrite, parse_integer};

/// How often redirected invalidations look whether the replies before them are out.
const RELEASE_PERIOD: Duration = Duration::from_millis(1);

/// Which keys the client is told about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    AllRead,
    OptIn,
    OptOut,
    Broadcast,
}

#[derive(Default)]
pub(super) struct State {
    own: RefCell<Option<Rc<Tracking>>>,
    /// Present once another client has redirected to this one.
    inbox: OnceCell<Inbox>,
}

struct Tracking {
    mode: Mode,
    tracker: Rc<Tracker>,
    redirect: Option<Rc<Redirect>>,
    /// Only reported: a node cannot tell the proxy's clients apart.
    no_loop: bool,
    /// CLIENT CACHING has reversed the mode for the next command or transaction.
    is_reversed: Cell<bool>,
    /// Stored keys to invalidate right after the reply, as a change to them could go unreported.
    unwatchable: RefCell<Vec<Vec<u8>>>,
}

struct Redirect {
    from: Weak<Client>,
    to: i64,
    address: Address,
    /// Each with the first reply that it need not wait for.
    waiting: RefCell<VecDeque<(Ticket, Invalidation)>>,
    is_broken: Cell<bool>,
}

#[derive(Default)]
struct Options<'a> {
    broadcast: bool,
    opt_in: bool,
    opt_out: bool,
    prefixes: Vec<&'a [u8]>,
    no_loop: bool,
    redirect: Option<i64>,
}

impl Client {
    /// While this is so, the client's requests travel on links that have tracking on.
    pub(super) fn is_tracking(&self) -> bool {
        self.tracking.own.borrow().is_some()
    }

    pub(super) fn is_tracking_by_prefix(&self) -> bool {
        self.tracking.own.borrow().as_ref().is_some_and(|it| it.mode == Mode::Broadcast)
    }

    pub(super) fn has_broken_redirect(&self) -> bool {
        self.redirect().is_some_and(|redirect| redirect.is_broken.get())
    }

    /// What CLIENT GETREDIR answers.
    pub(super) fn redirection(&self) -> i64 {
        self.redirect().map_or(if self.is_tracking() { 0 } else { -1 }, |redirect| redirect.to)
    }

    /// CLIENT TRACKING, CACHING, TRACKINGINFO and GETREDIR.
    pub(super) async fn tracking_command(self: &Rc<Self>, local: Local, call: &Call) -> Reply {
        let result = match local {
            Local::ClientTracking => self.switch_tracking(call.view()).await,
            Local::ClientCaching => self.reverse_caching(call.view()),
            Local::ClientTrackingInfo => Ok(self.tracking_info()),
            _ => Ok(Reply::integer(self.redirection())),
        };
        result.unwrap_or_else(|error| error)
    }

    /// Given each prepared call of a tracking client, other than `Local` ones, before it is written.
    pub(super) fn track(&self, call: &Call) {
        let Some(tracking) = &*self.tracking.own.borrow() else { return };
        let is_wanted = match tracking.mode {
            Mode::AllRead => true,
            Mode::OptIn => tracking.is_reversed.get(),
            Mode::OptOut => !tracking.is_reversed.get(),
            Mode::Broadcast => false,
        };
        let may_read = call.command.flags.read_only || matches!(call.command.kind, Kind::Script(_));
        let gateway = &self.context.borrow().gateway;
        if !is_wanted || !may_read || !gateway.profile.tracking {
            return;
        }
        // The change that ends a blocked read is reported before its reply, and no later one is.
        if self.blocked.borrow().is_some() || gateway.tracking_refused() {
            tracking.unwatchable.borrow_mut().extend(call.keys().map(Vec::from));
        } else {
            call.keys().for_each(|key| tracking.tracker.remember(key));
            if matches!(call.command.kind, Kind::Script(_)) {
                tracking.tracker.remember_any();
            }
        }
    }

    /// Call it after each command, once the reply has its place.
    pub(super) fn conclude_tracking(&self, command: &Command) {
        let Some(tracking) = &*self.tracking.own.borrow() else { return };
        if !self.in_multi() && !command.flags.about_client {
            tracking.is_reversed.set(false);
        }
        tracking.tracker.invalidate(tracking.unwatchable.take().iter().map(Vec::as_slice));
    }

    /// On RESET and disconnecting.
    pub(super) fn end_tracking(&self) {
        self.tracking.own.take();
    }

    async fn switch_tracking(self: &Rc<Self>, request: Request<'_>) -> Result<Reply, Reply> {
        let options = Options::parse(request)?;
        let redirect = match options.redirect {
            Some(id) => Some(self.redirect_to(id).await?),
            None => None,
        };
        if request.is(2, "off") {
            self.end_tracking();
            return Ok(Reply::OK);
        } else if !request.is(2, "on") {
            return Err(Reply::syntax_error());
        }
        let former = self.tracking.own.borrow().clone();
        let mode = options.mode_after(former.as_ref().map(|former| former.mode))?;
        let tracker = former.as_ref().map(|former| former.tracker.clone()).unwrap_or_else(|| {
            Tracker::new(self.worker.executor.hub.clone(), Rc::<Self>::downgrade(self))
        });
        if mode == Mode::Broadcast {
            options.check_overlaps(&tracker.prefixes())?;
            let every_key = [&b""[..]];
            let is_narrow = !options.prefixes.is_empty();
            tracker.add_prefixes(if is_narrow { &options.prefixes } else { &every_key }).await?;
        } else {
            self.check_that_nodes_track().await?;
        }
        let is_reversed = Cell::new(former.is_some_and(|former| former.is_reversed.get()));
        let (no_loop, unwatchable) = (options.no_loop, RefCell::default());
        let tracking = Tracking { mode, tracker, redirect, no_loop, is_reversed, unwatchable };
        self.tracking.own.replace(Some(Rc::new(tracking)));
        Ok(Reply::OK)
    }

    fn redirect(&self) -> Option<Rc<Redirect>> {
        self.tracking.own.borrow().as_ref()?.redirect.clone()
    }

    async fn redirect_to(self: &Rc<Self>, id: i64) -> Result<Rc<Redirect>, Reply> {
        let find = move |worker: &Worker| {
            let target = worker.members.borrow().get(&id.try_into().ok()?)?.clone();
            let open = || Inbox::open(Rc::<Self>::downgrade(&target));
            Some(target.tracking.inbox.get_or_init(open).address.clone())
        };
        let address = self.worker.clients.ask_workers(find).await.pop();
        let address = address
            .ok_or_else(|| Reply::error("ERR The client ID you want redirect to does not exist"))?;
        let (waiting, is_broken) = Default::default();
        Ok(Rc::new(Redirect { from: Rc::downgrade(self), to: id, address, waiting, is_broken }))
    }

    /// A link asks for tracking before it carries its first request.
    async fn check_that_nodes_track(&self) -> Result<(), Reply> {
        let (cluster, user) = (&self.worker.executor.cluster, self.session.borrow().user.clone());
        let gateway = cluster.gateway(&Profile { protocol: self.protocol(), user, tracking: true });
        gateway.run(cluster.any_slot(), &Query::read(&["HELLO"])).await?;
        if gateway.tracking_refused() {
            return Err(Reply::error(
                "ERR slotmux: the cluster refuses CLIENT TRACKING to the proxy",
            ));
        }
        Ok(())
    }

    fn reverse_caching(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let Some(tracking) = &*self.tracking.own.borrow() else {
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
        if tracking.mode != mode {
            return Err(Reply::error(format!(
                "ERR CLIENT CACHING {word} is only valid when tracking is enabled in {name} mode."
            )));
        }
        tracking.is_reversed.set(true);
        Ok(Reply::OK)
    }

    fn tracking_info(&self) -> Reply {
        let (tracking, protocol) = (self.tracking.own.borrow(), self.protocol());
        let flags: &[_] = match tracking.as_ref().map(|it| (it.mode, it.is_reversed.get())) {
            None => &["off"],
            Some((Mode::AllRead, _)) => &["on"],
            Some((Mode::Broadcast, _)) => &["on", "bcast"],
            Some((Mode::OptIn, false)) => &["on", "optin"],
            Some((Mode::OptIn, true)) => &["on", "optin", "caching-yes"],
            Some((Mode::OptOut, false)) => &["on", "optout"],
            Some((Mode::OptOut, true)) => &["on", "optout", "caching-no"],
        };
        let no_loop = tracking.as_ref().is_some_and(|it| it.no_loop).then_some("noloop");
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

impl Cache for Client {
    fn invalidate(&self, invalidation: Invalidation) {
        match self.redirect() {
            Some(redirect) => redirect.queue(self, invalidation),
            None if self.protocol() == Protocol::Resp3 => {
                Recipient::send(self, &invalidation.frame(Protocol::Resp3));
            }
            // RESP2 has no way to say it, and a server keeps quiet too.
            None => {}
        }
    }

    fn may_reorder(&self) -> bool {
        self.redirect().is_some() && !self.pipeline.borrow().order.is_empty()
    }
}

impl Redirect {
    fn queue(self: Rc<Self>, from: &Client, invalidation: Invalidation) {
        let pipeline = from.pipeline.borrow();
        let next = pipeline.order.oldest + pipeline.order.len() as Ticket;
        drop(pipeline);
        let was_idle = self.waiting.borrow().is_empty();
        self.waiting.borrow_mut().push_back((next, invalidation));
        if !self.release() && was_idle {
            tokio::task::spawn_local(async move {
                while !self.release() {
                    tokio::time::sleep(RELEASE_PERIOD).await;
                }
            });
        }
    }

    /// Sends those whose replies are out. Returns whether that was all.
    fn release(&self) -> bool {
        let from = self.from.upgrade().filter(|from| from.life.get() != Life::Killed);
        let oldest = from.as_ref().map_or(Ticket::MAX, |from| from.pipeline.borrow().order.oldest);
        let mut waiting = self.waiting.borrow_mut();
        while let Some((_, invalidation)) = waiting.pop_front_if(|(next, _)| *next <= oldest) {
            if self.address.send(invalidation).is_ok() {
                continue;
            }
            self.is_broken.set(true);
            if let Some(from) = from.as_deref().filter(|from| from.protocol() == Protocol::Resp3) {
                let notice = Reply::build(|out| {
                    out.put_push(Protocol::Resp3, 2);
                    out.put_bulk("tracking-redir-broken");
                    out.put_integer(self.to);
                });
                Recipient::send(from, &notice);
            }
        }
        waiting.is_empty()
    }
}

impl Worker {
    /// A link that owes no reply is never found silent, so one that carries only invalidations
    /// has to be given something to answer. When it is closed, its clients are told to flush.
    pub(super) fn check_tracking_links(&self) {
        let mut gateways = HashMap::new();
        self.each_client(|client| {
            if client.is_tracking() && !client.is_tracking_by_prefix() {
                let gateway = client.context.borrow().gateway.clone();
                gateways.insert(Rc::as_ptr(&gateway), gateway);
            }
        });
        for gateway in gateways.values() {
            for master in gateway.cluster.masters() {
                drop(gateway.ask(&master, &Query::read(&["HELLO"]), false));
            }
        }
    }
}

/// Each client's prefixes are compared with one another and with every changed key.
const MAX_PREFIXES: usize = 1024;

impl<'a> Options<'a> {
    fn parse(request: Request<'a>) -> Result<Self, Reply> {
        let (mut options, mut args) = (Self::default(), request.args().skip(3));
        while let Some(word) = args.next() {
            match &word.to_ascii_lowercase()[..] {
                b"bcast" => options.broadcast = true,
                b"optin" => options.opt_in = true,
                b"optout" => options.opt_out = true,
                b"prefix" => options.prefixes.push(args.next().ok_or_else(Reply::syntax_error)?),
                b"noloop" => options.no_loop = true,
                b"redirect" => {
                    let id = args.next().ok_or_else(Reply::syntax_error)?;
                    if options.redirect.is_some() {
                        return Err(Reply::error(
                            "ERR A client can only redirect to a single other client",
                        ));
                    }
                    options.redirect = Some(parse_integer(id).ok_or_else(Reply::not_an_integer)?);
                }
                _ => return Err(Reply::syntax_error()),
            }
        }
        Ok(options)
    }

    /// The server's checks, in its order.
    fn mode_after(&self, former: Option<Mode>) -> Result<Mode, Reply> {
        let mode = match self {
            Self { broadcast: true, .. } => Mode::Broadcast,
            Self { opt_in: true, .. } => Mode::OptIn,
            Self { opt_out: true, .. } => Mode::OptOut,
            _ => Mode::AllRead,
        };
        let switch = |what| {
            format!(
                "You can't switch {what} before disabling tracking for this client, and then \
                 re-enabling it with a different mode."
            )
        };
        let complaint = if !self.broadcast && !self.prefixes.is_empty() {
            "PREFIX option requires BCAST mode to be enabled".into()
        } else if former.is_some_and(|former| (former == Mode::Broadcast) != self.broadcast) {
            switch("BCAST mode on/off")
        } else if self.broadcast && (self.opt_in || self.opt_out) {
            "OPTIN and OPTOUT are not compatible with BCAST".into()
        } else if self.opt_in && self.opt_out {
            "You can't specify both OPTIN mode and OPTOUT mode".into()
        } else if self.opt_in && former == Some(Mode::OptOut)
            || self.opt_out && former == Some(Mode::OptIn)
        {
            switch("OPTIN/OPTOUT mode")
        } else {
            return Ok(mode);
        };
        Err(Reply::error(format!("ERR {complaint}")))
    }

    fn check_overlaps(&self, existing: &BTreeSet<Vec<u8>>) -> Result<(), Reply> {
        if existing.len() + self.prefixes.len() > MAX_PREFIXES {
            let complaint =
                format!("ERR slotmux: a client can track at most {MAX_PREFIXES} prefixes");
            return Err(Reply::error(complaint));
        }
        for (index, prefix) in self.prefixes.iter().enumerate() {
            let existing = existing.iter().map(|other| ("an existing", other.as_slice()));
            let later = self.prefixes[index + 1..].iter().map(|other| ("another provided", *other));
            let overlaps =
                |(_, other): &(_, &[u8])| other.starts_with(prefix) || prefix.starts_with(other);
            if let Some((which, other)) = existing.chain(later).find(overlaps) {
                let parts: [&[u8]; 7] = [
                    b"ERR Prefix '",
                    prefix,
                    b"' overlaps with ",
                    which.as_bytes(),
                    b" prefix '",
                    other,
                    b"'. Prefixes for a single client must not overlap.",
                ];
                return Err(Reply::error(parts.concat()));
            }
        }
        Ok(())
    }
}
