//! What a client has said about itself: its user, protocol, database and names.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::cluster::{Credentials, Gateway, Profile};
use crate::command::Call;
use crate::config::AuthMode;
use crate::execute::names::database_numbered;
use crate::execute::{Caller, Context, rights, wide};
use crate::resp::{Protocol, Reply, Request};

/// The state of CLIENT REPLY.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
}

#[derive(Clone, Default)]
pub struct Names {
    pub client: Box<str>,
    pub library: Box<str>,
    pub library_version: Box<str>,
}

pub struct Session {
    /// Its gateway is that of the client's cluster user, if it has one.
    caller: RefCell<Caller>,
    pub protocol: Cell<Protocol>,
    is_authenticated: Cell<bool>,
    replies: Cell<Replies>,
    no_evict: Cell<bool>,
    names: RefCell<Names>,
}

impl Session {
    pub fn new(anonymous: &Caller) -> Rc<Self> {
        Rc::new(Self {
            caller: RefCell::new(anonymous.clone()),
            protocol: Cell::default(),
            is_authenticated: Cell::new(needs_no_password(anonymous)),
            replies: Cell::default(),
            no_evict: Cell::new(false),
            names: RefCell::default(),
        })
    }

    pub fn reset(&self, anonymous: &Caller) {
        self.caller.replace(anonymous.clone());
        self.is_authenticated.set(needs_no_password(anonymous));
        self.protocol.take();
        self.replies.take();
        self.no_evict.take();
        self.set_name(Box::default());
    }

    /// For a request that starts now.
    #[inline]
    pub fn context(&self, tracking: bool) -> Context {
        let (mut caller, protocol) = (self.caller.borrow().clone(), self.protocol.get());
        let profile = &caller.gateway.profile;
        let snapshot = caller.executor.snapshot();
        let db = if snapshot.view.is_standalone { caller.db } else { 0 };
        if (profile.protocol, profile.tracking, profile.db) != (protocol, tracking, db) {
            let profile = Profile { protocol, tracking, db, user: profile.user.clone() };
            caller.gateway = caller.cluster().gateway(&profile);
            self.caller.replace(caller.clone());
        }
        Context { snapshot, caller }
    }

    /// `user` is the cluster user that it acts as, with `clients.auth: cluster`.
    pub fn log_in(&self, user: Option<Credentials>) {
        let cluster = self.caller.borrow().cluster().clone();
        let gateway = cluster.gateway(&Profile { user, ..self.gateway().profile });
        self.caller.borrow_mut().gateway = gateway;
        self.is_authenticated.set(true);
    }

    #[inline]
    pub fn is_authenticated(&self) -> bool {
        self.is_authenticated.get()
    }

    /// The one that its last request took.
    pub fn gateway(&self) -> Rc<Gateway> {
        self.caller.borrow().gateway.clone()
    }

    pub fn user(&self) -> Option<Credentials> {
        self.gateway().profile.user.clone()
    }

    pub fn username(&self) -> Vec<u8> {
        self.user().map_or_else(|| b"default".into(), |user| user.username)
    }

    pub fn db(&self) -> u32 {
        self.caller.borrow().db
    }

    pub fn select(&self, context: &Context, request: Request<'_>) -> Result<(), Reply> {
        let db = database_numbered(context, request.integer(1).ok_or_else(Reply::not_an_integer)?)?;
        wide::note_selected(context, db);
        self.caller.borrow_mut().db = db;
        Ok(())
    }

    pub fn names(&self) -> Names {
        self.names.borrow().clone()
    }

    pub fn set_name(&self, name: Box<str>) {
        self.names.borrow_mut().client = name;
    }

    /// CLIENT SETINFO.
    pub fn set_info(&self, request: Request<'_>) -> Result<(), Reply> {
        let (mut names, option) = (self.names.borrow_mut(), request.arg(2));
        let field = match () {
            () if request.is(2, "lib-name") => &mut names.library,
            () if request.is(2, "lib-ver") => &mut names.library_version,
            () => return Err(Reply::error([b"ERR Unrecognized option '", option, b"'"].concat())),
        };
        *field = printable_word(option, request.arg(3))?;
        Ok(())
    }

    #[inline]
    pub fn is_silent(&self) -> bool {
        self.replies.get() != Replies::On
    }

    pub fn are_replies_off(&self) -> bool {
        self.replies.get() == Replies::Off
    }

    /// CLIENT REPLY.
    pub fn set_replies(&self, request: Request<'_>) -> Result<(), Reply> {
        if !request.is(2, "skip") {
            self.replies.set(if on_or_off(request)? { Replies::On } else { Replies::Off });
        } else if !self.is_silent() {
            self.replies.set(Replies::SkipNext);
        }
        Ok(())
    }

    /// CLIENT REPLY SKIP silences one request.
    pub fn end_skip(&self) {
        if self.replies.get() == Replies::SkipNext {
            self.replies.take();
        }
    }

    pub fn no_evict(&self) -> bool {
        self.no_evict.get()
    }

    pub fn set_no_evict(&self, request: Request<'_>) -> Result<(), Reply> {
        on_or_off(request).map(|is_on| self.no_evict.set(is_on))
    }
}

/// Fails if the client's user may not run a command that no node will see as it is.
pub async fn approve(context: &Context, call: &Call) -> Result<(), Reply> {
    let has_user = context.gateway.profile.user.is_some();
    if call.command.flags.no_auth || !has_user && !rights::runs_as_another(call.command) {
        return Ok(());
    }
    Box::pin(rights::approve(context, call)).await
}

/// By the live settings, which admitted the client. A snapshot may lag behind a reload.
fn needs_no_password(caller: &Caller) -> bool {
    let settings = &caller.services().settings.borrow().clients;
    settings.auth == AuthMode::Local && settings.password.is_none()
}

pub fn client_name(text: &[u8]) -> Result<Box<str>, Reply> {
    printable_word(b"Client names", text)
}

/// A name must be fit for a line of CLIENT LIST.
fn printable_word(what: &[u8], text: &[u8]) -> Result<Box<str>, Reply> {
    let word = str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_graphic));
    let complaint = b" cannot contain spaces, newlines or special characters.";
    word.map(Box::from).ok_or_else(|| Reply::error([b"ERR ", what, complaint].concat()))
}

fn on_or_off(request: Request<'_>) -> Result<bool, Reply> {
    let is_on = request.is(2, "on");
    (is_on || request.is(2, "off")).then_some(is_on).ok_or_else(Reply::syntax_error)
}
