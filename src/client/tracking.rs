//! CLIENT TRACKING, for clients that keep a cache of their own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use super::Client;
use crate::cluster::{Profile, Unit};
use crate::command::{Call, Command, Kind, Local};
use crate::execute::pubsub::Tracker;
use crate::resp::{Protocol, Reply, Request, RespWrite};

/// Which keys the client is told about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    AllRead,
    OptIn,
    OptOut,
    Broadcast,
}

#[derive(Default)]
pub(super) struct State(RefCell<Option<Rc<Tracking>>>);

struct Tracking {
    mode: Mode,
    tracker: Rc<Tracker>,
    /// CLIENT CACHING has reversed the mode for the next command or transaction.
    is_reversed: Cell<bool>,
    /// Stored keys to invalidate right after the reply, as a change to them could go unreported.
    unwatchable: RefCell<Vec<Vec<u8>>>,
}

#[derive(Default)]
struct Options<'a> {
    broadcast: bool,
    opt_in: bool,
    opt_out: bool,
    prefixes: Vec<&'a [u8]>,
    unsupported: Option<&'static str>,
}

impl Client {
    /// While this is so, a RESP3 client's requests travel on links that have tracking on.
    pub(super) fn is_tracking(&self) -> bool {
        self.tracking.0.borrow().is_some()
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
        let Some(tracking) = &*self.tracking.0.borrow() else { return };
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
        }
    }

    /// Call it after each command, once the reply has its place.
    pub(super) fn conclude_tracking(&self, command: &Command) {
        let Some(tracking) = &*self.tracking.0.borrow() else { return };
        if !self.in_multi() && !command.name.starts_with("client|") {
            tracking.is_reversed.set(false);
        }
        tracking.tracker.invalidate(tracking.unwatchable.take().iter().map(Vec::as_slice));
    }

    /// On RESET and disconnecting.
    pub(super) fn end_tracking(&self) {
        self.tracking.0.take();
    }

    async fn switch_tracking(self: &Rc<Self>, request: Request<'_>) -> Result<Reply, Reply> {
        let options = Options::parse(request)?;
        if request.is(2, "off") {
            self.end_tracking();
            return Ok(Reply::OK);
        } else if !request.is(2, "on") {
            return Err(Reply::syntax_error());
        }
        let former = self.tracking.0.borrow().clone();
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
        let tracking = Tracking { mode, tracker, is_reversed, unwatchable: RefCell::default() };
        self.tracking.0.replace(Some(Rc::new(tracking)));
        Ok(Reply::OK)
    }

    /// A link asks for tracking before it carries its first request.
    async fn check_that_nodes_track(&self) -> Result<(), Reply> {
        let (cluster, user) = (&self.worker.executor.cluster, self.session.borrow().user.clone());
        let gateway = cluster.gateway(&Profile { protocol: Protocol::Resp3, user, tracking: true });
        gateway.run(cluster.any_slot(), &Unit::read(&["HELLO"])).await?;
        if gateway.tracking_refused() {
            return Err(Reply::error(
                "ERR slotmux: the cluster refuses CLIENT TRACKING to the proxy",
            ));
        }
        Ok(())
    }

    fn reverse_caching(&self, request: Request<'_>) -> Result<Reply, Reply> {
        let Some(tracking) = &*self.tracking.0.borrow() else {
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

    fn redirection(&self) -> i64 {
        if self.is_tracking() { 0 } else { -1 }
    }

    fn tracking_info(&self) -> Reply {
        let (tracking, protocol) = (self.tracking.0.borrow(), self.protocol());
        let flags: &[_] = match tracking.as_ref().map(|it| (it.mode, it.is_reversed.get())) {
            None => &["off"],
            Some((Mode::AllRead, _)) => &["on"],
            Some((Mode::Broadcast, _)) => &["on", "bcast"],
            Some((Mode::OptIn, false)) => &["on", "optin"],
            Some((Mode::OptIn, true)) => &["on", "optin", "caching-yes"],
            Some((Mode::OptOut, false)) => &["on", "optout"],
            Some((Mode::OptOut, true)) => &["on", "optout", "caching-no"],
        };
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
                b"noloop" => {
                    options.unsupported =
                        Some("NOLOOP: a node cannot tell the proxy's clients apart");
                }
                b"redirect" if args.next().is_some() => {
                    options.unsupported =
                        Some("REDIRECT: send HELLO 3 and track on that connection");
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
        } else if let Some(reason) = self.unsupported {
            format!("slotmux: CLIENT TRACKING does not support {reason}")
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
